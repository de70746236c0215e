"""A job as the kernel sees it: the keeper's messages, gathered into a record."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from trainkit.errors import BadInput
from trainkit.meters.samples import TreeSample
from trainkit.observers import frames, user_paths
from trainkit.runner import shipping, trial_copies
from trainkit.runner.history import History
from trainkit.runner.records import KEPT_OUTPUT_BYTES, Ending, Job, JobRecord, RankRecord

OnEvent = Callable[[int, str, Any], None]
OnSample = Callable[[TreeSample], TreeSample]  # it returns the sample as it is to be drawn
_ESCAPE_POLL_SECONDS = 0.1  # importing torch takes ten times as long


class JobHandle:
    def __init__(
        self,
        job: Job,
        stop: Callable[[], None],
        definitions: list[Any],
        history: History | None,
        on_event: OnEvent | None,
        on_sample: OnSample | None,
    ) -> None:
        self.record = JobRecord(job, [RankRecord(rank) for rank in range(job.ranks)])
        self.environment: dict[str, str] = {}
        self.stop = stop
        self._definitions, self._history = definitions, history
        self._on_event, self._on_sample = on_event, on_sample
        self.processes: list[psutil.Process] = []  # they know if their ids are given to others
        self.has_escaped = False
        self._outputs = [b""] * job.ranks
        self._ended = threading.Event()

    def wait(self, timeout: float | None = None) -> JobRecord | None:
        """The finished record, or None if `timeout` passes first."""
        return self.record if self._ended.wait(timeout) else None

    def end_if_unguarded(self) -> None:
        """Until the job ends, look for a Python process that the hook has not reached."""
        while not self._ended.wait(_ESCAPE_POLL_SECONDS):
            if trial_copies.has_python_without_hook([process.pid for process in self.processes]):
                self.has_escaped = True
                return self.stop()

    def receive(self, kind: str, *details: Any) -> None:
        getattr(self, f"_receive_{kind}")(*details)

    def finish(self, ending: Ending, problem: str = "") -> None:
        for rank in self.record.ranks:
            if rank.state in ("starting", "running"):
                rank.state = "stopped"
        if sandbox := self.record.job.sandbox:
            self.record.protection = trial_copies.protection_of(sandbox, self.has_escaped)
        self.record.ending, self.record.problem = ending, problem
        self._on_event = self._on_sample = None
        self._ended.set()

    def _receive_started(self, pids: list[int], memory_limit: int) -> None:
        self.record.memory_limit = memory_limit
        for rank, pid in zip(self.record.ranks, pids, strict=True):
            rank.pid = pid
            with suppress(psutil.Error):
                self.processes.append(psutil.Process(pid))
            if self.record.job.command:
                rank.state = "running"
        if self._history:
            self._history.begin()

    def _receive_event(self, index: int, kind: str, data: bytes) -> None:
        rank = self.record.ranks[index]
        if kind == "result":
            return self._receive_result(rank, data)
        payload = pickle.loads(data)
        if user_paths.STORE.encode() in data:
            payload = user_paths.in_record(payload)
        if kind == "ready":
            rank.state = "running"
            self.record.backend, self.record.device = payload["backend"], payload["device"]
            self.environment = payload["environment"]
            self.record.torch_version = self.environment["torch"]
        elif kind == "crash":
            rank.crash, rank.state = payload, "failed"
        elif kind == "progress":
            rank.step, rank.steps = payload
        elif kind in ("mark", "values", "cuda"):
            if self._history:
                self._draw(self._history, index, kind, payload)
            if kind == "cuda" and self._on_event:
                self._on_event(index, kind, payload)
        elif self._on_event:
            self._on_event(index, kind, payload)

    @staticmethod
    def _draw(history: History, rank: int, kind: str, payload: Any) -> None:
        if kind == "cuda":
            history.add_cuda(rank, payload)
        elif kind == "values":
            for when, values in payload:
                history.add_values(rank, when, values)
        elif rank == 0:  # every rank marks the same epochs
            history.mark(payload[1], when=payload[0])

    def _receive_result(self, rank: RankRecord, data: bytes) -> None:
        try:
            rank.result, rank.state = shipping.unpack_result(data, self._definitions), "finished"
        except Exception as error:
            problem = BadInput(f"The function finished, but its result cannot be loaded here: {error!r}")
            rank.crash, rank.state = frames.crash_from(problem), "failed"

    def _receive_output(self, index: int, output: bytes, total: int) -> None:
        self._outputs[index] = (self._outputs[index] + output)[-KEPT_OUTPUT_BYTES:]
        rank = self.record.ranks[index]
        rank.output, rank.output_bytes = user_paths.in_text(self._outputs[index].decode(errors="replace")), total

    def _receive_sample(self, sample: TreeSample) -> None:
        self.record.peak_host_bytes = max(self.record.peak_host_bytes or 0, sample.total_bytes)
        if self._on_sample:
            sample = self._on_sample(sample)
        if self._history:
            self._history.add(sample)

    def _receive_ended(
        self, ending: Ending, seconds: float, limit: int, exit_codes: list[int | None], dumps: list[str]
    ) -> None:
        self.record.seconds, self.record.memory_limit = seconds, limit
        for rank, exit_code, dump in zip(self.record.ranks, exit_codes, dumps, strict=True):
            if rank.state in ("finished", "failed"):
                rank.exit_code = int(rank.state == "failed")
                continue
            rank.exit_code, rank.stack = exit_code, frames.parse_dump(user_paths.in_text(dump))
            if exit_code is not None:  # a function that returns always reports; a command only exits
                rank.state = "finished" if self.record.job.command and exit_code == 0 else "failed"
        self.finish(ending)

    def _receive_lost(self, problem: str) -> None:
        self.finish("lost", problem)
