"""Whether a job's ranks are deadlocked, by what `report_waiting` tells from inside them."""

import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from trainkit.observers.waiting import Waiting

IDLE_SECONDS = 2.0
SPINNING_SECONDS = 60.0  # NCCL waits without going idle, and so looks like a slow exchange


class Stall:
    """A rank that computes, sleeps or waits for a child process is not in an exchange, and so is waited for."""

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
    """On a busy machine, starved is not idle. Only Linux has a state for the main thread."""
    with suppress(psutil.Error):
        return not psutil.LINUX or psutil.Process(pid).status() != psutil.STATUS_RUNNING
    return True
