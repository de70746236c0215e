"""Starts a job under the observers. It imports little, so that a command does not wait for the diagnosis to load."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.job import startup
from trainkit.meters.samples import TreeSample
from trainkit.observers.heap.records import WatchPlan
from trainkit.runner.history import keep_sample
from trainkit.runner.job_handle import JobHandle
from trainkit.runner.real_job import RealJob
from trainkit.runner.records import Job
from trainkit.runner.scripts import Program
from trainkit.runner.session import Session
from trainkit.verbs.watch.following import Watched

LOOP_MODULE, OBSERVER_MODULE = "trainkit.verbs.watch.loop", "trainkit.observers.heap.steps"
USUAL_SECONDS, PATIENT_SECONDS = 40.0, 120.0


@dataclass(frozen=True)
class Target:
    """What is watched, and how. Without a `program` it is the loader and the step that the session has shipped."""

    program: Program | None = None
    real_job: RealJob | None = None  # for a command, whose first run is not a trial
    reruns_source: bool = True  # and is not made of objects that a notebook had already built
    epochs: int | None = None
    seconds: float | None = None
    remedies: list[str] = field(default_factory=list)
    prove: bool = False
    on_cpu: bool = False  # though the machine has cards
    ranks: int = 1
    memory_limit: int | None = None
    env: dict[str, str] = field(default_factory=dict)

    @property
    def is_real(self) -> bool:
        return self.real_job is not None

    @property
    def command(self) -> tuple[str, ...]:
        return self.program.command if self.program else ()


@dataclass(frozen=True)
class StartedWatch:
    plan: WatchPlan
    is_trial: bool  # a further run: in a sandbox, and out of sight
    handle: JobHandle | RealJob
    watched: Watched


@contextmanager
def start(
    session: Session, target: Target, plan: WatchPlan, edits: Mapping[str, str] | None = None
) -> Iterator[StartedWatch]:
    """With `edits`, even empty ones, it is a trial."""
    watched = Watched(plan.has_own_loop, plan.is_real, reruns_source=target.reruns_source)

    def on_sample(sample: TreeSample) -> TreeSample:
        if not target.command and sum(process.is_root for process in sample.processes) == 1:
            sample = sample.standalone()
        keep_sample(watched.samples, sample)
        return sample.with_ranks(watched.rank_numbers)

    if plan.is_real and (real_job := target.real_job):
        watched.record = session.shown = real_job.record
        orders = startup.Orders(f"{OBSERVER_MODULE}:observe", plan, on_cpu="when-asked", claim_gpus=False)
        session.history.begin()
        with real_job.running(orders, lambda sample: session.history.add(on_sample(sample))):
            watched.output, watched.shares_terminal = real_job.output, real_job.shares_terminal
            yield StartedWatch(plan, False, real_job, watched)
        return
    program, orders = _trial(target, plan, edits or {})
    job = Job(args=(plan,), process_group=False, memory_limit=target.memory_limit)
    handle = replace(program, env=target.env).start(session, orders, job, edits is None, on_sample)
    watched.record = handle.record
    yield StartedWatch(plan, edits is not None, handle, watched)


def _trial(target: Target, plan: WatchPlan, edits: Mapping[str, str]) -> tuple[Program, startup.Orders]:
    orders = startup.Orders(f"{OBSERVER_MODULE}:observe", plan, claim_gpus=False, edits=edits)
    if target.on_cpu:
        orders = replace(orders, on_cpu="always")
    if target.is_real:
        orders = replace(orders, on_cpu="no-accelerator")
    elif target.program:
        orders = replace(orders, claim_gpus=True, gpus=target.program.ranks or 1)
    return target.program or Program(loop=_loop), orders


def _loop(shipped: dict[str, Any], plan: WatchPlan) -> None:
    from trainkit.verbs.watch import loop  # it imports torch, which the kernel should not

    loop.run(shipped, plan)
