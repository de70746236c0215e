"""Starts trials and follows runs. It reports stalls, and ends a run when that has shown enough."""

import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainkit.host_memory import starting
from trainkit.host_memory.diagnosis.edits import Change
from trainkit.host_memory.diagnosis.rare_code import RareCode
from trainkit.host_memory.diagnosis.verdict import Diagnosis, diagnose_ranks, is_growing_slowly, is_level, is_settled
from trainkit.host_memory.following import Collector, Watched
from trainkit.host_memory.records import WatchPlan
from trainkit.host_memory.report import endings, so_far
from trainkit.host_memory.starting import LONG_SECONDS, USUAL_SECONDS, StartedWatch, Target
from trainkit.inject.journal import SKIP, STOP
from trainkit.run.following import Follower
from trainkit.run.job import JobHandle
from trainkit.run.real_job import RealJob
from trainkit.run.records import JobRecord, RankRecord
from trainkit.run.session import Session
from trainkit.run.stalls import FairClock, StallWatch

BUILD_SECONDS = 300.0  # indexing a large dataset takes minutes
_REAL_POLL_SECONDS = 1.0
_SHORTEST_GRACE, _LONGEST_GRACE = 3.0, 20.0  # seconds to finish the current step, when the time limit is reached
_SHORTEST_UPDATE_SECONDS, _UPDATE_SHARE = 2.0, 0.1  # between updates of the live view; a share of the time so far
_LONGEST_EXTENSION = 6  # a time limit is multiplied by at most this, on a busy machine or to finish two epochs
_STEPS_BEFORE_SKIPPING = 400
_SKIP_MARGIN = 24  # batches at the end of an epoch that are not skipped, since other ranks may be ahead
_SETTLED_FOR = 1.3  # a verdict must hold until this many times the step at which it was first reached


@dataclass(frozen=True)
class WatchTrials:
    """Runs the job again, in a temporary copy of its folder."""

    session: Session
    target: Target
    rare_code: RareCode | None = None  # if this is set, each trial runs that code often

    def run(self, plan: WatchPlan, seconds: float, change: Change) -> Watched:
        program = self.target.program.with_loop(after_epoch=change.after_epoch)
        target = replace(self.target, program=program, seconds=seconds, env={**self.target.env, **change.env})
        plan, sources, shortened = replace(plan, cap=change.cap), dict(change.sources), {}
        if self.rare_code:
            plan, sources = replace(plan, runs_rare_code=True), self.rare_code.diagnosis.recording.sources | sources
            shortened = self.rare_code.shortened(sources)
        with starting.start(self.session, target, plan, {**change.sources, **shortened}) as started:
            watched = follow(self.session, target, started)
        for recording in watched.recordings.values():  # findings and patches must not show the short periods
            recording.sources |= {file: sources[file] for file in shortened}
        return watched

    def run_to_the_end(self, change: Change) -> Watched:
        """Run the script with its loops shortened, and measure nothing."""
        target = replace(self.target, env={**self.target.env, **change.env})
        with starting.start(self.session, target, WatchPlan(to_the_end=True), change.sources) as started:
            self.session.follow(started.handle, Collector(started.watched))
        return started.watched

    def diagnose(self, trial: Watched) -> Diagnosis:
        diagnosis = diagnose_ranks(trial.ranks, is_final=False)
        return self.rare_code.new_growth(diagnosis) if self.rare_code else diagnosis


def follow(session: Session, target: Target, started: StartedWatch) -> Watched:
    follower = _RunFollower(session, target, started)
    session.follow(started.handle, follower)
    follower.finish()
    return started.watched


class _RunFollower(Follower):
    def __init__(self, session: Session, target: Target, started: StartedWatch) -> None:
        self._session, self._target, self._seconds, self._handle = session, target, target.seconds, started.handle
        self._is_trial, self._watched = started.is_trial, started.watched
        self.poll_seconds = _REAL_POLL_SECONDS if self._watched.is_real else Follower.poll_seconds
        self._collector, self._stalls = Collector(self._watched), StallWatch()
        self._began = time.monotonic()
        self._clock: FairClock | None = None  # starts at the first step
        self._asked: float | None = None  # when the job was asked to end
        self._timed_out_after: float | None = None
        self._epochs_marked, self._next_update = 0, 0.0
        self._settled: tuple[str, int] | None = None  # the verdict, and the step since which it has held
        self._is_announced = self._is_exhausted = self._is_flat = False

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        self._collector.entry(pid, kind, payload)

    def entries_lost(self, error: OSError) -> None:
        if not self._watched.is_real:
            raise error
        self.entry(0, "blind", str(error.strerror))  # a real job must continue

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
                self._session.stopping.set()  # start no trial
        elif self._timed_out_after:
            watched.record = replace(record, ending="timeout", job=replace(record.job, timeout=self._timed_out_after))
        watched.was_stopped = self._session.stopping.is_set()
        watched.stall = self._stalls.at_the_end(record)

    def _look_for_stall(self, record: JobRecord) -> None:
        watched = self._watched
        if watched.is_real and watched.observer_failed:  # from outside, a job with light steps looks idle
            watched.stall, self._stalls = None, StallWatch()
            return
        printed, had_stalled = sum(rank.output_bytes for rank in record.ranks), bool(watched.stall)
        stall = watched.stall = self._stalls.look(watched.rank_states(), watched.samples[-1], printed)
        if not (stall and had_stalled):
            self._is_exhausted = bool(stall and endings.exhaustion(record.ranks[0].output))
        if bool(stall and stall.is_worth_saying) != self._is_announced and not self._is_trial:
            self._is_announced, self._next_update = not self._is_announced, 0.0
            if job := self._target.real_job:
                job.say(endings.stall_notice(stall) if stall and self._is_announced else "The job is running again.")

    def _publish(self, rank: RankRecord) -> None:
        recording, now = self._watched.recording, time.monotonic()
        if recording.start:
            epochs = recording.start.epochs or 0
            rank.step, rank.steps = recording.main.steps, epochs * (recording.start.epoch_steps or 0) or None
        for epoch in recording.epochs[self._epochs_marked :]:
            self._session.history.mark(f"end of epoch {epoch.number}", epoch.time)
        self._epochs_marked = len(recording.epochs)
        if now >= self._next_update:
            self._next_update = now + max(_SHORTEST_UPDATE_SECONDS, _UPDATE_SHARE * (now - self._began))
            self._session.publish(so_far(self._watched))

    def _end_if_due(self, handle: JobHandle, folder: Path) -> None:
        watched, recording = self._watched, self._watched.recording
        if (watched.stall and watched.stall.is_deadlock) or (self._is_trial and watched.observer_failed):
            return handle.stop()
        if recording.start is None:
            waited = time.monotonic() - self._began
            if waited > max(BUILD_SECONDS, self._seconds or 0):
                self._time_out(handle, waited)
            return
        limit = self._seconds or (LONG_SECONDS if recording.start.epochs else USUAL_SECONDS)
        self._clock = self._clock or FairClock()
        spent = self._clock.elapsed  # `seconds` that the user gave are real seconds
        if self._is_trial or self._seconds is None:
            pids = (process.pid for sample in watched.samples[-1:] for process in sample.processes)
            spent = max(self._clock.seconds(pids), spent / _LONGEST_EXTENSION)
        self._answer_pauses(folder, spent / limit)
        if self._seconds is None and self._is_flat and recording.awaits_epochs:
            limit *= _LONGEST_EXTENSION
        if spent >= limit and recording.end is None:
            watched.time_was_up = True
            self._ask_to_end(folder)
        has_ended = bool(watched.ranks) and all(rank.end for rank in watched.ranks)
        if has_ended or self._is_exhausted or (self._asked and watched.stall):
            handle.stop()
        elif self._asked and time.monotonic() - self._asked > min(_LONGEST_GRACE, max(limit, _SHORTEST_GRACE)):
            self._time_out(handle, self._clock.elapsed)

    def _answer_pauses(self, folder: Path, share_spent: float) -> None:
        """The job waits after each scan. So it is skipped or ended at the same step on a fast and a slow machine."""
        watched = self._watched
        if watched.recording.pid in watched.paused:
            diagnosis = diagnose_ranks(watched.ranks, is_final=False)
            self._is_flat = diagnosis.growth == "flat" and not is_growing_slowly(diagnosis)
            has_usual_limit = self._seconds is None and not self._is_trial
            if self._has_held(diagnosis) or (has_usual_limit and share_spent > 1 / 3 and is_level(diagnosis)):
                self._ask_to_end(folder)
            elif self._is_flat and (watched.recording.main.steps >= _STEPS_BEFORE_SKIPPING or share_spent > 1 / 6):
                self._skip_to_end_of_epoch(folder)
        while watched.paused:
            (folder / watched.paused.popitem()[1].answer).touch()

    def _has_held(self, diagnosis: Diagnosis) -> bool:
        recording = self._watched.recording
        if not is_settled(diagnosis, recording):
            self._settled = None
        elif self._settled is None or self._settled[0] != diagnosis.growth:
            self._settled = diagnosis.growth, recording.main.steps
        return self._settled is not None and recording.main.steps >= _SETTLED_FOR * self._settled[1]

    def _skip_to_end_of_epoch(self, folder: Path) -> None:
        """If nothing grows in a long epoch, validation and the next epoch can show more than the rest of it."""
        watched, recording = self._watched, self._watched.recording
        left = recording.main.scans[-1].batches_left or 0
        may_differ = len(watched.ranks) > 1 and recording.epochs  # one rank may be validating while others train
        if left >= 2 * _SKIP_MARGIN and recording.has_epochs and not (watched.skip_after or may_differ):
            watched.skip_after = min(recording.main.steps, _STEPS_BEFORE_SKIPPING) // 2
            (folder / "draft").write_text(f"{left - _SKIP_MARGIN} {watched.skip_after}")
            (folder / "draft").replace(folder / SKIP)

    def _ask_to_end(self, folder: Path) -> None:
        if self._asked is None:
            self._asked = time.monotonic()
            (folder / STOP).touch()

    def _time_out(self, handle: JobHandle, seconds: float) -> None:
        self._timed_out_after = seconds
        handle.stop()
