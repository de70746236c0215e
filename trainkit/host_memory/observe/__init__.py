"""Runs inside the watched job and its workers, and writes down what it sees."""
