"""Keeps a trial from changing files or using the network. All of it runs on Python 3.7."""
