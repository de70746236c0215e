"""Finds the causes of growth in the records. This code starts no process."""
