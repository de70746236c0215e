"""The one way that data leaves a job: an append-only file for each process. It runs on Python 3.7.

Files work from spawned workers too, never block the writer, and keep what a killed process had written.
"""

from __future__ import annotations

import errno
import os
import pickle
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

SUFFIX = ".journal"
STOP = "stop"  # the kernel creates this file when it has seen enough
SKIP = "skip"  # the kernel writes into this file how many batches each rank is to leave out of its epoch
FULL = "full"  # a writer creates this when an entry was lost. An empty file needs no room


class Journal:
    def __init__(self, folder: Path, pid: int) -> None:
        # Opened once, so that it can still be written when the job has run out of descriptors.
        self._file = open(folder / f"{pid}{SUFFIX}", "ab", buffering=0)  # noqa: SIM115
        self._mark = folder / FULL

    def write(self, kind: str, payload: object) -> None:
        data = pickle.dumps((kind, payload), protocol=4)
        try:
            is_full = self._file.write(data) != len(data)
        except OSError as error:  # a full disk must not become the job's failure
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if is_full:
            with suppress(OSError):
                self._mark.touch()


_folder: list[Path] = []
_own: dict[int, Journal] = {}  # by process id, since a forked child must not write into its parent's


def keep_in(folder: Path) -> None:
    """From now on, this process and those that it forks each keep a journal there."""
    _folder[:] = [folder]


def tell(kind: str, payload: object = None) -> None:
    """Send plain data to whoever follows the job. Outside a job this does nothing."""
    with suppress(OSError):
        for folder in _folder:
            if os.getpid() not in _own:
                _own[os.getpid()] = Journal(folder, os.getpid())
            _own[os.getpid()].write(kind, payload)


def tell_normal_end() -> None:
    """Registered with `atexit` in a trial's processes that train."""
    tell("normal-end")


def wait_to_be_ended(kind: str, payload: object = True) -> NoReturn:
    """Tell why, and wait. An exception would run the script's own clean-up, and an exit a shell's next command."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    tell(kind, payload)
    while True:
        time.sleep(60)


@lru_cache(maxsize=None)  # noqa: UP033
def note(text: str) -> None:
    """Say, once, something that the report should tell about how the job was run."""
    tell("note", text)
