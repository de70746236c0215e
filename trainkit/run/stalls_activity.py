"""Whether processes are at work, as seen from outside."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

IDLE_CORE_SHARE = 0.03  # polling threads and heartbeats use less than this
_SHORTEST_WINDOW = 1.0  # CPU time is counted in hundredths of a second
# Elsewhere, psutil calls every living process "running".
_AT_WORK = (psutil.STATUS_DISK_SLEEP, psutil.STATUS_RUNNING) if psutil.LINUX else (psutil.STATUS_DISK_SLEEP,)
# last.pt, model-00001-of-00002.safetensors, checkpoint.tmp
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|tar|pkl|npz|npy|distcp|tmp)$|(checkpoint|ckpt)[^/\\.]*$")


class IdleClock:
    """How long some processes have neither computed nor waited for a core or a disk."""

    def __init__(self) -> None:
        self._cpu_seconds: dict[psutil.Process, float] = {}
        self._looked = self._busy = time.monotonic()

    def seconds(self, processes: Iterable[psutil.Process]) -> float:
        now = time.monotonic()
        if now - self._looked >= _SHORTEST_WINDOW:
            before, self._cpu_seconds = self._cpu_seconds, {}
            for process in processes:
                with suppress(psutil.Error):
                    self._cpu_seconds[process] = sum(process.cpu_times()[:2])
                    if process.status() in _AT_WORK:
                        self._busy = now
            used = sum(seconds - before.get(process, 0) for process, seconds in self._cpu_seconds.items())
            if used > IDLE_CORE_SHARE * (now - self._looked):
                self._busy = now
            self._looked = now
        return self._looked - self._busy


class FairClock:
    """Time as an idle machine would have counted it: without what a job spent waiting for a core. Only Linux tells."""

    def __init__(self) -> None:
        self._began = self._looked = time.monotonic()
        self._waits: dict[int, float] = {}
        self._lost = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def seconds(self, pids: Iterable[int]) -> float:
        before, self._waits = self._waits, {}
        for pid in pids:
            with suppress(OSError, IndexError), open(f"/proc/{pid}/schedstat") as file:
                self._waits[pid] = int(file.read().split()[1]) / 1e9
        longest = max((wait - before.get(pid, wait) for pid, wait in self._waits.items()), default=0)
        self._lost += min(longest, time.monotonic() - self._looked)
        self._looked = time.monotonic()
        return self.elapsed - self._lost


def is_saving(processes: Iterable[psutil.Process]) -> bool:
    """Whether one of them has a file open for writing that is named like a checkpoint."""
    for process in processes:
        with suppress(psutil.Error, OSError):
            if any(
                getattr(file, "mode", "r") != "r" and _CHECKPOINT.search(file.path) for file in process.open_files()
            ):
                return True
    return False
