"""The parts of `fit`. A child process traces or measures a few steps, and the rest is a function of that `Trace`."""
