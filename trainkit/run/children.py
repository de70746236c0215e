"""Finds the processes that a job has started, and ends them."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

import psutil

from trainkit.run import host_meter

JANITOR_SECONDS = 1.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Workers whose rank has died become our children, so they can still be found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(wanted: bool) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if wanted else 0)


def with_ids(pids: Iterable[int]) -> set[psutil.Process]:
    """Those that still exist. Unlike an id, a `Process` is never taken for a later process."""
    found = set()
    for pid in pids:
        with suppress(psutil.Error):
            found.add(psutil.Process(pid))
    return found


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Those that are alive, and all that they have started."""
    living = set(filter(is_alive, processes))
    return living | set(filter(is_alive, with_ids(pid for pid, _ in host_meter.walk(each.pid for each in living))))


def family(leaders: Iterable[int] | None = None) -> set[psutil.Process]:
    """Our descendants that stem from the children `leaders`, orphans included. By default, all of them."""
    wanted = None if leaders is None else set(leaders)
    found = set()
    for pid, parent in host_meter.walk([os.getpid()]):
        with suppress(psutil.Error, OSError):
            if wanted is None or pid in wanted or parent in wanted or (psutil.POSIX and os.getsid(pid) in wanted):
                found.add(psutil.Process(pid))
                if wanted is not None:
                    wanted.add(pid)
    return found


def end_all(find: Callable[[], set[psutil.Process]], patience: float = 10.0) -> None:
    """Kill whatever `find` returns until nothing is left, since a process may fork while it is being killed."""
    started = time.monotonic()
    while (alive := [p for p in find() if is_alive(p)]) and (waited := time.monotonic() - started) < patience:
        for process in alive:
            if waited > JANITOR_SECONDS or not host_meter.is_janitor(process):
                with suppress(psutil.Error):
                    process.kill()
        time.sleep(0.002 if waited < 0.1 else 0.02)


def left_behind(leaders: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Ranks whose supervisor has been killed, and all in their sessions. An id stays taken while its session lives."""
    ours = [leader for leader in leaders if leader.is_running() or not psutil.pid_exists(leader.pid)]
    found, sessions = set(ours), {leader.pid for leader in ours}
    for pid in psutil.pids() if sessions else ():
        with suppress(psutil.Error, OSError):
            if psutil.POSIX and os.getsid(pid) in sessions:
                found.add(psutil.Process(pid))
    return with_descendants(found)


def reap_orphans() -> None:
    """Collect the dead, whom a container's first process might leave as zombies for ever."""
    with suppress(ChildProcessError):
        while sys.platform == "linux" and os.waitpid(-1, os.WNOHANG)[0]:
            pass


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # A killed process shows as a zombie while its other threads are still on their way out.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc().prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
