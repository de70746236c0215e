"""What runs inside the job. It needs only the standard library and torch, since the job may have nothing else."""
