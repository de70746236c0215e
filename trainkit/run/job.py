"""A job as the kernel sees it: one record of what the supervisor saw and what the ranks wrote."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit.errors import BadInput
from trainkit.inject import frames, user_paths
from trainkit.run import shipping, trial_copies
from trainkit.run.history import History
from trainkit.run.records import KEPT_OUTPUT_BYTES, Ended, JobRecord, Printed, Protection, RankRecord, Started
from trainkit.run.samples import TreeSample
from trainkit.run.server import SupervisorLink

OnSample = Callable[[TreeSample], TreeSample]  # it returns the sample as it is to be drawn
_ABORT_AT_EXIT = "terminate called without an active exception"
_ESCAPE_POLL_SECONDS = 0.1  # importing torch takes ten times as long
_SHORTEST_POLL_SECONDS, _POLL_SHARE_OF_AGE = 0.005, 0.05  # a short job is looked at more often


class JobHandle:
    """A job that was sent to the supervisor. Without a `link`, the run had ended, and the job never started."""

    def __init__(
        self,
        record: JobRecord,
        link: SupervisorLink | None,
        definitions: list[Any],
        history: History | None,
        on_sample: OnSample | None,
    ) -> None:
        self.record = record
        self.folder: Path | None = None
        self._link, self._definitions, self._history, self._on_sample = link, definitions, history, on_sample
        self._outputs = [b""] * len(record.ranks)
        self._began = self._next_escape_check = time.monotonic()
        self._kinds_told: set[str] = set()
        self._end = None if link else Ended("stopped")

    def stop(self) -> None:
        if self._link and not self._end:
            self._link.stop_job()

    def has_ended(self, within: float) -> bool:
        now = time.monotonic()
        deadline = now + min(within, max(_SHORTEST_POLL_SECONDS, _POLL_SHARE_OF_AGE * (now - self._began)))
        while self._link and not self._end and (news := self._link.receive(max(0, deadline - time.monotonic()))):
            self._receive(news)
        if not self._end:
            self._stop_if_escaped()
        return bool(self._end)

    def _receive(self, news: object) -> None:
        if isinstance(news, Started):
            self.record.memory_limit, self.folder = news.memory_limit, self.record.job.folder
            for rank, pid in zip(self.record.ranks, news.pids, strict=True):
                rank.pid, rank.state = pid, "running" if self.record.job.command else "starting"
            if self._history:
                self._history.begin()
        elif isinstance(news, Printed):
            self._outputs[news.rank] = kept = (self._outputs[news.rank] + news.output)[-KEPT_OUTPUT_BYTES:]
            rank = self.record.ranks[news.rank]
            rank.output, rank.output_bytes = user_paths.in_text(kept.decode(errors="replace")), news.total_bytes
        elif isinstance(news, TreeSample):
            self.record.peak_host_bytes = max(self.record.peak_host_bytes or 0, news.total_bytes)
            drawn = self._on_sample(news) if self._on_sample else news
            if self._history:
                self._history.add(drawn)
        elif isinstance(news, Ended):
            self._end, self._on_sample = news, None

    def _stop_if_escaped(self) -> None:
        record = self.record
        if record.protection and record.job.command and time.monotonic() >= self._next_escape_check:
            self._next_escape_check = time.monotonic() + _ESCAPE_POLL_SECONDS
            if trial_copies.has_python_without_hook([rank.pid for rank in record.ranks if rank.pid]):
                record.protection = replace(record.protection, has_escaped=True)
                self.stop()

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

    def _take_result(self, rank: RankRecord, file: Path | None) -> None:
        try:
            rank.result, rank.state = file and shipping.unpack_result(file, self._definitions), "finished"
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
