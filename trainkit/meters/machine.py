"""What this machine and this Python are. Nothing here names the host or the user."""

import os
import platform
import sys

import psutil

from trainkit import __version__
from trainkit.units import format_bytes, plural


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> dict[str, str]:
    return {
        "trainkit": __version__,
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "hardware": f"{plural(cores(), 'core')}, {format_bytes(psutil.virtual_memory().total)}",
    }


def in_kernel() -> bool:
    """Whether a notebook front end is listening, as opposed to a terminal or a script."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and hasattr(get_ipython(), "kernel")
