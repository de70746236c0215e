"""Code that every tool loads into the job's processes."""
