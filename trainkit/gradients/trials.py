"""Runs one trial as a job, follows its journals, and ends it once there is nothing more to see."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from trainkit.gradients.records import Plan, RankLog
from trainkit.gradients.torchrun import Cluster
from trainkit.gradients.trial import Journals, Trial
from trainkit.inject import startup
from trainkit.inject.tracing.records import torchrun_variables
from trainkit.run import host_meter_tree
from trainkit.run.children import is_alive
from trainkit.run.following import Follower
from trainkit.run.job import JobHandle
from trainkit.run.program import Program
from trainkit.run.records import Job
from trainkit.run.session import Session
from trainkit.run.stalls import Stall
from trainkit.run.stalls_activity import IdleClock

_ON_CPU: dict[str, startup.OnCpu] = {"cpu": "always", "cuda": "never", "auto": "if-needed"}
OUTSIDE_SECONDS = 60.0  # for a job that can only be watched from outside
_PEERS_SECONDS = 0.3  # after a crash, for the other ranks to tell their side
_EXIT_SECONDS = 2.0  # after a rank has gone, for its launcher to say why
_ALONE_SECONDS = 10.0  # idle in init_process_group


@dataclass(frozen=True)
class Resources:
    ranks: int
    timeout: float | None
    memory_limit: int | None


class Trials:
    def __init__(self, session: Session, resources: Resources, cluster: Cluster | None, program: Program) -> None:
        self.session, self.resources, self.cluster, self.program = session, resources, cluster, program

    def run(self, plan: Plan) -> Trial:
        program = self.program.with_loop(steps=plan.steps, accumulate=1 + plan.changes.accumulate)
        if plan.on_shapes:
            return self._run_once(replace(program, ranks=None, env=torchrun_variables(self.resources.ranks)), plan)
        if self.cluster is None:
            return self._run(program, plan)
        # Each of torchrun's workers runs one rank, and then all read the same records and decide alike.
        program = replace(program, env={**program.env, **self.cluster.environment()})
        own = self._run(program, plan.launched(rendezvous=self.cluster.next_rendezvous()))
        return _merge(plan, self.cluster.exchange(own))

    def _run_once(self, program: Program, plan: Plan) -> Trial:
        """Under torchrun, every worker gets the result of rank 0."""
        if self.cluster is None:
            return self._run(program, plan)
        own = self._run(program, plan) if self.cluster.rank == 0 else None
        self.cluster.next_rendezvous()
        return self.cluster.exchange(own)[0]

    def agreed(self, value: str) -> str:
        """The first value that is not empty among torchrun's workers, so that all take the same turn."""
        if self.cluster is None:
            return value
        self.cluster.next_rendezvous()
        return next(filter(None, self.cluster.exchange(value)), "")

    def _run(self, program: Program, plan: Plan) -> Trial:
        launch = plan.launch
        cluster = self.cluster if launch.rendezvous else None
        orders = startup.Orders(
            plan,
            seed=True,
            on_cpu="never" if plan.on_shapes else _ON_CPU[launch.device],
            gpus=1 if program.loop else program.ranks or self.resources.ranks,  # the built-in script can share a GPU
            claim_gpus=launch.claims_gpus,
        )
        job = Job(
            device="cpu" if plan.on_shapes else launch.device,
            process_group=not plan.on_shapes,
            rendezvous=launch.rendezvous,
            timeout=self.resources.timeout,
            memory_limit=self.resources.memory_limit,
            sample_seconds=0.25,
            grace_seconds=_PEERS_SECONDS,
        )
        handle = program.start(self.session, orders, job)
        self.session.follow(handle, monitor := _Monitor(handle, plan, cluster))
        if cluster:
            cluster.all_wait(True)
        return monitor.trial(was_stopped=self.session.stopping.is_set())


class _Monitor(Follower):
    """Ends a trial once it has shown all that it will."""

    def __init__(self, handle: JobHandle, plan: Plan, cluster: Cluster | None) -> None:
        self.stalled = self.out_of_time = False
        self._handle, self._journals, self._plan, self._cluster = handle, Journals(), plan, cluster
        self._outputs: list[str] | None = None  # as they were when it ended the job
        self._stall, self._idle = Stall(), IdleClock()
        self._since: dict[str, float] = {}

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        if self._outputs is None:
            self._journals.add(pid, kind, payload)

    def look(self) -> None:
        if self._outputs is None and self._is_over():
            self._outputs = [rank.output for rank in self._handle.record.ranks]
            self._handle.stop()

    def trial(self, was_stopped: bool) -> Trial:
        record = self._handle.record
        has_escaped = bool(record.protection and record.protection.has_escaped)
        if self._outputs and record.job.command:  # a launcher complains of being ended
            for rank, output in zip(record.ranks, self._outputs, strict=True):
                rank.output = output
        trial = self._journals.trial(self._plan, record)
        if (self._outputs or has_escaped) and not was_stopped:
            trial.record.ending = "exited"
        trial.stalled, trial.out_of_time = self.stalled, self.out_of_time
        if has_escaped:
            trial.unobserved = "its Python ignores or replaces `PYTHONPATH`, which trainkit needs"
        elif record.too_old:
            trial.unobserved = f"{record.too_old} is too old to observe"
        else:
            trial.unobserved = next((_blindness(log.blind) for log in trial.logs if log.blind), "")
        return trial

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
        if self._for("steps are done", steps >= plan.steps, plan.onward.seconds):
            self.out_of_time = not is_done
            return True
        waiting = {pid for pid, log in ranks.items() if log.done or log.stop or log.too_big}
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
        processes = _processes([*started, *(pid for pid, _ in host_meter_tree.walk(started))])
        joining = any(log.waiting and "init_process_group" in log.waiting.doing for log in logs)
        if self._cluster:
            return self._for("left alone", self._cluster.all_wait(joining), _ALONE_SECONDS)
        self.stalled = joining and self._idle.seconds(processes) > _ALONE_SECONDS
        return self.stalled or self._for("unobserved", self._handle.record.too_old, OUTSIDE_SECONDS)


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
