"""`watch` finds out whether a job's host memory grows, and which object holds it."""
