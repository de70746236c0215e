"""Starts a job under the observers. It imports little, so that a command does not wait for the diagnosis to load."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
from trainkit.runner.records import Job
from trainkit.runner.relay import Relay
from trainkit.runner.scripts import Program
from trainkit.runner.session import Session
from trainkit.verbs.watch.following import Output, Watched

LOOP_MODULE, OBSERVER_MODULE = "trainkit.verbs.watch.loop", "trainkit.observers.heap.steps"
USUAL_SECONDS, PATIENT_SECONDS = 40.0, 120.0


@dataclass(frozen=True)
class Target:
    """What is watched, and how. Without a `program` it is the loader and the step that the session has shipped."""

    program: Program | None = None
    relay: Relay | None = None  # for a command: someone's real job, with its own terminal and files
    reruns_source: bool = True  # and is not made of objects that a notebook had already built
    trains_on_load: bool = False  # the source calls its own `make_loader`, so it may well save a checkpoint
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
        return self.relay is not None

    @property
    def command(self) -> tuple[str, ...]:
        return self.program.command if self.program else ()


@dataclass(frozen=True)
class Started:
    plan: Plan
    is_trial: bool  # a further run: under the file guard, and out of sight
    handle: JobHandle
    folder: Path | None  # None if the session had ended
    watched: Watched


@contextmanager
def start(session: Session, target: Target, plan: Plan, edits: Mapping[str, str] | None = None) -> Iterator[Started]:
    """With `edits`, even empty ones, it is a trial."""
    relay = target.relay if plan.is_real else None
    watched = Watched(plan.has_own_loop, plan.is_real, bool(target.relay and target.relay.echoes), target.reruns_source)

    def on_sample(sample: TreeSample) -> TreeSample:
        if not target.command and sum(process.is_root for process in sample.processes) == 1:
            sample = sample.standalone()
        keep_sample(watched.samples, sample)
        return sample.with_ranks(watched.rank_numbers)

    def on_output(place: int, chunk: bytes) -> None:
        if watched.output:
            watched.output.write(chunk)
        if relay:
            relay.write(place, chunk)

    with ExitStack() as stack:
        console = stack.enter_context(relay.console()) if relay else None
        job = Job()  # which a session that has ended refuses, and says why
        if folder := session.new_folder(console):
            job, watched.output = replace(_job(session, target, plan, edits, folder), console=console), Output(folder)
            stack.callback(watched.output.close)
        handle = session.start(job, on_sample=on_sample, on_output=on_output, shown=edits is None)
        watched.record = handle.record
        try:
            yield Started(plan, edits is not None, handle, folder, watched)
        except Exception:
            if plan.is_real:  # an error of trainkit's own is no reason to end someone's job
                handle.wait()
            raise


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
    job = replace(target.program, env=target.env).trial(session, orders, folder, memory_limit=target.memory_limit)
    if not plan.is_real:
        return job
    return replace(job, command=shell.as_typed(target.command, job.command), timeout=target.seconds, patient=True)


def _loop(shipped: dict[str, Any], plan: Plan) -> None:
    import_module(LOOP_MODULE).run(shipped, plan)  # it imports torch, which the kernel should not
