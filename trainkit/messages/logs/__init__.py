"""Reads a log as it really comes."""
