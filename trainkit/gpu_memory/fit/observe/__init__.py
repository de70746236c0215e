"""What runs in `fit`'s child processes."""
