"""The path that a `trainkit` command installed from a checkout may still call."""

from trainkit.doors.command import main as main
