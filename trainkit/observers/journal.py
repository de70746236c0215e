"""Carries records from the watched processes to the kernel, in one append-only file each.

Files work from spawned workers too, never block the writer, and keep what a killed process had written.
"""

import os
import pickle
from contextlib import suppress
from pathlib import Path

from trainkit.observers.heap.records import Entry, Life, Recording

MAIN = "main"
STOP = "stop"  # the kernel creates this file when it has seen enough


class Journal:
    def __init__(self, folder: Path, name: str) -> None:
        # Opened once, so that it can still be written when the job has run out of descriptors.
        self._file = open(folder / f"{name}.journal", "ab", buffering=0)  # noqa: SIM115

    def write(self, entry: Entry) -> None:
        with suppress(OSError):  # a full disk must not become the job's failure
            self._file.write(pickle.dumps(entry))


class JournalReader:
    """Follows every journal in a folder while they are being written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recording = Recording()
        self._lives = {MAIN: self.recording.main}
        self._offsets: dict[str, int] = {}

    def read(self) -> Recording:
        for path in sorted(self.folder.glob("*.journal")):
            offset = self._offsets.get(path.stem, 0)
            if os.path.getsize(path) > offset:
                self._offsets[path.stem] = self._read_from(path, offset)
        return self.recording

    def _read_from(self, path: Path, offset: int) -> int:
        life = self._lives.setdefault(path.stem, Life())
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):  # the last entry may be partial
            file.seek(offset)
            while True:
                self.recording.add(life, pickle.load(file))
                offset = file.tell()
        return offset
