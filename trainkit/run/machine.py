"""What this machine and this Python are. Nothing here names the host or the user."""

import os
import platform
import re
import sys

import psutil

from trainkit import __version__
from trainkit.units import format_bytes, plural

NEWEST_TESTED_TORCH = (2, 14)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> dict[str, str]:
    return {
        "trainkit": __version__,
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "hardware": f"{plural(cores(), 'core')}, {format_bytes(psutil.virtual_memory().total)}",
    }


def untested_torch(version: str) -> str:
    """What to tell someone whose job ran on this release of torch, or nothing."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST_TESTED_TORCH:
        return ""
    return (
        f"torch {version} is newer than {'.'.join(map(str, NEWEST_TESTED_TORCH))}, the newest that trainkit has been "
        "tested on. trainkit relies on private parts of torch, so if this result surprises you, confirm it another way."
    )


def in_kernel() -> bool:
    """Whether a notebook front end is listening, as opposed to a terminal or a script."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and hasattr(get_ipython(), "kernel")
