"""`watch --pid` reads the memory of a running job. It never signals, pauses or changes the job."""

import json
import shutil
import subprocess
import sysconfig
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from trainkit.errors import BadInput, require_count
from trainkit.host_memory.diagnosis import from_outside
from trainkit.host_memory.following import Watched
from trainkit.host_memory.report import build, so_far
from trainkit.host_memory.starting import USUAL_SECONDS
from trainkit.inject.exits import Position, Waiting, doing
from trainkit.inject.frames import frame_at
from trainkit.report import Report
from trainkit.run import host_meter
from trainkit.run.following import Follower
from trainkit.run.history import keep_sample
from trainkit.run.records import Job, JobRecord
from trainkit.run.session import Session
from trainkit.run.stalls import RankState, StallWatch

_SHORTEST_PAUSE = 0.1
_WANTED_SAMPLES = 3 * from_outside.FEWEST_SAMPLES  # a large process tree is slow to read, so it is read less often
_LOOK_SECONDS = 2.0
_YOUNG_SECONDS = 5.0  # a younger process is still starting
_MOST_STACKS = 16
_PY_SPY_SECONDS = 5
_NO_HOLDER = "trainkit cannot inspect a job that is already running. Start it with `trainkit watch -- COMMAND`"


def readable_process(pid: object) -> psutil.Process:
    number = require_count("pid", pid, most=2**31 - 1)
    try:
        process = psutil.Process(number)
        if process.status() == psutil.STATUS_ZOMBIE:
            raise BadInput(f"Process {number} has already ended")
        if not process.memory_info().rss:
            raise BadInput(f"Process {number} is a kernel thread, and has no memory of its own")
        if host_meter.has_pss():
            host_meter.read_rollup(number)
    except (psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
        raise BadInput(f"There is no process {number}. In a container, use the id that `ps` shows inside it.") from None
    except (psutil.AccessDenied, PermissionError):
        raise BadInput(f"Not permitted to read process {number}. Run trainkit as the user who started it.") from None
    return process


class _Attached(Follower):
    """A job that trainkit did not start, and that has no journal. `has_ended` refers to the watch, not the job."""

    folder: Path | None = None

    def __init__(self, process: psutil.Process, seconds: float | None, session: Session) -> None:
        self.record = JobRecord(Job(), [])
        self.watched, self.stacks = Watched(is_real=True, limits=host_meter.limits(process.pid)), _Stacks()
        self.has_exited = False
        self._process, self._seconds, self._session = process, seconds, session
        self._sampler, self._stalls = host_meter.TreeSampler({process.pid: "main"}), StallWatch()
        self._deadline, self._next_look = time.monotonic() + (seconds or USUAL_SECONDS), 0.0
        self.poll_seconds = 0.0

    def has_ended(self, within: float) -> bool:
        has_enough = bool(self._seconds) or len(self.watched.samples) >= _WANTED_SAMPLES
        is_stopped = self._session.stopping.wait(within)
        return is_stopped or self.has_exited or (has_enough and time.monotonic() >= self._deadline)

    def look(self) -> None:
        watched, sample = self.watched, self._sampler.sample()
        if not any(each.is_root for each in sample.processes) or not self._process.is_running():
            self.has_exited, watched.stall, self.poll_seconds = True, None, 0.0
            return
        keep_sample(watched.samples, sample)
        self._session.history.add(sample)
        if time.monotonic() >= self._next_look:
            self.stacks.look(watched)
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self._session.publish(so_far(watched))
        watched.stall = self._stalls.look(self.stacks.ranks, sample)
        longest_pause = self._seconds / _WANTED_SAMPLES if self._seconds else host_meter.LONGEST_PAUSE
        self.poll_seconds = min(self._sampler.pause(_SHORTEST_PAUSE), longest_pause)

    def take(self, pid: int, kind: str, payload: object) -> bool:
        return False

    def conclude(self) -> None: ...


def attach(process: psutil.Process, seconds: float | None, session: Session) -> Report:
    saw_start = time.time() - process.create_time() < _YOUNG_SECONDS
    session.status(f"Watching process {process.pid}")
    job = _Attached(process, seconds, session)
    session.follow(job, job)
    diagnosis = from_outside.diagnose(job.watched.samples, saw_start, job.has_exited)
    report = build(job.watched, replace(diagnosis, no_holder=_NO_HOLDER))
    if job.has_exited:
        report.summary += f" Process {process.pid} ended during the watch."
    elif session.stopping.is_set():
        report.summary += " The watch was stopped, and the job is still running."
    if job.stacks.problem:
        report.unknown["stacks"] = (
            f"{job.stacks.problem}, so trainkit cannot tell a busy job from one that is stuck in a loop"
        )
    return report


class _Stacks:
    """Reads the main thread's stack in each rank with py-spy, which does not pause the process."""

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
