"""Collects the records of one run: the job's journals, and the samples that are taken from outside."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainkit.host_memory.records import Entry, HeapRecording, Pause, ProcessLog, Scan, Start, WorkerStart
from trainkit.inject.exits import Waiting
from trainkit.inject.frames import Crash
from trainkit.run import host_meter
from trainkit.run.following import Follower
from trainkit.run.program import Program
from trainkit.run.real_job import JobOutput
from trainkit.run.records import JobRecord
from trainkit.run.samples import HostLimits, TreeSample
from trainkit.run.stalls import NoProgress, RankState

MOST_RECORDINGS = 128  # a hyperparameter search may train in thousands of processes


@dataclass
class Watched:
    """Everything that is known about one run. The keys of the dicts are process ids."""

    program: Program = field(default_factory=Program)
    is_real: bool = False
    is_on_cpu: bool = False  # code that asks for CUDA runs on the CPU
    shares_terminal: bool = False  # the user has then seen the job's output
    recordings: dict[int, HeapRecording] = field(default_factory=dict)
    samples: list[TreeSample] = field(default_factory=list)
    limits: HostLimits = field(default_factory=host_meter.limits)  # read before the job started
    record: JobRecord | None = None
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what the job does, and this run turned off
    errors: list[str] = field(default_factory=list)  # tracebacks of observers that failed
    crashes: dict[int, Crash] = field(default_factory=dict)
    exit_messages: dict[int, str] = field(default_factory=dict)  # such as the signal that killed a rank
    snapshots: list[Path] = field(default_factory=list)
    waiting: dict[int, tuple[float, Waiting]] = field(default_factory=dict)  # since when each process waits, and where
    stall: NoProgress | None = None  # at the end of the run
    skip_after: int | None = None  # set when epochs are shortened to about this many batches
    paused: dict[int, Pause] = field(default_factory=dict)  # the processes that wait for an answer
    ran_rare_code: bool = False
    unchecked: str = ""  # describes code that ran too rarely to show a leak
    time_was_up: bool = False
    was_stopped: bool = False  # by the user
    output: JobOutput = field(default_factory=JobOutput)  # of a real job

    @property
    def ranks(self) -> list[HeapRecording]:
        """The processes that took steps."""
        stepping = (recording for recording in self.recordings.values() if recording.main.steps)
        return sorted(stepping, key=lambda recording: recording.rank or 0)

    @property
    def recording(self) -> HeapRecording:
        """The recording of the first rank. If several jobs ran one after another, it is that of the longest."""
        order = sorted(self.recordings.values(), key=lambda r: (r.start is None, r.rank or 0, -r.main.steps))
        return order[0] if order else HeapRecording()

    @property
    def rank_numbers(self) -> dict[int, int]:
        return {pid: each.rank for pid, each in self.recordings.copy().items() if each.rank is not None}

    @property
    def samples_since_first_step(self) -> list[TreeSample]:
        """If the job took no step, these are all the samples."""
        since = min((rank.main.gauges[0].time for rank in self.ranks), default=0)
        return [sample for sample in self.samples if sample.time >= since] or self.samples[-1:]

    @property
    def succeeded(self) -> bool:
        """Whether the job ran to its end without an error."""
        return self.record is not None and self.record.succeeded

    @property
    def observer_failed(self) -> bool:
        return bool(self.errors)

    @property
    def seconds(self) -> float:
        gauges = self.recording.main.gauges
        return max(0.0, gauges[-1].time - gauges[0].time - self.recording.paused_seconds) if gauges else 0.0

    def note_waiting(self, pid: int, waiting: Waiting | None) -> None:
        since, before = self.waiting.pop(pid, (0.0, None))
        if waiting is not None:
            has_moved = before is None or (before.stack, before.position) != (waiting.stack, waiting.position)
            self.waiting[pid] = time.monotonic() if has_moved else since, waiting

    def rank_states(self) -> list[RankState]:
        """The state of each living process that trains. Before any has trained, that of each one that waits."""
        if self.observer_failed:  # the journals are out of date
            return []
        living = {process.pid for sample in self.samples[-1:] for process in sample.processes}
        known = [recording for pid, recording in self.recordings.items() if pid in living]
        states = []
        for each in known or [HeapRecording(pid) for pid in self.waiting if pid in living]:
            since, waiting = self.waiting.get(each.pid, (0.0, None))
            steps = [(gauge.time, gauge.step) for gauge in each.main.gauges] if each.end is None else []
            states.append(RankState(each.pid, each.rank, waiting, since, steps))
        return states


class Collector(Follower):
    """Puts the entries of the journals into a `Watched`."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._workers: dict[int, tuple[HeapRecording, ProcessLog]] = {}

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        watched = self._watched
        if kind == "heap":
            self._add_entry(pid, payload)
        elif kind == "pause":
            watched.paused[pid], self._recording(pid).paused_seconds = payload, payload.earlier_seconds
        elif kind in ("note", "left_out", "blind"):
            texts = {"note": watched.notes, "left_out": watched.left_out, "blind": watched.errors}[kind]
            texts += [] if payload in texts else [payload]
        elif kind == "crash" and len(watched.crashes) < MOST_RECORDINGS:
            watched.crashes.setdefault(pid, payload)
        elif kind == "exit-message" and len(watched.exit_messages) < MOST_RECORDINGS:
            watched.exit_messages.setdefault(pid, payload)
        elif kind == "on_cpu":
            watched.is_on_cpu = True
        elif kind == "snapshot":
            watched.snapshots.append(Path(payload))
        elif kind == "waiting":
            watched.note_waiting(pid, payload)

    def _add_entry(self, pid: int, entry: Entry) -> None:
        if isinstance(entry, WorkerStart):
            self._workers[pid] = self._recording(entry.parent), ProcessLog()
        recording, log = self._workers.get(pid) or (self._recording(pid), self._recording(pid).main)
        if isinstance(entry, Start) and entry.limits is None:
            entry = replace(entry, limits=host_meter.limits(pid))
        elif isinstance(entry, Scan) and entry.tree is None and log is recording.main and self._watched.samples:
            taken = entry.gauge.time
            nearest = min(self._watched.samples[-20:], key=lambda sample: abs(sample.time - taken))
            entry = replace(entry, tree=_subtree(nearest, pid))
        recording.add(log, entry)

    def _recording(self, pid: int) -> HeapRecording:
        recordings = self._watched.recordings
        if pid not in recordings and len(recordings) >= MOST_RECORDINGS:
            oldest = recordings.pop(next(iter(recordings)))
            self._workers = {worker: pair for worker, pair in self._workers.items() if pair[0] is not oldest}
        return recordings.setdefault(pid, HeapRecording(pid))


def _subtree(sample: TreeSample, root: int) -> TreeSample | None:
    family = {root}
    for process in sample.processes:  # parents come first
        if process.parent in family:
            family.add(process.pid)
    processes = [process for process in sample.processes if process.pid in family]
    return replace(sample, processes=processes) if processes and processes[0].pid == root else None
