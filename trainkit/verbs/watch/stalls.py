"""Notices that a watched job has stopped making progress, and where its ranks are."""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import psutil

from trainkit.messages import rules
from trainkit.meters.activity import IdleClock
from trainkit.meters.samples import TreeSample
from trainkit.observers.heap.records import Recording
from trainkit.observers.waiting import Waiting
from trainkit.report import Finding
from trainkit.runner.records import JobRecord
from trainkit.runner.stalls import Stall
from trainkit.units import MiB

SHORTEST_SECONDS = 5.0
PATIENT_SECONDS = 60.0  # a job may wait for a download
_USUAL_PAUSES = 3
_DYING_SECONDS = 20.0  # from a collective's timeout to the launcher's exit


@dataclass(frozen=True)
class NoProgress:
    seconds: float
    places: list[tuple[int | None, Waiting]]  # each rank that stands still, and where
    is_idle: bool
    is_deadlock: bool = False

    @property
    def is_worth_saying(self) -> bool:
        """While the job still runs."""
        return self.is_deadlock or (self.seconds >= PATIENT_SECONDS and (self.is_idle or bool(self.places)))


def exhaustion(output: str) -> list[Finding]:
    """A worker that cannot hand a batch over only prints the error, and the main process waits for ever."""
    return [finding for finding in rules.recognise(output) if finding.id in ("fd-exhausted", "shm-exhausted")][:1]


def slowest_step(recording: Recording) -> float:
    return max(((b.time - a.time) / max(1, b.step - a.step) for a, b in pairwise(recording.main.gauges)), default=0)


def is_deadlock(stall: Stall, ranks: list[tuple[int, Waiting | None]]) -> bool:
    """Ranks that are busy at one place may be in a slow backward pass, and a group may wait for another node."""
    places = [place for _, place in ranks if place]
    differ = len({(place.position.steps, tuple(place.stack)) for place in places}) > 1
    spins = differ and not all(place.idle for place in places)
    is_joining = any("init_process_group" in place.doing for place in places)
    return stall.has_lasted(ranks, spins) and len(ranks) > 1 and not is_joining


class StallWatch:
    def __init__(self) -> None:
        self._idle, self._stall = IdleClock(), Stall()
        self._signs, self._changed = (0, 0), time.monotonic()  # bytes printed and bytes held
        self._latest: NoProgress | None = None
        self._deadlock: tuple[float, NoProgress] | None = None  # the last time that every rank waited for the others

    def look(
        self,
        recordings: dict[int, Recording],
        waiting: dict[int, tuple[float, Waiting]],
        samples: list[TreeSample],
        printed: int,
    ) -> NoProgress | None:
        if not samples:
            return None
        now, living = time.monotonic(), {process.pid for process in samples[-1].processes}
        ranks = [recording for pid, recording in recordings.items() if pid in living]
        pids = [rank.pid for rank in ranks] or [pid for pid in waiting if pid in living]
        places = [(recordings[pid].rank if ranks else None, waiting[pid][1]) for pid in pids if pid in waiting]
        still = now - max(waiting[pid][0] for pid in pids) if pids and len(places) == len(pids) else 0.0
        idle = self._idle_seconds(samples[-1], printed)
        usual = max(SHORTEST_SECONDS, _USUAL_PAUSES * max(map(slowest_step, ranks), default=0))
        self._latest = None
        if is_deadlock(self._stall, [(pid, waiting[pid][1] if pid in waiting else None) for pid in pids]):
            self._deadlock = now, NoProgress(still, places, all(place.idle for _, place in places), is_deadlock=True)
            self._latest = self._deadlock[1] if still >= SHORTEST_SECONDS else None
        elif silence := _unusual_silence(ranks):
            self._latest = NoProgress(silence, places, idle >= SHORTEST_SECONDS)
        elif (quiet := min(idle, still) if ranks else idle) >= usual:
            self._latest = NoProgress(quiet, places, is_idle=True)
        return self._latest

    def at_the_end(self, record: JobRecord) -> NoProgress | None:
        """A job that ended by itself was not stuck, unless a collective's timeout is what ended it."""
        if record.ending != "exited":
            return self._latest
        has_timed_out = (
            self._deadlock and not record.succeeded and time.monotonic() - self._deadlock[0] < _DYING_SECONDS
        )
        return self._deadlock[1] if self._deadlock and has_timed_out else None

    def _idle_seconds(self, sample: TreeSample, printed: int) -> float:
        """A job that is light on the processor still shows that it lives by its output or its memory."""
        if printed != self._signs[0] or abs(sample.total_bytes - self._signs[1]) > MiB:
            self._signs, self._changed = (printed, sample.total_bytes), time.monotonic()
        processes = []
        for each in sample.processes:
            with suppress(psutil.Error):
                processes.append(psutil.Process(each.pid))
        return min(self._idle.seconds(processes), time.monotonic() - self._changed)


def _unusual_silence(ranks: list[Recording]) -> float:
    """The time since any rank's last step was heard of, if that is much longer than it has ever been."""
    clocks = [[gauge.time for gauge in rank.main.gauges] for rank in ranks if rank.main.gauges and rank.end is None]
    if not clocks:
        return 0.0
    longest = max((b - a for clock in clocks for a, b in pairwise(clock)), default=0)
    silence = time.time() - max(clock[-1] for clock in clocks)
    return silence if silence > max(SHORTEST_SECONDS, _USUAL_PAUSES * longest) else 0.0
