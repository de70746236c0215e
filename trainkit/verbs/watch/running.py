"""Runs a job once under the observers, and follows it to its end."""

import os
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from trainkit.job import shell, startup
from trainkit.meters import activity
from trainkit.meters.samples import TreeSample
from trainkit.observers.heap.records import Plan
from trainkit.observers.journal import STOP
from trainkit.report import Report
from trainkit.runner.job_handle import JobHandle
from trainkit.runner.records import Job, JobRecord, RankRecord
from trainkit.runner.relay import Relay
from trainkit.runner.scripts import Program
from trainkit.runner.session import Session
from trainkit.verbs.watch import stalls
from trainkit.verbs.watch.diagnosis.edits import Change
from trainkit.verbs.watch.diagnosis.verdict import diagnose_ranks, is_settled
from trainkit.verbs.watch.following import Follower, Output, Watched
from trainkit.verbs.watch.reporting import curves, endings
from trainkit.verbs.watch.samples import Labeller, keep_sample, standalone

LOOP_MODULE, OBSERVER_MODULE = "trainkit.verbs.watch.loop", "trainkit.observers.heap.steps"
USUAL_SECONDS, PATIENT_SECONDS = 40.0, 120.0
BUILD_SECONDS = 300.0  # indexing a large dataset takes minutes
_SCRIPT_START_SECONDS = 120.0  # a script may have no steps that can be seen
_TRIAL_POLL_SECONDS, _REAL_POLL_SECONDS = 0.2, 1.0
_SHORTEST_GRACE, _LONGEST_GRACE = 5.0, 20.0
_LONGEST_STRETCH = 6  # times a budget, on a machine that is busy with other things
_SETTLED_FOR = 1.3  # times the steps at which the verdict was first reached


@dataclass(frozen=True)
class Target:
    """What is watched, and how. Without a `program` it is the loader and the step that the session has shipped."""

    program: Program | None = None
    relay: Relay | None = None  # for a command: someone's real job, with its own terminal and files
    reruns_source: bool = True  # and is not made of objects that a notebook had already built
    epochs: int | None = None
    seconds: float | None = None
    remedies: list[str] = field(default_factory=list)
    prove: bool = False
    ranks: int = 1
    memory_limit: int | None = None
    env: dict[str, str] = field(default_factory=dict)

    @property
    def is_real(self) -> bool:
        return self.relay is not None

    @property
    def command(self) -> tuple[str, ...]:
        return self.program.command if self.program else ()


def run_first(session: Session, target: Target) -> Watched:
    plan = Plan(target.program is None, target.is_real, target.epochs)
    return _Run(session, target, plan, target.seconds, None).watch()


def run_trial(session: Session, target: Target, plan: Plan, seconds: float, change: Change) -> Watched:
    """Under the file guard, and out of sight."""
    plan = replace(plan, has_own_loop=target.program is None, after_epoch=change.after_epoch, cap=change.cap)
    return _Run(session, target, plan, seconds, change).watch()


def _loop(shipped: dict[str, Any], plan: Plan) -> None:
    import_module(LOOP_MODULE).run(shipped, plan)  # it imports torch, which the kernel should not


class _Run:
    def __init__(self, session: Session, target: Target, plan: Plan, seconds: float | None, change: Change | None):
        self._session, self._target, self._plan, self._change = session, target, plan, change
        self._seconds = seconds
        self._watched = Watched(
            plan.has_own_loop, plan.is_real, bool(target.relay and target.relay.echoes), target.reruns_source
        )
        self._labeller, self._stalls = Labeller(), stalls.StallWatch()
        self._began = time.monotonic()
        self._clock: activity.FairClock | None = None  # from the first step on
        self._progress, self._progressed = (0, 0), time.monotonic()
        self._censuses = 0
        self._settled: tuple[str, int] | None = None  # the verdict, and the step since which it has held
        self._announced: stalls.NoProgress | None = None
        self._next_picture = 0.0

    def watch(self) -> Watched:
        watched, relay = self._watched, self._target.relay if self._plan.is_real else None
        with ExitStack() as stack:
            console = stack.enter_context(relay.console()) if relay else None
            if (folder := self._session.new_folder(console)) is None:
                return replace(watched, record=self._session.run(Job()))  # the session has ended, and says how
            watched.output = output = Output(folder)
            stack.callback(output.close)

            def on_output(place: int, chunk: bytes) -> None:
                output.write(chunk)
                if relay:
                    relay.write(place, chunk)

            job = replace(self._job(folder), console=console)
            shown = self._change is None
            handle = self._session.start(job, on_sample=self._add_sample, on_output=on_output, shown=shown)
            watched.record = handle.record
            self._follow(handle, folder)
        with suppress(OSError):
            watched.too_old = startup.too_old(folder)
        if watched.torch_version:
            self._session.environment.setdefault("torch", watched.torch_version)
        return watched

    def _job(self, folder: Path) -> Job:
        target, plan, change = self._target, self._plan, self._change
        env = {**target.env, **(change.env if change else {})}
        orders = startup.Orders(f"{OBSERVER_MODULE}:observe", plan, guard_files=change is not None, claim_gpus=False)
        orders = replace(orders, edits=change.sources if change else {})
        if target.program is None:
            prepare = partial(startup.enter_with, startup.issue(orders, folder, {**os.environ, **env}))
            return Job(_loop, (plan,), prepare, process_group=False, env=env, memory_limit=target.memory_limit)
        if target.is_real:
            orders = replace(orders, on_cpu="no-accelerator")
        else:
            orders = replace(orders, guard_files=True, claim_gpus=True, gpus=target.program.ranks or 1)
        job = replace(target.program, env=env).job(orders, folder, memory_limit=target.memory_limit)
        if not plan.is_real:
            return job
        return replace(job, command=shell.as_typed(target.command, job.command), timeout=self._seconds, patient=True)

    def _add_sample(self, sample: TreeSample) -> None:
        is_forked = not self._target.command and sum(process.is_root for process in sample.processes) == 1
        keep_sample(self._watched.samples, self._labeller.labelled(standalone(sample) if is_forked else sample))

    def _follow(self, handle: JobHandle, folder: Path) -> None:
        watched, follower, plan = self._watched, Follower(folder, self._watched), self._plan
        while handle.wait(_REAL_POLL_SECONDS if plan.is_real else _TRIAL_POLL_SECONDS) is None:
            follower.read()
            if handle.asked_to_end or self._session.stopping.is_set():
                continue
            if not plan.has_own_loop:
                self._look_for_stall(handle.record)
            if self._change is None:
                self._publish(handle.record.ranks[0])
            if not plan.is_real:
                self._end_if_due(handle, folder)
        follower.read()
        watched.time_was_up |= plan.is_real and handle.record.ending == "timeout"
        watched.was_stopped = self._session.stopping.is_set()
        watched.stall = self._stalls.at_the_end(handle.record)

    def _look_for_stall(self, record: JobRecord) -> None:
        watched = self._watched
        printed = sum(rank.output_bytes for rank in record.ranks)
        watched.stall = self._stalls.look(watched.recordings, watched.waiting, watched.samples, printed)
        stall = watched.stall if watched.stall and watched.stall.is_worth_saying else None
        if bool(stall) != bool(self._announced) and self._change is None:
            self._announced = stall
            finding = stall and endings.stuck(stall)
            self._session.publish(
                Report("watch", "inconclusive", "Still watching.", findings=[finding] if finding else [])
            )
            if relay := self._target.relay:
                relay.say(endings.in_passing(finding) if finding else "The job is moving again.")

    def _publish(self, rank: RankRecord) -> None:
        watched = self._watched
        if not self._plan.has_own_loop and watched.recording.main.steps:
            rank.step = watched.recording.main.steps
        if time.monotonic() >= self._next_picture and not self._announced and watched.samples:
            self._next_picture = time.monotonic() + max(2.0, (time.monotonic() - self._began) / 10)
            since = watched.recording.main.gauges[-1:] and watched.recording.main.gauges[0].time
            placed = [pair for pair in curves.by_seconds(watched.samples) if pair[1].time >= (since or 0)]
            counts = curves.counts(placed, "seconds", [])
            self._session.publish(Report("watch", "inconclusive", "Still watching.", exhibits=[*counts]))

    def _end_if_due(self, handle: JobHandle, folder: Path) -> None:
        """trainkit's own loop ends itself when it is asked. A script is ended, which under the guard harms nothing."""
        watched, recording = self._watched, self._watched.recording
        if recording.start is None:
            waited = time.monotonic() - self._began
            if waited > max(BUILD_SECONDS if self._plan.has_own_loop else _SCRIPT_START_SECONDS, self._seconds or 0):
                self._time_out(handle, waited)
            elif watched.stall and watched.stall.is_deadlock:
                handle.stop()
            return
        epochs = recording.start.epochs or self._plan.epochs
        budget = self._seconds or (PATIENT_SECONDS if epochs else USUAL_SECONDS)
        self._clock = self._clock or activity.FairClock()
        fair = self._clock.seconds(p.pid for sample in watched.samples[-1:] for p in sample.processes)
        is_elastic = self._change is not None or self._seconds is None
        spent = max(fair, self._clock.elapsed / _LONGEST_STRETCH) if is_elastic else self._clock.elapsed
        watched.time_was_up |= spent >= budget and recording.end is None
        is_over = watched.time_was_up or (self._change is None and not epochs and self._verdict_holds())
        if not self._plan.has_own_loop:
            has_ended = all(rank.end for rank in watched.ranks) and bool(watched.ranks)
            if is_over or has_ended or (watched.stall and watched.stall.is_deadlock):
                handle.stop()
        elif recording.end is None and self._is_hung(handle.record.ranks[0], spent - budget, budget):
            self._time_out(handle, self._clock.elapsed)
        elif is_over:
            (folder / STOP).touch()

    def _is_hung(self, rank: RankRecord, overtime: float, budget: float) -> bool:
        """Whether trainkit's own loop will never take the step after which it would see that it is to end."""
        if rank.step != self._progress[0]:
            self._progress, self._progressed = (rank.step or 0, self._progress[1]), time.monotonic()
        if time.monotonic() - self._progressed < _SHORTEST_GRACE:
            return False
        if rank.output_bytes != self._progress[1]:
            self._progress = self._progress[0], rank.output_bytes
            if stalls.exhaustion(rank.output):
                return True
        return overtime > min(_LONGEST_GRACE, budget) + 2 * stalls.slowest_step(self._watched.recording)

    def _time_out(self, handle: JobHandle, seconds: float) -> None:
        handle.stop()
        handle.wait()
        self._watched.record = replace(handle.record, ending="timeout", job=replace(handle.record.job, timeout=seconds))

    def _verdict_holds(self) -> bool:
        recording = self._watched.recording
        if len(recording.main.censuses) != self._censuses:
            self._censuses = len(recording.main.censuses)
            diagnosis = diagnose_ranks(self._watched.ranks, is_final=False)
            if not is_settled(diagnosis, recording):
                self._settled = None
            elif self._settled is None or self._settled[0] != diagnosis.growth:
                self._settled = diagnosis.growth, recording.main.steps
        last = recording.main.censuses[-1].step if recording.main.censuses else 0
        return self._settled is not None and last >= _SETTLED_FOR * self._settled[1]
