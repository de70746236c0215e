"""Carries records from the watched processes to the kernel, in one append-only file each.

Files work from spawned workers too, never block the writer, and keep what a killed process had written.
"""

import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

MAIN = "main"
STOP = "stop"  # the kernel creates this file when it has seen enough


class Journal:
    def __init__(self, folder: Path, name: str) -> None:
        # Opened once, so that it can still be written when the job has run out of descriptors.
        self._file = open(folder / f"{name}.journal", "ab", buffering=0)  # noqa: SIM115

    def write(self, entry: object) -> None:
        with suppress(OSError):  # a full disk must not become the job's failure
            self._file.write(pickle.dumps(entry))


class JournalReader:
    """Follows every journal in a folder while they are being written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offsets: dict[str, int] = {}

    def news(self) -> Iterator[tuple[str, Any]]:
        """Each entry that has not been read yet, with its journal's name."""
        for path in sorted(self.folder.glob("*.journal")):
            if os.path.getsize(path) > self._offsets.get(path.stem, 0):
                with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):  # the last may be partial
                    file.seek(self._offsets.get(path.stem, 0))
                    while True:
                        entry = pickle.load(file)
                        self._offsets[path.stem] = file.tell()
                        yield path.stem, entry
