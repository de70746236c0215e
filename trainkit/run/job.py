"""A job as the kernel sees it: one record of what the supervisor saw and what the ranks wrote."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from trainkit.errors import BadInput
from trainkit.inject import frames, user_paths
from trainkit.run import shipping, trial_copies
from trainkit.run.history import History
from trainkit.run.records import (
    KEPT_OUTPUT_BYTES,
    Ended,
    Job,
    JobNews,
    JobRecord,
    Printed,
    Protection,
    RankRecord,
    Started,
)
from trainkit.run.samples import TreeSample

OnSample = Callable[[TreeSample], TreeSample]  # it returns the sample as it is to be drawn
_ABORT_AT_EXIT = "terminate called without an active exception"
_ESCAPE_POLL_SECONDS = 0.1  # importing torch takes ten times as long


class JobHandle:
    """The session's listening thread calls `receive`. `follow` calls the rest."""

    def __init__(
        self,
        job: Job,
        stop: Callable[[], None],
        definitions: list[Any],
        history: History | None,
        on_sample: OnSample | None,
    ) -> None:
        self.record = JobRecord(job, [RankRecord(rank) for rank in range(job.ranks)])
        self.folder: Path | None = None
        self.stop = stop
        self.processes: list[psutil.Process] = []  # they know if their ids are given to others
        self._definitions, self._history, self._on_sample = definitions, history, on_sample
        self._outputs = [b""] * job.ranks
        self._next_escape_check = 0.0
        self._kinds_told: set[str] = set()
        self._end: Ended | None = None
        self._has_ended = threading.Event()

    def receive(self, news: JobNews) -> None:
        if isinstance(news, Started):
            self._start(news)
        elif isinstance(news, Printed):
            self._outputs[news.rank] = kept = (self._outputs[news.rank] + news.output)[-KEPT_OUTPUT_BYTES:]
            rank = self.record.ranks[news.rank]
            rank.output, rank.output_bytes = user_paths.in_text(kept.decode(errors="replace")), news.total_bytes
        elif isinstance(news, TreeSample):
            self.record.peak_host_bytes = max(self.record.peak_host_bytes or 0, news.total_bytes)
            drawn = self._on_sample(news) if self._on_sample else news
            if self._history:
                self._history.add(drawn)
        else:
            self._end, self._on_sample = news, None
            self._has_ended.set()

    def _start(self, started: Started) -> None:
        self.record.memory_limit = started.memory_limit
        for rank, pid in zip(self.record.ranks, started.pids, strict=True):
            rank.pid = pid
            with suppress(psutil.Error):
                self.processes.append(psutil.Process(pid))
            if self.record.job.command:
                rank.state = "running"
        if self._history:
            self._history.begin()
        self.folder = started.folder

    def has_ended(self, within: float) -> bool:
        if self._has_ended.wait(within):
            return True
        if self.record.protection and self.record.job.command and time.monotonic() >= self._next_escape_check:
            self._next_escape_check = time.monotonic() + _ESCAPE_POLL_SECONDS
            if trial_copies.has_python_without_hook([process.pid for process in self.processes]):
                self.record.protection = replace(self.record.protection, has_escaped=True)
                self.stop()
        return False

    def take(self, pid: int, kind: str, payload: Any) -> bool:
        self._kinds_told.add(kind)
        if kind == "normal-end":
            return True
        if kind == "sandbox":
            known = self.record.protection
            self.record.protection = known.updated(payload) if known else Protection(**payload)
            return True
        rank = next((rank for rank in self.record.ranks if rank.pid == pid), None)
        if rank is None:
            return False
        if kind == "ready":
            rank.state = "running"
            self.record.backend, self.record.device, self.record.environment = payload
        elif kind == "result":
            self._take_result(rank, payload)
        elif kind == "failed":
            rank.crash, rank.state = payload, "failed"
        elif kind == "progress":
            rank.step, rank.steps = payload
        elif kind in ("mark", "values", "cuda"):
            self._draw(rank.rank, kind, payload)
        else:
            return False
        return True

    def _draw(self, rank: int, kind: str, payload: Any) -> None:
        if self._history is None:
            return
        if kind == "cuda":
            self._history.add_cuda(rank, payload)
        elif kind == "values":
            for when, values in payload:
                self._history.add_values(rank, when, values)
        elif rank == 0:  # every rank marks the same epochs
            self._history.mark(payload[1], when=payload[0])

    def _take_result(self, rank: RankRecord, data: bytes) -> None:
        try:
            rank.result, rank.state = shipping.unpack_result(data, self._definitions), "finished"
        except Exception as error:
            problem = BadInput(f"The function finished, but its result cannot be loaded here: {error!r}")
            rank.crash, rank.state = frames.crash_from(problem), "failed"

    def _aborted_after_its_end(self, rank: RankRecord) -> bool:
        """Now and then, a thread of gloo frees a tensor while Python shuts down, and that aborts the process."""
        return _ABORT_AT_EXIT in rank.output and "normal-end" in self._kinds_told and "crash" not in self._kinds_told

    def conclude(self) -> None:
        end, record = self._end, self.record
        assert end is not None
        for rank, (exit_code, dump) in zip(record.ranks, end.exits, strict=False):
            if rank.state in ("finished", "failed"):
                rank.exit_code = int(rank.state == "failed")
                continue
            rank.exit_code, rank.stack = exit_code, frames.parse_dump(user_paths.in_text(dump))
            if exit_code is not None:  # a function that returns always reports; a command only exits
                is_finished = record.job.command and (exit_code == 0 or self._aborted_after_its_end(rank))
                rank.state = "finished" if is_finished else "failed"
        for rank in record.ranks:
            rank.state = "stopped" if rank.state in ("starting", "running") else rank.state
        record.memory_limit = end.memory_limit or record.memory_limit
        record.seconds, record.problem, record.ending = end.seconds, end.problem, end.ending
