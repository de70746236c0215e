"""What runs inside the ranks for a job that was given as three functions."""
