"""The one loop that follows a job, for every tool: it reads the journals until the job has ended."""

import errno
import io
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from trainkit.inject import journal, user_paths
from trainkit.run.records import JobRecord


class RunningJob(Protocol):
    record: JobRecord
    folder: Path | None  # of its journals, once it has started

    def has_ended(self, within: float) -> bool:
        """Wait for at most that many seconds."""

    def take(self, pid: int, kind: str, payload: Any) -> bool:
        """Put a journal's entry into the record, or return False if it is one for the tool."""

    def conclude(self) -> None:
        """Complete the record, now that every entry has been taken."""


class Follower:
    """What a tool does while its job runs. Override what is needed."""

    poll_seconds = 0.05

    def entry(self, pid: int, kind: str, payload: Any) -> None: ...

    def look(self) -> None:
        """Called after each reading of the journals, but not the last. This is the place to stop the job."""

    def entries_lost(self, error: OSError) -> None:
        raise error


def follow(job: RunningJob, follower: Follower) -> JobRecord:
    reader = JournalReader()
    while True:
        has_ended = job.has_ended(within=follower.poll_seconds)
        if job.folder and (job.folder / journal.FULL).exists():
            follower.entries_lost(OSError(errno.ENOSPC, "The folder in `TMPDIR` that holds trainkit's records is full"))
        elif job.folder:
            for pid, kind, payload in reader.news(job.folder):
                if kind == "torch":
                    job.record.torch_version = payload
                elif kind == "too-old":
                    job.record.too_old = payload
                elif not job.take(pid, kind, payload):
                    follower.entry(pid, kind, payload)
        if has_ended:
            job.conclude()
            return job.record
        follower.look()


class JournalReader:
    """Reads journals while they are being written."""

    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}

    def news(self, folder: Path) -> Iterator[tuple[int, str, Any]]:
        """Each entry that has not been read yet, after the id of the process that wrote it."""
        for path, start, data in self._unread(folder):
            unread, names_a_copy = io.BytesIO(data), user_paths.STORE.encode() in data
            while (entry := _next_entry(unread)) is not None:
                self._offsets[path] = start + unread.tell()
                kind, payload = entry
                yield int(path.stem), kind, user_paths.in_record(payload) if names_a_copy else payload

    def _unread(self, folder: Path) -> list[tuple[Path, int, bytes]]:
        found = []
        with suppress(FileNotFoundError):  # the folder goes with the supervisor, which is no failure
            for path in sorted(folder.glob(f"*{journal.SUFFIX}")):
                if os.path.getsize(path) > (start := self._offsets.get(path, 0)):
                    with path.open("rb") as file:
                        found.append((path, file.seek(start), file.read()))
        return found


def _next_entry(unread: io.BytesIO) -> tuple[str, Any] | None:
    with suppress(EOFError, pickle.UnpicklingError):  # the last may be partial
        return pickle.load(unread)
    return None
