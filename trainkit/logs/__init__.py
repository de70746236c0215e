"""Turns a log, an exception or a process that died into findings. Every tool uses this for a crash."""
