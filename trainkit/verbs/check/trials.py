"""Runs one trial as a job, gathers what its ranks emit, and ends it if they all sit waiting for each other."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import psutil

from trainkit.observers.ddp.records import Plan, RankLog
from trainkit.runner.job_handle import JobHandle
from trainkit.runner.records import Job, JobRecord
from trainkit.runner.session import Session
from trainkit.verbs.check.torchrun import Cluster
from trainkit.verbs.check.trial import Trial

RANK_MODULES = ["trainkit.verbs.check.training", "trainkit.verbs.check.fake"]
_POLL_SECONDS = 0.2
_IDLE_SECONDS = 2.0
_UNTIMED_IDLE_SECONDS = 6.0  # before a step has been timed, or when other nodes' ranks cannot be seen
_SPINNING_SECONDS = 60.0  # NCCL waits without going idle
_IDLE_SHARE = 0.05
_PEER_GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class Resources:
    ranks: int
    timeout: float | None
    memory_limit: int | None


def _call(shipped: dict[str, Any], function: str, plan: Plan) -> Any:
    """Named by text, so that the kernel never imports the torch side."""
    module, name = function.split(":")
    return getattr(import_module(f"trainkit.verbs.check.{module}"), name)(shipped, plan)


def _prepare() -> None:
    import_module("trainkit.observers.ddp.functions").keep_interceptable()


class Trials:
    def __init__(self, session: Session, resources: Resources, cluster: Cluster | None) -> None:
        self.session, self.resources, self.cluster = session, resources, cluster
        self._slowest_step: float | None = None

    def run(self, plan: Plan) -> Trial:
        if self.cluster is None:
            trial = self._run("training:run_trial", plan, self.resources.ranks, grouped=True)
        else:
            # Each of torchrun's workers runs one rank, and then all read the same records and decide alike.
            own = self._run("training:run_trial", replace(plan, rendezvous=self.cluster.next_meeting()), 1)
            trial = _merge(plan, self.cluster.exchange(own))
        if plan.reference and trial.complete:
            self._slowest_step = max(step.seconds for log in trial.logs for step in log.steps)
        return trial

    def run_alone(self, function: str, plan: Plan) -> Trial:
        """A one-process job. Under torchrun, every worker gets the result of rank 0."""
        if self.cluster is None:
            return self._run(function, plan, 1, grouped=True)
        own = self._run(function, plan, 1, grouped=True) if self.cluster.rank == 0 else None
        self.cluster.next_meeting()
        return self.cluster.exchange(own)[0]

    def agreed(self, value: str) -> str:
        """The first value that is not empty among torchrun's workers, so that all take the same turn."""
        if self.cluster is None:
            return value
        self.cluster.next_meeting()
        return next(filter(None, self.cluster.exchange(value)), "")

    def _run(self, function: str, plan: Plan, ranks: int, grouped: bool = False) -> Trial:
        logs = [RankLog() for _ in range(ranks)]
        events = 0

        def on_event(rank: int, kind: str, payload: Any) -> None:
            nonlocal events
            events += kind != "cuda"
            logs[rank].add(kind, payload)

        job = Job(
            fn=_call,
            args=(function, plan),
            prepare=_prepare,
            ranks=ranks,
            device=plan.device,
            process_group=grouped,
            env=self.cluster.environment() if self.cluster and not grouped else {},
            timeout=self.resources.timeout,
            memory_limit=self.resources.memory_limit,
            sample_seconds=0.25,
        )
        handle = self.session.start(job, on_event=on_event, shown=False)
        stalled = self._supervise(handle, logs, lambda: events, plan.rendezvous is not None)
        return Trial(plan, logs, handle.record, stalled)

    def _supervise(self, handle: JobHandle, logs: list[RankLog], events: Callable[[], int], remote: bool) -> bool:
        """Wait for the job. Returns whether it had to be ended because nothing moved."""
        patience = _UNTIMED_IDLE_SECONDS if self._slowest_step is None or remote else _IDLE_SECONDS
        slack = 10 * (self._slowest_step or 0.0)
        seen, used = -1, 0.0
        moved = worked = peers_running = time.monotonic()
        while handle.wait(_POLL_SECONDS) is None:
            now = time.monotonic()
            if events() != seen or any(log.phase != "stepping" for log in logs):
                seen, moved = events(), now
            before, (used, runnable) = used, _processor_use(handle.record)
            if runnable or used - before > _IDLE_SHARE * _POLL_SECONDS * len(logs) + 0.01:
                worked = now
            if not (remote and self.cluster and self.cluster.someone_has_ended()):
                peers_running = now
            on_nccl = self._slowest_step is not None and any(log.setup and log.setup.backend == "nccl" for log in logs)
            stalled = now - max(moved, worked) > patience + slack or (
                on_nccl and now - moved > _SPINNING_SECONDS + slack
            )
            if stalled or now - peers_running > _PEER_GRACE_SECONDS:
                handle.stop()
                handle.wait()
                return stalled
        return False


def _processor_use(record: JobRecord) -> tuple[float, bool]:
    """The ranks' processor seconds, and whether one wants to run: on a busy machine, starved is not idle."""
    seconds, runnable = 0.0, False
    for rank in record.ranks:
        try:
            process = psutil.Process(rank.pid) if rank.pid else None
            seconds += sum(process.cpu_times()[:2]) if process else 0.0
            # Only Linux reports a state for the main thread; elsewhere every process is "running".
            runnable |= not process or (psutil.LINUX and process.status() != psutil.STATUS_SLEEPING)
        except psutil.Error:
            runnable = True
    return seconds, runnable


def _merge(plan: Plan, parts: list[Trial]) -> Trial:
    ranks = [replace(part.record.ranks[0], rank=rank) for rank, part in enumerate(parts)]
    telling = next((part for part in parts if part.record.ending not in ("exited", "stopped")), parts[0])
    stalled = any(part.stalled for part in parts)
    return Trial(plan, [part.logs[0] for part in parts], replace(telling.record, ranks=ranks), stalled)
