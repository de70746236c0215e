"""Follows a job that has been started: tells of a stall, and ends a trial once it has shown enough."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainkit.job import startup
from trainkit.meters import activity
from trainkit.observers.heap.records import Plan
from trainkit.observers.journal import STOP
from trainkit.report import Report
from trainkit.runner.job_handle import JobHandle
from trainkit.runner.records import JobRecord, RankRecord
from trainkit.runner.session import Session
from trainkit.verbs.watch import running, stalls
from trainkit.verbs.watch.diagnosis.edits import Change
from trainkit.verbs.watch.diagnosis.verdict import diagnose_ranks, is_settled
from trainkit.verbs.watch.following import Follower, Watched
from trainkit.verbs.watch.reporting import curves, endings
from trainkit.verbs.watch.running import PATIENT_SECONDS, USUAL_SECONDS, Started, Target

BUILD_SECONDS = 300.0  # indexing a large dataset takes minutes
_SCRIPT_START_SECONDS = 120.0  # a script may have no steps that can be seen
_TRIAL_POLL_SECONDS, _REAL_POLL_SECONDS = 0.2, 1.0
_SHORTEST_GRACE, _LONGEST_GRACE = 5.0, 20.0
_LONGEST_STRETCH = 6  # times a budget, on a machine that is busy with other things
_SETTLED_FOR = 1.3  # times the steps at which the verdict was first reached


def run_trial(session: Session, target: Target, plan: Plan, seconds: float, change: Change) -> Watched:
    plan = replace(plan, has_own_loop=target.program is None, after_epoch=change.after_epoch, cap=change.cap)
    target = replace(target, seconds=seconds, env={**target.env, **change.env})
    with running.start(session, target, plan, change.sources) as started:
        return follow(session, target, started)


def follow(session: Session, target: Target, started: Started) -> Watched:
    watched = started.watched
    if started.folder:
        _Supervisor(session, target, started).follow(started.handle, started.folder)
        with suppress(OSError):
            watched.too_old = startup.too_old(started.folder)
    if watched.torch_version:
        session.environment.setdefault("torch", watched.torch_version)
    return watched


class _Supervisor:
    def __init__(self, session: Session, target: Target, started: Started) -> None:
        self._session, self._target, self._seconds = session, target, target.seconds
        self._plan, self._is_trial, self._watched = started.plan, started.is_trial, started.watched
        self._stalls = stalls.StallWatch()
        self._began = time.monotonic()
        self._clock: activity.FairClock | None = None  # from the first step on
        self._progress, self._progressed = (0, 0), time.monotonic()
        self._censuses = 0
        self._settled: tuple[str, int] | None = None  # the verdict, and the step since which it has held
        self._announced: stalls.NoProgress | None = None
        self._next_picture = 0.0

    def follow(self, handle: JobHandle, folder: Path) -> None:
        watched, follower, plan = self._watched, Follower(folder, self._watched), self._plan
        while handle.wait(_REAL_POLL_SECONDS if plan.is_real else _TRIAL_POLL_SECONDS) is None:
            follower.read()
            if handle.asked_to_end or self._session.stopping.is_set():
                continue
            if not plan.has_own_loop:
                self._look_for_stall(handle.record)
            if not self._is_trial:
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
        recordings, waiting = ({}, {}) if watched.is_blind else (watched.recordings, watched.waiting)  # they are stale
        watched.stall = self._stalls.look(recordings, waiting, watched.samples, printed)
        stall = watched.stall if watched.stall and watched.stall.is_worth_saying else None
        if bool(stall) != bool(self._announced) and not self._is_trial:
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
        is_elastic = self._is_trial or self._seconds is None
        spent = max(fair, self._clock.elapsed / _LONGEST_STRETCH) if is_elastic else self._clock.elapsed
        watched.time_was_up |= spent >= budget and recording.end is None
        is_over = watched.time_was_up or (not self._is_trial and not epochs and self._verdict_holds())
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
