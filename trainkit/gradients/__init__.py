"""`check`: runs a model on DDP ranks, finds the cause of a failure and tries the fixes."""
