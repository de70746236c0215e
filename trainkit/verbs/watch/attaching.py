"""Follows a job that is already running. It is never signalled, paused or changed."""

import json
import shutil
import subprocess
import sysconfig
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from trainkit.errors import BadInput, require_count
from trainkit.meters import host
from trainkit.observers.frames import frame_at
from trainkit.observers.waiting import Position, Waiting, doing
from trainkit.report import Report
from trainkit.runner.history import keep_sample
from trainkit.runner.session import Session
from trainkit.runner.stalls import RankState, StallWatch
from trainkit.verbs.watch.diagnosis import from_outside
from trainkit.verbs.watch.following import Watched
from trainkit.verbs.watch.reporting.report import build, so_far
from trainkit.verbs.watch.running import USUAL_SECONDS

_SHORTEST_PAUSE = 0.1
_WANTED_SAMPLES = 3 * from_outside.FEWEST_SAMPLES  # a large tree is slow to read, and so is read seldom
_LOOK_SECONDS = 2.0
_YOUNG_SECONDS = 5.0  # a process no older than this is still starting up
_MOST_STACKS = 16
_PY_SPY_SECONDS = 5
_NO_HOLDER = "a running job cannot be looked into. Start it with `trainkit watch -- COMMAND` for that"


def readable_process(pid: object) -> psutil.Process:
    number = require_count("pid", pid, most=2**31 - 1)
    try:
        process = psutil.Process(number)
        if process.status() == psutil.STATUS_ZOMBIE:
            raise BadInput(f"Process {number} has already ended")
        if not process.memory_info().rss:
            raise BadInput(f"Process {number} is a kernel thread, and has no memory of its own")
        if host.has_pss():
            host.read_rollup(number)
    except (psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
        raise BadInput(f"There is no process {number}. In a container, use the id that `ps` shows inside it.") from None
    except (psutil.AccessDenied, PermissionError):
        raise BadInput(f"Not permitted to read process {number}. Run trainkit as the user who started it.") from None
    return process


def attach(process: psutil.Process, seconds: float | None, session: Session) -> Report:
    sampler, watched = host.TreeSampler({process.pid: "main"}), Watched(is_real=True, limits=host.limits(process.pid))
    stalls, stacks, next_look = StallWatch(), _Stacks(), 0.0
    saw_start = time.time() - process.create_time() < _YOUNG_SECONDS
    deadline = time.monotonic() + (seconds or USUAL_SECONDS)
    longest_pause = seconds / _WANTED_SAMPLES if seconds else host.LONGEST_PAUSE
    session.status(f"Watching process {process.pid}")
    has_ended = False
    while time.monotonic() < deadline or (not seconds and len(watched.samples) < _WANTED_SAMPLES):
        sample = sampler.sample()
        if not any(each.is_root for each in sample.processes) or not process.is_running():
            has_ended, watched.stall = True, None
            break
        keep_sample(watched.samples, sample)
        session.history.add(sample)
        if time.monotonic() >= next_look:
            stacks.look(watched)
            next_look = time.monotonic() + _LOOK_SECONDS
            session.publish(so_far(watched))
        watched.stall = stalls.look(stacks.ranks, sample)
        if session.stopping.wait(min(sampler.pause(_SHORTEST_PAUSE), longest_pause)):
            break
    diagnosis = from_outside.diagnose(watched.samples, saw_start, has_ended)
    report = build(watched, replace(diagnosis, no_holder=_NO_HOLDER))
    if has_ended:
        report.summary += f" Process {process.pid} ended during the watch."
    elif session.stopping.is_set():
        report.summary += " The watch was stopped, and the job runs on."
    if stacks.problem:
        report.unknown["stacks"] = f"{stacks.problem}, so a job that spins without progress would look busy"
    return report


class _Stacks:
    """Where the main thread of each rank is, by py-spy, which reads a process's memory without stopping it."""

    def __init__(self) -> None:
        self._py_spy = shutil.which("py-spy") or shutil.which("py-spy", path=sysconfig.get_path("scripts"))
        self.problem = "" if self._py_spy else "py-spy is not installed"
        self.ranks: list[RankState] = []

    def look(self, watched: Watched) -> None:
        words = {process.pid: process.label.split() for process in watched.samples[-1].processes}
        ranks: dict[int, int | None] = {pid: int(w[1]) for pid, w in words.items() if w[0] == "rank" and len(w) == 2}
        ranks = ranks or {pid: None for pid, w in words.items() if "helper" not in w}
        is_idle, self.ranks = bool(watched.stall and watched.stall.is_idle), []
        for pid in list(ranks)[:_MOST_STACKS]:
            watched.note_waiting(pid, None if self.problem else self._read(pid, is_idle))
            since, waiting = watched.waiting.get(pid, (0.0, None))
            if waiting or ranks[pid] is not None:  # a shell has no stack to read
                self.ranks.append(RankState(pid, ranks[pid], waiting, since))

    def _read(self, pid: int, is_idle: bool) -> Waiting | None:
        command = [str(self._py_spy), "dump", "--nonblocking", "--json", "--pid", str(pid)]
        with suppress(OSError, subprocess.TimeoutExpired, ValueError, LookupError):  # not Python, or it has ended
            done = subprocess.run(command, capture_output=True, timeout=_PY_SPY_SECONDS, stdin=subprocess.DEVNULL)
            if b"permission" in done.stderr.lower() or b"root" in done.stderr.lower():
                self.problem = "py-spy is not allowed to read this job"
            threads = json.loads(done.stdout)
            main = min(threads, key=lambda t: (t["thread_name"] != "MainThread", t["os_thread_id"] != pid))
            stack = [frame_at(frame["filename"], frame["line"], frame["name"]) for frame in reversed(main["frames"])]
            return Waiting(stack, doing(stack), is_idle, Position())
        return None
