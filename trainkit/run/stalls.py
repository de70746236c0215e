"""Detects a stuck job: one whose ranks wait for each other, or one that has stopped making progress."""

import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import psutil

from trainkit.inject.exits import Waiting
from trainkit.run import children
from trainkit.run.records import JobRecord
from trainkit.run.samples import TreeSample
from trainkit.units import MiB

IDLE_CORE_SHARE = 0.03  # polling threads and heartbeats use less than this
_SHORTEST_WINDOW = 1.0  # CPU time is counted in hundredths of a second
# Elsewhere, psutil calls every living process "running".
_BUSY_STATES = (psutil.STATUS_DISK_SLEEP, psutil.STATUS_RUNNING) if psutil.LINUX else (psutil.STATUS_DISK_SLEEP,)
# last.pt, model-00001-of-00002.safetensors, checkpoint.tmp
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|tar|pkl|npz|npy|distcp|tmp)$|(checkpoint|ckpt)[^/\\.]*$")


class IdleClock:
    """Measures how long some processes have been idle. Waiting for a core or for a disk is not idle."""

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
                    if process.status() in _BUSY_STATES:
                        self._busy = now
            used = sum(seconds - before.get(process, 0) for process, seconds in self._cpu_seconds.items())
            if used > IDLE_CORE_SHARE * (now - self._looked):
                self._busy = now
            self._looked = now
        return self._looked - self._busy


class FairClock:
    """Measures time without what a job spent waiting for a free core. Only Linux reports that wait."""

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


IDLE_SECONDS = 2.0
SPINNING_SECONDS = 60.0  # NCCL keeps the processor busy while it waits, so a deadlock looks like a slow collective
SHORTEST_SECONDS = 5.0  # of any stall that is reported
ANNOUNCED_SECONDS = 60.0  # a shorter stall, such as a download, is not announced while the job runs
_IN_COLLECTIVE_SECONDS = 15.0  # for busy ranks whose steps cannot be seen
_USUAL_PAUSES = 3
_SUSPENDED_SECONDS = 20.0  # a longer gap between two looks means that Ctrl-Z stopped trainkit, and the job with it
_EXIT_SECONDS = 20.0  # from a collective's timeout to the launcher's exit


class Stall:
    """Detects that every rank waits in a collective. A rank that computes, sleeps or waits for a child is not stuck."""

    def __init__(self) -> None:
        self._seen: list[Waiting | None] = []
        self._since = time.monotonic()

    def has_lasted(self, ranks: Sequence[tuple[int, Waiting | None]], spins: bool = False) -> bool:
        """`ranks` holds each living rank's process id and latest report. `spins` is for NCCL."""
        now, reports = time.monotonic(), [waiting for _, waiting in ranks]
        stuck = bool(ranks) and all(waiting and _waits_for_peers(pid, waiting, spins) for pid, waiting in ranks)
        if not stuck or reports != self._seen:
            self._seen, self._since = reports, now
        is_idle = all(waiting and waiting.idle for waiting in reports)
        return now - self._since >= (IDLE_SECONDS if is_idle else SPINNING_SECONDS)


def _waits_for_peers(pid: int, waiting: Waiting, spins: bool) -> bool:
    if spins:
        return bool(waiting.doing) or waiting.waits_for_gpu
    return bool(waiting.doing) and waiting.idle and _is_asleep(pid)


def _is_asleep(pid: int) -> bool:
    """A process that waits for a free core is not asleep. Only Linux reports the state of the main thread."""
    with suppress(psutil.Error):
        return not psutil.LINUX or psutil.Process(pid).status() != psutil.STATUS_RUNNING
    return True


@dataclass(frozen=True)
class RankState:
    """What is known of a process that trains, or may."""

    pid: int
    number: int | None = None
    waiting: Waiting | None = None
    since: float = 0.0  # when it began to wait there, by `time.monotonic`
    steps: Sequence[tuple[float, int]] = ()  # the `time.time` and the step of each of its records


@dataclass(frozen=True)
class NoProgress:
    seconds: float
    places: list[tuple[int | None, Waiting]]  # each rank that waits, and where
    is_idle: bool
    is_deadlock: bool = False

    @property
    def is_worth_saying(self) -> bool:
        """Whether to tell the user while the job is still running."""
        return self.is_deadlock or (self.seconds >= ANNOUNCED_SECONDS and (self.is_idle or bool(self.places)))


class StallWatch:
    """Detects stalls in a running job. It uses the ranks' states if there are any, and the memory samples."""

    def __init__(self) -> None:
        self._idle, self._stall = IdleClock(), Stall()
        self._activity, self._changed = (0, 0), time.monotonic()  # bytes printed and bytes held
        self._looked, self._resumed = time.monotonic(), float("-inf")
        self._latest: NoProgress | None = None
        self._deadlock: tuple[float, NoProgress] | None = None  # the last time that every rank waited for the others

    def look(self, ranks: list[RankState], sample: TreeSample, printed: int = 0) -> NoProgress | None:
        now, places = time.monotonic(), [(rank.number, rank.waiting) for rank in ranks if rank.waiting]
        still = now - max(rank.since for rank in ranks) if ranks and len(places) == len(ranks) else 0.0
        idle = self._idle_seconds(sample, printed)
        pauses = [(b[0] - a[0], max(1, b[1] - a[1])) for rank in ranks for a, b in pairwise(rank.steps)]
        slowest_step = max((seconds / steps for seconds, steps in pauses), default=0)
        last_step = max((rank.steps[-1][0] for rank in ranks if rank.steps), default=None)
        self._latest = None
        if is_deadlock(self._stall, ranks):
            self._deadlock = now, NoProgress(still, places, all(place.idle for _, place in places), is_deadlock=True)
            self._latest = self._deadlock[1] if still >= SHORTEST_SECONDS else None
        elif last_step is not None and time.time() - last_step > _unusual(max(pauses, default=(0,))[0]):
            self._latest = NoProgress(time.time() - last_step, places, idle >= SHORTEST_SECONDS)
        elif (quiet := idle if last_step is None else min(idle, still)) >= _unusual(slowest_step):
            self._latest = NoProgress(quiet, places, is_idle=True)
        elif (
            last_step is None and still >= _IN_COLLECTIVE_SECONDS and any(_in_collective(place) for _, place in places)
        ):
            self._latest = NoProgress(still, places, is_idle=False)
        self._resumed, self._looked = now if now - self._looked > _SUSPENDED_SECONDS else self._resumed, now
        if self._latest and (awake := now - self._resumed) < self._latest.seconds:
            self._latest = replace(self._latest, seconds=awake) if awake >= SHORTEST_SECONDS else None
        return self._latest

    def at_the_end(self, record: JobRecord) -> NoProgress | None:
        """A job that ended by itself was not stuck, unless a collective's timeout is what ended it."""
        if record.ending != "exited":
            return self._latest
        if self._deadlock and not record.succeeded and time.monotonic() - self._deadlock[0] < _EXIT_SECONDS:
            return self._deadlock[1]
        return None

    def _idle_seconds(self, sample: TreeSample, printed: int) -> float:
        """A job that uses little processor time is still active if it prints, or if its memory changes."""
        if printed != self._activity[0] or abs(sample.total_bytes - self._activity[1]) > MiB:
            self._activity, self._changed = (printed, sample.total_bytes), time.monotonic()
        processes = children.with_ids(each.pid for each in sample.processes)
        return min(self._idle.seconds(processes), time.monotonic() - self._changed)


def is_deadlock(stall: Stall, ranks: list[RankState]) -> bool:
    """Busy ranks on the same line may be in a slow backward pass. `init_process_group` may wait for another node."""
    peers = [rank for rank in ranks if rank.number is not None or (rank.waiting and rank.waiting.doing)]
    places = [rank.waiting for rank in peers if rank.waiting]
    differ = len({(place.position.steps, tuple(place.stack)) for place in places}) > 1
    spins = differ and not all(place.idle for place in places)
    is_joining = any("init_process_group" in place.doing for place in places)
    return stall.has_lasted([(rank.pid, rank.waiting) for rank in peers], spins) and len(peers) > 1 and not is_joining


def _in_collective(place: Waiting) -> bool:
    return bool(place.doing) and "backward" not in place.doing


def _unusual(longest_pause: float) -> float:
    return max(SHORTEST_SECONDS, _USUAL_PAUSES * longest_pause)
