"""Starts, supervises and stops child processes. It knows nothing of any failure."""
