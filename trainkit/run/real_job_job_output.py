"""Reads what a real job prints, where that goes to a file. Output to a terminal or a pipe cannot be read."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from trainkit.run.records import KEPT_OUTPUT_BYTES, RankRecord
from trainkit.units import MiB

FIRST_BYTES, MOST_BYTES = 16 * MiB, 64 * MiB  # of longer output, the first part and the end are read


@dataclass(frozen=True)
class JobOutput:
    starts: dict[Path, int] = field(default_factory=dict)  # each file, and where the job's part of it begins
    has_errors: bool = False  # standard error is among the files
    own_file: Path | None = None

    @classmethod
    def in_own_file(cls, path: Path) -> "JobOutput":
        """`path` is trainkit's, so it is cut when it grows long. The job must have it open for appending."""
        return cls({path: 0}, has_errors=True, own_file=path)

    @classmethod
    def inherited(cls, stdout: int, stderr: int) -> "JobOutput":
        """For descriptors that the job is about to share, such as Slurm's log. Only Linux can reopen them."""
        files, has_errors = {}, False
        for descriptor in (stdout, stderr):
            path = Path(f"/proc/self/fd/{descriptor}")
            with suppress(OSError):
                if stat.S_ISREG((status := path.stat()).st_mode) and os.access(path, os.R_OK):
                    files[status.st_dev, status.st_ino] = path, status.st_size
                    has_errors = descriptor == stderr
        return cls(dict(files.values()), has_errors)

    def update(self, rank: RankRecord, processes: Iterable[psutil.Process]) -> None:
        """Set the end of the output, and a count that changes whenever the job prints."""
        rank.output = self._read(0, KEPT_OUTPUT_BYTES)
        rank.output_bytes = sum(map(_bytes_written, processes)) + sum(map(_size, self.starts))
        if self.own_file and _size(self.own_file) > MOST_BYTES:
            with suppress(OSError), self.own_file.open("ab") as file:
                file.truncate(FIRST_BYTES)
                file.write(b"\n" + rank.output.encode())

    def text(self) -> str:
        return self._read(FIRST_BYTES, MOST_BYTES - FIRST_BYTES)

    def _read(self, first: int, last: int) -> str:
        parts = []
        for path, start in self.starts.items():
            with suppress(OSError), path.open("rb") as file:
                file.seek(start)
                parts.append(file.read(first))
                file.seek(max(file.tell(), _size(path) - last))
                parts.append(file.read(last))
        return b"".join(parts).decode(errors="replace")


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _bytes_written(process: psutil.Process) -> int:
    """To anywhere, a terminal included. Only Linux counts them."""
    with suppress(psutil.Error, AttributeError, OSError, RuntimeError, ValueError):
        return process.io_counters().write_chars
    return 0
