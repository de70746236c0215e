"""Gathers what one run of a job writes down, and what is seen of it from outside."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainkit.host_memory.records import Census, Entry, HeapRecording, ProcessLog, Start, WorkerStart
from trainkit.inject.exits import Waiting
from trainkit.inject.frames import Crash
from trainkit.run import host_meter
from trainkit.run.program import Program
from trainkit.run.real_job import JobOutput
from trainkit.run.records import JobRecord
from trainkit.run.samples import HostLimits, TreeSample
from trainkit.run.stalls import NoProgress, RankState

MOST_RECORDINGS = 128  # a sweep may train in thousands of processes, one after another


@dataclass
class Watched:
    """One run of a job. Processes are known by their ids."""

    program: Program = field(default_factory=Program)
    is_real: bool = False
    shares_terminal: bool = False  # so the user has seen its output
    recordings: dict[int, HeapRecording] = field(default_factory=dict)
    samples: list[TreeSample] = field(default_factory=list)
    limits: HostLimits = field(default_factory=host_meter.limits)  # before it started
    record: JobRecord | None = None
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # of the observers
    crashes: dict[int, Crash] = field(default_factory=dict)
    exit_messages: dict[int, str] = field(default_factory=dict)  # such as a launcher's account of a rank's death
    snapshots: list[Path] = field(default_factory=list)
    waiting: dict[int, tuple[float, Waiting]] = field(default_factory=dict)  # since when, and where
    stall: NoProgress | None = None  # as the run ended
    skip_after: int | None = None  # set once its passes are shortened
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
        """The first rank's, or with several jobs in a row the longest one's."""
        order = sorted(self.recordings.values(), key=lambda r: (r.start is None, r.rank or 0, -r.main.steps))
        return order[0] if order else HeapRecording()

    @property
    def rank_numbers(self) -> dict[int, int]:
        return {pid: each.rank for pid, each in self.recordings.copy().items() if each.rank is not None}

    @property
    def samples_since_first_step(self) -> list[TreeSample]:
        """All of them, if there was none."""
        since = min((rank.main.gauges[0].time for rank in self.ranks), default=0)
        return [sample for sample in self.samples if sample.time >= since] or self.samples[-1:]

    @property
    def is_blind(self) -> bool:
        return bool(self.errors)

    @property
    def seconds(self) -> float:
        gauges = self.recording.main.gauges
        return gauges[-1].time - gauges[0].time if gauges else 0.0

    def note_waiting(self, pid: int, waiting: Waiting | None) -> None:
        since, before = self.waiting.pop(pid, (0.0, None))
        if waiting is not None:
            has_moved = before is None or (before.stack, before.position) != (waiting.stack, waiting.position)
            self.waiting[pid] = time.monotonic() if has_moved else since, waiting

    def rank_states(self) -> list[RankState]:
        """Of the living processes that train or, before any is known to, of those that stand still."""
        if self.is_blind:  # what the journals say is stale
            return []
        living = {process.pid for sample in self.samples[-1:] for process in sample.processes}
        known = [recording for pid, recording in self.recordings.items() if pid in living]
        states = []
        for each in known or [HeapRecording(pid) for pid in self.waiting if pid in living]:
            since, waiting = self.waiting.get(each.pid, (0.0, None))
            steps = [(gauge.time, gauge.step) for gauge in each.main.gauges] if each.end is None else []
            states.append(RankState(each.pid, each.rank, waiting, since, steps))
        return states


class Collector:
    """Puts the entries of the journals into a `Watched`."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._workers: dict[int, tuple[HeapRecording, ProcessLog]] = {}

    def add(self, pid: int, kind: str, payload: Any) -> None:
        watched = self._watched
        if kind == "heap":
            self._add_entry(pid, payload)
        elif kind in ("note", "blind"):
            texts = watched.notes if kind == "note" else watched.errors
            texts += [] if payload in texts else [payload]
        elif kind == "crash" and len(watched.crashes) < MOST_RECORDINGS:
            watched.crashes.setdefault(pid, payload)
        elif kind == "exit-message" and len(watched.exit_messages) < MOST_RECORDINGS:
            watched.exit_messages.setdefault(pid, payload)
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
        elif isinstance(entry, Census) and entry.tree is None and log is recording.main and self._watched.samples:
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
