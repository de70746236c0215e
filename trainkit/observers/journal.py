"""Carries records from the watched processes to the kernel, in one append-only file each.

Files work from spawned workers too, never block the writer, and keep what a killed process had written.
"""

import errno
import io
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from trainkit.observers import inside, user_paths

STOP = "stop"  # the kernel creates this file when it has seen enough
_FULL = "full"  # a writer creates this when an entry was lost. An empty file needs no room


class Journal:
    def __init__(self, folder: Path, name: str) -> None:
        # Opened once, so that it can still be written when the job has run out of descriptors.
        self._file = open(folder / f"{name}.journal", "ab", buffering=0)  # noqa: SIM115
        self._mark = folder / _FULL

    def write(self, entry: object) -> None:
        data = pickle.dumps(entry)
        try:
            is_full = self._file.write(data) != len(data)
        except OSError as error:  # a full disk must not become the job's failure
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        if is_full:
            with suppress(OSError):
                self._mark.touch()


_folder: list[Path] = []
_own: dict[int, Journal] = {}  # by process id, since a forked child must not write into its parent's


def keep_in(folder: Path) -> None:
    """From now on, this process and those that it forks each keep a journal there, named by process id."""
    _folder[:] = [folder]


def tell(kind: str, payload: object = None) -> None:
    """Send plain data to whoever drives the job."""
    if not _folder:
        return inside.emit(kind, payload)
    with suppress(OSError):
        if os.getpid() not in _own:
            _own[os.getpid()] = Journal(_folder[0], str(os.getpid()))
        _own[os.getpid()].write((kind, payload))


@cache
def note(text: str) -> None:
    """Say, once, something that the report should tell about how the job was run."""
    tell("note", text)


class JournalReader:
    """Follows every journal in a folder while they are being written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offsets: dict[str, int] = {}

    def news(self) -> Iterator[tuple[str, Any]]:
        """Each entry that has not been read yet, with its journal's name. Raises once a full disk has lost one."""
        if (self.folder / _FULL).exists():
            raise OSError(errno.ENOSPC, "The folder in `TMPDIR` that holds trainkit's records is full")
        for path in sorted(self.folder.glob("*.journal")):
            if os.path.getsize(path) > self._offsets.get(path.stem, 0):
                with path.open("rb") as file:
                    start = file.seek(self._offsets.get(path.stem, 0))
                    unread = io.BytesIO(data := file.read())
                names_a_copy = user_paths.STORE.encode() in data
                with suppress(EOFError, pickle.UnpicklingError):  # the last may be partial
                    while True:
                        entry = pickle.load(unread)
                        self._offsets[path.stem] = start + unread.tell()
                        yield path.stem, user_paths.in_record(entry) if names_a_copy else entry
