"""Starts a job with the observers. This module imports little, so that a command can start without delay."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import WatchPlan
from trainkit.inject import startup
from trainkit.run.history import keep_sample
from trainkit.run.job import JobHandle
from trainkit.run.program import Program
from trainkit.run.real_job import RealJob
from trainkit.run.records import Job
from trainkit.run.samples import TreeSample
from trainkit.run.session import Session

USUAL_SECONDS, LONG_SECONDS = 40.0, 120.0


@dataclass(frozen=True)
class Target:
    """What is watched, and how."""

    program: Program = Program()
    real_job: RealJob | None = None  # set for `watch -- COMMAND`
    epochs: int | None = None
    seconds: float | None = None
    remedies: list[str] = field(default_factory=list)
    prove: bool = False
    on_cpu: bool = False  # run on the CPU even if the machine has GPUs
    ranks: int = 1
    memory_limit: int | None = None
    env: dict[str, str] = field(default_factory=dict)

    @property
    def is_real(self) -> bool:
        return self.real_job is not None

    @property
    def command(self) -> tuple[str, ...]:
        return self.program.command


@dataclass(frozen=True)
class StartedWatch:
    is_trial: bool  # a later run, which the live view does not show
    handle: JobHandle | RealJob
    watched: Watched


@contextmanager
def start(
    session: Session, target: Target, plan: WatchPlan, edits: Mapping[str, str] | None = None
) -> Iterator[StartedWatch]:
    """The first run has no `edits`. Every later run has them, even if they are empty."""
    plan = replace(plan, compiles=target.is_real)
    watched = Watched(target.program, plan.is_real, skip_after=plan.skip_after, ran_rare_code=plan.runs_rare_code)

    def on_sample(sample: TreeSample) -> TreeSample:
        if not target.command and sum(process.is_root for process in sample.processes) == 1:
            sample = sample.standalone()
        keep_sample(watched.samples, sample)
        return sample.with_ranks(watched.rank_numbers)

    if plan.is_real and (real_job := target.real_job):
        watched.record = session.shown = real_job.record
        config = startup.JobConfig(plan, on_cpu="when-asked", claim_gpus=False)
        session.history.begin()
        with real_job.running(config, lambda sample: session.history.add(on_sample(sample))):
            watched.output, watched.shares_terminal = real_job.output, real_job.shares_terminal
            yield StartedWatch(False, real_job, watched)
        return
    config = _trial_config(target, plan, edits or {})
    job = Job(process_group=False, memory_limit=target.memory_limit, timeout=LONG_SECONDS if plan.to_the_end else None)
    handle = replace(target.program, env=target.env).start(session, config, job, edits is None, on_sample)
    watched.record = handle.record
    yield StartedWatch(edits is not None, handle, watched)


def _trial_config(target: Target, plan: WatchPlan, edits: Mapping[str, str]) -> startup.JobConfig:
    if target.is_real:
        return startup.JobConfig(plan, on_cpu="no-accelerator", claim_gpus=False, edits=edits)
    on_cpu: startup.OnCpu = "always" if target.on_cpu else "if-needed"
    return startup.JobConfig(plan, on_cpu=on_cpu, gpus=target.program.ranks or 1, edits=edits)
