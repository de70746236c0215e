"""The supervisor's child processes: starting them, and ending them with all that they started."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil

from trainkit.run import host_meter, interpreter, rank

JANITOR_SECONDS = 1.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

supervisor_descriptors: set[int] = set()  # a forked rank closes these, or nobody would see their end of file


@dataclass
class Child:
    process: psutil.Process  # refuses to signal a pid that has been reused
    status: int | None
    output: int
    wait: Callable[[], int]


def adopt_orphans() -> None:
    """Workers whose rank has died become our children, so they can still be found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(wanted: bool) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if wanted else 0)


def fork_rank(assignment: rank.Assignment) -> Child:
    (status, status_end), (output, output_end) = _pipe(), _pipe()
    pid = interpreter.fork()
    if pid == 0:
        try:
            os.setsid()
            die_with_parent(True)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.dup2(output_end, 1)
            os.dup2(output_end, 2)
            for descriptor in (*supervisor_descriptors, output_end):
                os.close(descriptor)
            rank.serve(assignment, status_end)
        finally:
            os._exit(1)
    os.close(status_end)
    os.close(output_end)
    return Child(psutil.Process(pid), status, output, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def spawn_rank(assignment: rank.Assignment) -> Child:
    (status, status_end), (output, output_end) = _pipe(), _pipe()
    assignment_end, assignment_pipe = os.pipe()
    supervisor_descriptors.add(assignment_pipe)
    try:
        streams = {"stdin": assignment_end, "stdout": status_end, "stderr": output_end}
        process = interpreter.start("rank", env=os.environ | assignment.env, **streams)
    finally:
        for descriptor in (assignment_end, status_end, output_end):
            os.close(descriptor)

    def send_assignment_and_wait() -> int:
        with suppress(OSError):
            interpreter.send(assignment_pipe, assignment)
        close(assignment_pipe)
        return process.wait()

    return Child(psutil.Process(process.pid), status, output, send_assignment_and_wait)


def spawn_command(command: tuple[str, ...], env: dict[str, str]) -> Child:
    if sys.platform == "win32":  # the supervisor's own group is deaf to Ctrl-C, which a command must not inherit
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    output, output_end = _pipe()
    try:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output_end, "stderr": output_end}
        process = subprocess.Popen(command, env=os.environ | env, start_new_session=True, **streams)
    finally:
        os.close(output_end)
    return Child(psutil.Process(process.pid), None, output, process.wait)


descriptor_lock = threading.Lock()  # held while children start, so that the set above is true at a fork


def close(descriptor: int) -> None:
    with descriptor_lock:
        supervisor_descriptors.discard(descriptor)
        os.close(descriptor)


def _pipe() -> tuple[int, int]:
    ours, theirs = os.pipe()
    supervisor_descriptors.add(ours)
    return ours, theirs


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
    for pid, _ in host_meter.walk(process.pid for process in found if process.is_running()):
        with suppress(psutil.Error):
            found.add(psutil.Process(pid))
    return found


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
