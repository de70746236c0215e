"""This code runs inside the watched job and its workers, and writes to the journal."""
