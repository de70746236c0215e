"""Follows a job that has been started: tells of a stall, and ends a trial once it has shown enough."""

import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit.host_memory import starting
from trainkit.host_memory.diagnosis.edits import Change
from trainkit.host_memory.diagnosis.verdict import FEWEST_STEPS, diagnose_ranks, is_growing_slowly, is_settled
from trainkit.host_memory.following import Collector, Watched
from trainkit.host_memory.records import WatchPlan
from trainkit.host_memory.report import endings, so_far
from trainkit.host_memory.starting import PATIENT_SECONDS, USUAL_SECONDS, StartedWatch, Target
from trainkit.inject.journal import SKIP, STOP
from trainkit.run import stalls
from trainkit.run.following import Follower
from trainkit.run.job import JobHandle
from trainkit.run.real_job import RealJob
from trainkit.run.records import JobRecord, RankRecord
from trainkit.run.session import Session
from trainkit.run.stalls import StallWatch

BUILD_SECONDS = 300.0  # indexing a large dataset takes minutes
_TRIAL_POLL_SECONDS, _REAL_POLL_SECONDS = 0.1, 1.0
_SHORTEST_GRACE, _LONGEST_GRACE = 3.0, 20.0  # for a step that is under way when the time is up
_SHORTEST_PICTURE_SECONDS, _PICTURE_SHARE = 2.0, 0.1  # of the time so far, between pictures
_LONGEST_STRETCH = 6  # times a budget, on a machine that is busy with other things
_STEPS_BEFORE_SKIPPING, _SKIP_MARGIN = 400, 24
_SETTLED_FOR = 1.3  # times the steps at which the verdict was first reached


def run_trial(session: Session, target: Target, plan: WatchPlan, seconds: float, change: Change) -> Watched:
    plan, program = replace(plan, cap=change.cap), target.program.with_loop(after_epoch=change.after_epoch)
    target = replace(target, program=program, seconds=seconds, env={**target.env, **change.env})
    with starting.start(session, target, plan, change.sources) as started:
        return follow(session, target, started)


def run_to_the_end(session: Session, target: Target, change: Change) -> Watched:
    """The script with its loops cut short. It has reached its end if its record says that it succeeded."""
    target = replace(target, env={**target.env, **change.env})
    with starting.start(session, target, WatchPlan(to_the_end=True), change.sources) as started:
        session.follow(started.handle, _Ending(started.watched))
    return started.watched


class _Ending(Follower):
    def __init__(self, watched: Watched) -> None:
        self.entry = Collector(watched).add  # type: ignore[method-assign]


def follow(session: Session, target: Target, started: StartedWatch) -> Watched:
    supervisor = _Supervisor(session, target, started)
    session.follow(started.handle, supervisor)
    supervisor.finish()
    return started.watched


class _Supervisor(Follower):
    def __init__(self, session: Session, target: Target, started: StartedWatch) -> None:
        self._session, self._target, self._seconds, self._handle = session, target, target.seconds, started.handle
        self._plan, self._is_trial, self._watched = started.plan, started.is_trial, started.watched
        self.poll_seconds = _REAL_POLL_SECONDS if self._plan.is_real else _TRIAL_POLL_SECONDS
        self._collector, self._stalls = Collector(self._watched), StallWatch()
        self._began = time.monotonic()
        self._clock: stalls.FairClock | None = None  # from the first step on
        self._asked: float | None = None  # when it was asked to end
        self._timed_out_after: float | None = None
        self._censuses = self._epochs_marked = 0
        self._settled: tuple[str, int] | None = None  # the verdict, and the step since which it has held
        self._is_announced = self._is_exhausted = False
        self._next_picture = 0.0

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        self._collector.add(pid, kind, payload)

    def entries_lost(self, error: OSError) -> None:
        if not self._plan.is_real:
            raise error
        self._collector.add(0, "blind", str(error.strerror))  # someone's real job runs on

    def look(self) -> None:
        handle = self._handle
        is_ending = handle.is_ending if isinstance(handle, RealJob) else self._timed_out_after is not None
        if is_ending or self._session.stopping.is_set():
            return
        if self._watched.samples:
            self._look_for_stall(handle.record)
        if not self._is_trial:
            self._publish(handle.record.ranks[0])
        if isinstance(handle, JobHandle) and handle.folder:
            self._end_if_due(handle, handle.folder)

    def finish(self) -> None:
        handle, watched, record = self._handle, self._watched, self._handle.record
        if not self._is_trial:
            self._publish(record.ranks[0])
        if isinstance(handle, RealJob):
            watched.time_was_up = record.ending == "timeout"
            if record.ending == "stopped" or handle.has_just_got(signal.SIGTERM):
                self._session.stopping.set()  # no trial follows
        elif self._timed_out_after:
            watched.record = replace(record, ending="timeout", job=replace(record.job, timeout=self._timed_out_after))
        watched.was_stopped = self._session.stopping.is_set()
        watched.stall = self._stalls.at_the_end(record)

    def _look_for_stall(self, record: JobRecord) -> None:
        watched = self._watched
        if watched.is_real and watched.is_blind:  # its steps are unknown, and light ones look like idling from outside
            watched.stall, self._stalls = None, StallWatch()
            return
        printed, had_stalled = sum(rank.output_bytes for rank in record.ranks), bool(watched.stall)
        stall = watched.stall = self._stalls.look(watched.rank_states(), watched.samples[-1], printed)
        if not (stall and had_stalled):
            self._is_exhausted = bool(stall and endings.exhaustion(record.ranks[0].output))
        if bool(stall and stall.is_worth_saying) != self._is_announced and not self._is_trial:
            self._is_announced, self._next_picture = not self._is_announced, 0.0
            if job := self._target.real_job:
                job.say(endings.in_passing(stall) if stall and self._is_announced else "The job is moving again.")

    def _publish(self, rank: RankRecord) -> None:
        recording, now = self._watched.recording, time.monotonic()
        if recording.start:
            epochs = recording.start.epochs or 0
            rank.step, rank.steps = recording.main.steps, epochs * (recording.start.epoch_steps or 0) or None
        for epoch in recording.epochs[self._epochs_marked :]:
            self._session.history.mark(f"end of epoch {epoch.number}", epoch.time)
        self._epochs_marked = len(recording.epochs)
        if now >= self._next_picture:
            self._next_picture = now + max(_SHORTEST_PICTURE_SECONDS, _PICTURE_SHARE * (now - self._began))
            self._session.publish(so_far(self._watched))

    def _end_if_due(self, handle: JobHandle, folder: Path) -> None:
        watched, recording = self._watched, self._watched.recording
        if watched.stall and watched.stall.is_deadlock:
            return handle.stop()
        if recording.start is None:
            waited = time.monotonic() - self._began
            if waited > max(BUILD_SECONDS, self._seconds or 0):
                self._time_out(handle, waited)
            return
        epochs = recording.start.epochs or self._plan.epochs
        budget = self._seconds or (PATIENT_SECONDS if epochs else USUAL_SECONDS)
        self._clock = self._clock or stalls.FairClock()
        fair = self._clock.seconds(p.pid for sample in watched.samples[-1:] for p in sample.processes)
        is_elastic = self._is_trial or self._seconds is None
        spent = max(fair, self._clock.elapsed / _LONGEST_STRETCH) if is_elastic else self._clock.elapsed
        if not (self._is_trial or epochs or watched.skip_after):
            self._skip_if_flat(folder, spent / budget)
        is_on_its_way = watched.skip_after and len(recording.epochs) < 2 and self._seconds is None
        budget *= _LONGEST_STRETCH if is_on_its_way else 1  # to the end of an epoch and through validation
        watched.time_was_up |= spent >= budget and recording.end is None
        is_over = watched.time_was_up or (not self._is_trial and not epochs and self._verdict_holds())
        if is_over and self._asked is None:
            self._asked = time.monotonic()
            (folder / STOP).touch()
        waited = time.monotonic() - self._asked if self._asked else 0
        has_ended = bool(watched.ranks) and all(rank.end for rank in watched.ranks)
        if has_ended or self._is_exhausted or (self._asked and watched.stall):
            handle.stop()
        elif waited > min(_LONGEST_GRACE, max(budget, _SHORTEST_GRACE)):  # it takes no more steps
            self._time_out(handle, self._clock.elapsed)

    def _skip_if_flat(self, folder: Path, share_spent: float) -> None:
        """If nothing grows in a long epoch, the rest of it has less to show than validation and the next epoch."""
        watched, recording = self._watched, self._watched.recording
        steps, length = recording.main.steps, (recording.start and recording.start.epoch_steps) or 0
        is_due = steps >= _STEPS_BEFORE_SKIPPING or (share_spent > 1 / 3 and steps >= FEWEST_STEPS)
        # The request takes a moment to reach every rank, and workers have been asked for some batches already.
        margin = _SKIP_MARGIN + 2 * int(steps / max(watched.seconds, 0.1))
        if (
            not is_due
            or recording.epochs
            or length - steps < 2 * margin
            or len(recording.main.censuses) == self._censuses
        ):
            return
        diagnosis = diagnose_ranks(watched.ranks, is_final=False)
        if diagnosis.growth == "flat" and not is_growing_slowly(diagnosis):
            watched.skip_after = min(steps, _STEPS_BEFORE_SKIPPING) // 2
            (folder / "draft").write_text(f"{length - steps - margin} {watched.skip_after}")
            (folder / "draft").replace(folder / SKIP)

    def _time_out(self, handle: JobHandle, seconds: float) -> None:
        self._timed_out_after = seconds
        handle.stop()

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
