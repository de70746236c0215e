"""The ways in: the command, the cell magic and `trainkit lab`."""
