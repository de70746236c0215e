"""Starts a job under the observers. It imports little, so that a command does not wait for the diagnosis to load."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from trainkit.job import startup
from trainkit.meters.samples import TreeSample
from trainkit.observers.heap.records import Plan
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
class Started:
    plan: Plan
    is_trial: bool  # a further run: in a sandbox, and out of sight
    handle: JobHandle | RealJob
    folder: Path | None  # None if the session had ended
    watched: Watched


@contextmanager
def start(session: Session, target: Target, plan: Plan, edits: Mapping[str, str] | None = None) -> Iterator[Started]:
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
        with real_job.running(orders, lambda sample: session.history.add(on_sample(sample))) as journals:
            watched.output, watched.shares_terminal = real_job.output, real_job.shares_terminal
            yield Started(plan, False, real_job, journals, watched)
        return
    folder = session.new_folder()
    job = _job(session, target, plan, edits, folder) if folder else Job()  # a session that has ended refuses it
    handle = session.start(job, on_sample=on_sample, shown=edits is None)
    watched.record = handle.record
    yield Started(plan, edits is not None, handle, folder, watched)


def _job(session: Session, target: Target, plan: Plan, edits: Mapping[str, str] | None, folder: Path) -> Job:
    orders = startup.Orders(f"{OBSERVER_MODULE}:observe", plan, claim_gpus=False, edits=edits or {})
    if target.on_cpu:
        orders = replace(orders, on_cpu="always")
    if target.program is None:
        prepare = partial(startup.enter_with, startup.issue(orders, folder, {**os.environ, **target.env}))
        job = Job(_loop, (plan,), prepare, process_group=False, env=target.env, memory_limit=target.memory_limit)
        return session.sandboxed(job, folder)
    if target.is_real:
        orders = replace(orders, on_cpu="no-accelerator")
    else:
        orders = replace(orders, claim_gpus=True, gpus=target.program.ranks or 1)
    return replace(target.program, env=target.env).trial(session, orders, folder, memory_limit=target.memory_limit)


def _loop(shipped: dict[str, Any], plan: Plan) -> None:
    import_module(LOOP_MODULE).run(shipped, plan)  # it imports torch, which the kernel should not
