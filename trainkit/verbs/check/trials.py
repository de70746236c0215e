"""Runs one trial as a job, follows its journals, and ends it once there is nothing more to see."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from trainkit.job import startup
from trainkit.job.sandbox_settings import Sharing
from trainkit.meters import tree
from trainkit.meters.activity import IdleClock
from trainkit.observers.ddp.records import Plan, RankLog
from trainkit.observers.journal import JournalReader
from trainkit.runner.children import is_alive
from trainkit.runner.job_handle import JobHandle
from trainkit.runner.records import Job, JobRecord, RankRecord
from trainkit.runner.scripts import Program
from trainkit.runner.session import Session
from trainkit.runner.stalls import Stall
from trainkit.verbs.check.torchrun import Cluster
from trainkit.verbs.check.trial import Journals, Trial

RANK_MODULES = [
    "trainkit.verbs.check.in_job.training",
    "trainkit.verbs.check.in_job.fake",
    "trainkit.job.cpu",
]
_BUILT_IN_SCRIPT = "training:run_trial"  # in in_job/; it runs only where the user gave no program
OUTSIDE_SECONDS = 60.0  # for a job that can only be watched from outside
_POLL_SECONDS = 0.05
_PEERS_SECONDS = 0.3  # after a crash, for the other ranks to tell their side
_EXIT_SECONDS = 2.0  # after a rank has gone, for its launcher to say why
_ALONE_SECONDS = 10.0  # idle in init_process_group


@dataclass(frozen=True)
class Resources:
    ranks: int
    timeout: float | None
    memory_limit: int | None


def _call(shipped: dict[str, Any], function: str, plan: Plan) -> Any:
    """Named by text, so that the kernel never imports the torch side."""
    module, name = function.split(":")
    return getattr(import_module(f"trainkit.verbs.check.in_job.{module}"), name)(shipped, plan)


class Trials:
    """Of `program`, or without one of the built-in script."""

    def __init__(
        self, session: Session, resources: Resources, cluster: Cluster | None, program: Program | None
    ) -> None:
        self.session, self.resources, self.cluster, self.program = session, resources, cluster, program

    def run(self, plan: Plan) -> Trial:
        if self.cluster is None:
            return self._run(_BUILT_IN_SCRIPT, plan, self.resources.ranks)
        # Each of torchrun's workers runs one rank, and then all read the same records and decide alike.
        own = self._run(_BUILT_IN_SCRIPT, replace(plan, rendezvous=self.cluster.next_rendezvous()), 1)
        return _merge(plan, self.cluster.exchange(own))

    def run_alone(self, function: str, plan: Plan) -> Trial:
        """A one-process job. Under torchrun, every worker gets the result of rank 0."""
        if self.cluster is None:
            return self._run(function, plan, 1)
        own = self._run(function, plan, 1) if self.cluster.rank == 0 else None
        self.cluster.next_rendezvous()
        return self.cluster.exchange(own)[0]

    def agreed(self, value: str) -> str:
        """The first value that is not empty among torchrun's workers, so that all take the same turn."""
        if self.cluster is None:
            return value
        self.cluster.next_rendezvous()
        return next(filter(None, self.cluster.exchange(value)), "")

    def _run(self, function: str, plan: Plan, ranks: int) -> Trial:
        journals = Journals()
        if (folder := self.session.new_folder()) is None:
            return journals.trial(plan, JobRecord(Job(), [RankRecord(0)], ending="stopped"))
        events = RankLog()
        job = self._job(function, plan, ranks, folder)
        handle = self.session.start(job, on_event=lambda _, kind, payload: events.add(kind, payload), shown=False)
        monitor = _Monitor(handle, journals, plan, folder, self.cluster if plan.rendezvous else None)
        monitor.until_over()
        trial = journals.trial(plan, handle.record)
        if journals.torch_version:
            self.session.environment["torch"] = journals.torch_version
        trial.logs[0].notes += [note for note in events.notes if note not in trial.logs[0].notes]
        if monitor.ended_it and not self.session.stopping.is_set():
            trial.record.ending = "exited"
        trial.stalled, trial.out_of_time = monitor.stalled, monitor.out_of_time
        trial.unobserved = monitor.unobserved or next((_blindness(log.blind) for log in trial.logs if log.blind), "")
        return trial

    def _job(self, function: str, plan: Plan, ranks: int, folder: Path) -> Job:
        orders = startup.Orders(
            "trainkit.observers.ddp.rank:prepare",
            plan,
            seed=True,
            on_cpu={"cpu": "always", "cuda": "never"}.get(plan.device, "if-needed"),  # type: ignore[arg-type]
            gpus=(self.program.ranks or self.resources.ranks) if self.program else 1,
            claim_gpus=plan.claim_gpus,
        )
        env = self.cluster.environment() if self.cluster and plan.rendezvous else {}
        limits: dict[str, Any] = {"timeout": self.resources.timeout, "memory_limit": self.resources.memory_limit}
        limits |= {"sample_seconds": 0.25, "grace_seconds": _PEERS_SECONDS}
        if self.program:
            return replace(self.program, env={**self.program.env, **env}).trial(self.session, orders, folder, **limits)
        enter = partial(startup.enter_with, startup.issue(orders, folder, os.environ))
        job = Job(fn=_call, args=(function, plan), prepare=enter, ranks=ranks, device=plan.device, env=env, **limits)
        job = replace(job, process_group=plan.rendezvous is None)
        return self.session.sandboxed(job, folder, sharing=Sharing.OWN_COPIES)


class _Monitor:
    def __init__(
        self, handle: JobHandle, journals: Journals, plan: Plan, folder: Path, cluster: Cluster | None
    ) -> None:
        self.stalled = self.out_of_time = self.ended_it = False
        self.unobserved = ""
        self._handle, self._journals, self._plan, self._folder, self._cluster = handle, journals, plan, folder, cluster
        self._stall, self._idle = Stall(), IdleClock()
        self._since: dict[str, float] = {}

    def until_over(self) -> None:
        reader = JournalReader(self._folder)
        while self._handle.wait(_POLL_SECONDS) is None:
            self._journals.read(reader.news())
            if self._is_over():
                self.ended_it = True
                outputs = [rank.output for rank in self._handle.record.ranks]
                self._handle.stop()
                self._handle.wait()
                for rank, output in zip(self._handle.record.ranks, outputs, strict=True):
                    if self._handle.record.job.command:  # a launcher complains of being ended
                        rank.output = output
                break
        else:
            self._journals.read(reader.news())
        if self._cluster:
            self._cluster.all_wait(True)
        if self._handle.has_escaped:
            self.ended_it, self.unobserved = True, "its Python ignores or replaces `PYTHONPATH`, which trainkit needs"
        elif release := startup.too_old(self._folder):
            self.unobserved = f"{release} is too old to observe"

    def _for(self, what: str, holds: object, seconds: float) -> bool:
        """Whether something has held for so long."""
        if not holds:
            self._since.pop(what, None)
            return False
        return time.monotonic() - self._since.setdefault(what, time.monotonic()) >= seconds

    def _is_over(self) -> bool:
        journals, plan = self._journals, self._plan
        if not journals.ranks or journals.size == 1:
            return self._is_over_without_ranks()
        ranks = {pid: journals.logs[pid] for pid in journals.ranks}
        if len(ranks) < (1 if self._cluster else journals.size):
            return False
        if self._for("crashed", any(log.crash and not log.crash.lost_peer for log in ranks.values()), _PEERS_SECONDS):
            return True
        steps = min(sum(step.gradients is not None for step in log.steps) for log in ranks.values())
        is_done = any(log.done for log in ranks.values())
        if self._for("steps are done", plan.script and steps >= plan.steps, plan.epoch_seconds):
            self.out_of_time = not is_done
            return True
        waiting = {pid for pid, log in ranks.items() if log.done or log.stop}
        gone = {pid for pid in ranks.keys() - waiting if not _is_alive(pid)}
        others = [(pid, log.waiting) for pid, log in ranks.items() if pid not in waiting | gone]
        on_nccl = any(log.setup and log.setup.backend == "nccl" for log in ranks.values())
        stuck = self._stall.has_lasted(others, spins=on_nccl)
        at_rest = stuck or (not others and bool(waiting))
        if self._cluster:
            at_rest = self._cluster.all_wait(at_rest)
        self.stalled = at_rest and stuck and not is_done
        return self._for("at rest", at_rest, _EXIT_SECONDS if gone else 0)

    def _is_over_without_ranks(self) -> bool:
        logs = self._journals.logs.values()
        if any(log.alone or log.blind for log in logs):
            return True
        started = [rank.pid for rank in self._handle.record.ranks if rank.pid]
        processes = _processes([*started, *(pid for pid, _ in tree.walk(started))])
        joining = any(log.waiting and "init_process_group" in log.waiting.doing for log in logs)
        if self._cluster:
            return self._for("left alone", self._cluster.all_wait(joining), _ALONE_SECONDS)
        self.stalled = joining and self._idle.seconds(processes) > _ALONE_SECONDS
        return self.stalled or self._for("unobserved", startup.too_old(self._folder), OUTSIDE_SECONDS)


def _blindness(told: str) -> str:
    return f"trainkit could not observe it ({told.strip().splitlines()[-1]})"


def _processes(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def _is_alive(pid: int) -> bool:
    return any(map(is_alive, _processes([pid])))


def _merge(plan: Plan, parts: list[Trial]) -> Trial:
    ranks = [replace(part.record.ranks[0], rank=rank) for rank, part in enumerate(parts)]
    telling = next((part for part in parts if part.record.ending not in ("exited", "stopped")), parts[0])
    logs: list[RankLog] = [part.logs[0] for part in parts]
    failed, done = any(rank.crash and not rank.crash.lost_peer for rank in ranks), any(log.done for log in logs)
    return Trial(
        plan,
        logs,
        replace(telling.record, ranks=ranks),
        stalled=any(part.stalled for part in parts) and not (failed or done),
        out_of_time=any(part.out_of_time for part in parts),
        unobserved=next((part.unobserved for part in parts if part.unobserved), ""),
    )
