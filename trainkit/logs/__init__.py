"""Turns a log, an exception or a dead process into findings, for every verb."""
