"""Follows a job that is already running. It is never signalled, paused or changed."""

import json
import shutil
import subprocess
import sysconfig
import time
from contextlib import suppress

import psutil

from trainkit.errors import BadInput, require_count
from trainkit.meters import host
from trainkit.meters.samples import TreeSample
from trainkit.observers.frames import frame_at
from trainkit.observers.waiting import Position, Waiting, doing
from trainkit.report import Report
from trainkit.runner.session import Session
from trainkit.runner.stalls import Stall
from trainkit.verbs.watch import stalls
from trainkit.verbs.watch.diagnosis import from_outside
from trainkit.verbs.watch.following import Watched
from trainkit.verbs.watch.reporting import curves, endings, outside_report
from trainkit.verbs.watch.running import USUAL_SECONDS
from trainkit.verbs.watch.samples import Labeller, keep_sample

_SHORTEST_PAUSE = 0.1
_WANTED_SAMPLES = 3 * from_outside.FEWEST_SAMPLES  # a large tree is slow to read, and so is read seldom
_LOOK_SECONDS = 2.0
_YOUNG_SECONDS = 5.0  # a process no older than this is still starting up
_FEWEST_LOOKS = 8  # that find busy ranks where they were, before that counts as standing still
_MOST_STACKS = 16
_PY_SPY_SECONDS = 5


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
    sampler, labeller, watched = host.TreeSampler({process.pid: "main"}), Labeller(), Watched(is_real=True)
    stall_watch, stacks, next_look = stalls.StallWatch(), _Stacks(), 0.0
    saw_start = time.time() - process.create_time() < _YOUNG_SECONDS
    limits, deadline = host.limits(process.pid), time.monotonic() + (seconds or USUAL_SECONDS)
    session.status(f"Watching process {process.pid}")
    ending = ""
    longest_pause = seconds / _WANTED_SAMPLES if seconds else host.LONGEST_PAUSE
    while not ending and (time.monotonic() < deadline or (not seconds and len(watched.samples) < _WANTED_SAMPLES)):
        sample = labeller.labelled(sampler.sample())
        if not any(each.is_root for each in sample.processes) or not process.is_running():
            ending, watched.stall = f"Process {process.pid} ended during the watch.", None
            break
        keep_sample(watched.samples, sample)
        session.history.add(sample)
        limits, watched.stall = host.limits(process.pid), stall_watch.look({}, {}, watched.samples, 0)
        if time.monotonic() >= next_look:
            stacks.look(sample, is_idle=watched.stall is not None)
            next_look = time.monotonic() + _LOOK_SECONDS
            counts = curves.counts(curves.by_seconds(watched.samples), "seconds", [])
            session.publish(Report("watch", "inconclusive", "Still watching.", exhibits=[*counts]))
        if session.stopping.wait(min(sampler.pause(_SHORTEST_PAUSE), longest_pause)):
            ending = "The watch was stopped, and the job runs on."
    has_ended = ending.startswith("Process")
    if not has_ended:
        watched.stall = stacks.stall(watched.stall)
    report = outside_report.build(watched.samples, from_outside.diagnose(watched.samples, saw_start, has_ended), limits)
    report.summary = f"{report.summary} {ending}".strip()
    report.unknown["holder"] = "a running job cannot be looked into. Start it with `trainkit watch -- COMMAND` for that"
    if stacks.problem:
        report.unknown["stacks"] = f"{stacks.problem}, so a job that spins without progress would look busy"
    return endings.conclude(report, watched)


class _Stacks:
    """Where the main thread of each rank is, by py-spy, which reads a process's memory without stopping it."""

    def __init__(self) -> None:
        self._py_spy = shutil.which("py-spy") or shutil.which("py-spy", path=sysconfig.get_path("scripts"))
        self.problem = "" if self._py_spy else "py-spy is not installed"
        self._places: list[tuple[int | None, Waiting]] = []
        self._since, self._looks = time.monotonic(), 0
        self._stall, self._is_deadlock = Stall(), False

    def look(self, sample: TreeSample, is_idle: bool) -> None:
        words = {process.pid: process.label.split() for process in sample.processes}
        ranks: dict[int, int | None] = {pid: int(w[1]) for pid, w in words.items() if w[0] == "rank" and len(w) == 2}
        ranks = ranks or {pid: None for pid, w in words.items() if "helper" not in w}
        found = {pid: self._read(pid, is_idle) for pid in list(ranks)[:_MOST_STACKS] if not self.problem}
        places = [(ranks[pid], place) for pid, place in found.items() if place]
        peers = [(pid, place) for pid, place in found.items() if ranks[pid] is not None or (place and place.doing)]
        self._is_deadlock = stalls.is_deadlock(self._stall, peers)
        if places != self._places:
            self._places, self._since, self._looks = places, time.monotonic(), 0
        self._looks += 1

    def stall(self, idle: stalls.NoProgress | None) -> stalls.NoProgress | None:
        """`idle` is what the processor's clock alone shows."""
        places = self._places
        seconds = idle.seconds if idle else time.monotonic() - self._since
        in_collectives = any(place.doing and "backward" not in place.doing for _, place in places)
        if idle is None and not (self._looks >= _FEWEST_LOOKS and in_collectives):
            return None
        return stalls.NoProgress(seconds, places, idle is not None, self._is_deadlock)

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
