"""The built-in script, for a job that was given as functions. The tools observe it as they observe any script."""
