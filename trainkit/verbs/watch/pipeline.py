"""Drives the watch of a pipeline: the first pass, a closer look if it needs one, then the remedies asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from trainkit.observers.heap import remedies
from trainkit.observers.heap.records import PATIENT_SECONDS, Life, Plan, Recording
from trainkit.observers.heap.standalone import standalone
from trainkit.observers.journal import MAIN, STOP, JournalReader
from trainkit.report import Report
from trainkit.report.exhibits import Curves, Note
from trainkit.runner.records import Job
from trainkit.runner.session import Session
from trainkit.verbs.watch import overlay
from trainkit.verbs.watch.diagnosis.closer_look import NO_KERNEL_CACHE
from trainkit.verbs.watch.diagnosis.verdict import diagnose, is_settled
from trainkit.verbs.watch.reporting import curves
from trainkit.verbs.watch.reporting.report import Pass, build
from trainkit.verbs.watch.stalls import StallWatch
from trainkit.verbs.watch.thinning import keep_sample

LOOP_MODULE = "trainkit.verbs.watch.loop"
_POLL_SECONDS = 0.2
_CLOSER_LOOK_SECONDS = 15.0
_CLOSER_LOOK_STEPS = 200  # or a third of the first pass, if that is more


@dataclass(frozen=True)
class Options:
    epochs: int | None
    seconds: float | None
    remedies: list[str]
    ranks: int
    memory_limit: int | None
    env: dict[str, str]


def drive(options: Options, session: Session) -> Report:
    first = _run(session, options, Plan("first", options.seconds, options.epochs), _Follower(session))
    second = None
    if diagnose(first.recording, is_final=False).wants_closer_look and not session.stopping.is_set():
        session.status("No object holds it: running again with the kernel cache off, and tracing")
        steps = first.recording.main.steps
        plan = Plan("closer", _CLOSER_LOOK_SECONDS, steps=min(steps, max(_CLOSER_LOOK_STEPS, steps // 3)), traced=True)
        second = _run(session, replace(options, env=options.env | NO_KERNEL_CACHE), plan).recording
    report = build(first, diagnose(first.recording, second), options.ranks)
    if not any(isinstance(exhibit, Curves) for exhibit in report.exhibits):  # it ended before its first steps
        report.exhibits[:0] = session.history.exhibits()
    session.failed = any("growth" not in finding.facts for finding in report.findings)
    if options.remedies and first.recording.main.steps:
        _try_remedies(session, options, first.recording, report)
    return report


def _watch(shipped: dict[str, Any], plan: Plan) -> None:
    import_module(LOOP_MODULE).run(shipped, plan)  # it imports torch, which the kernel should not


def _run(session: Session, options: Options, plan: Plan, follow: Callable[[Pass, Path], None] | None = None) -> Pass:
    watched = Pass()
    readers: list[_RecordingReader] = []

    def on_event(rank: int, kind: str, payload: Any) -> None:
        if kind == "journal":
            readers.append(_RecordingReader(payload))

    job = Job(_watch, (plan,), process_group=False, env=options.env, memory_limit=options.memory_limit)
    shown = follow is not None
    handle = session.start(
        job, on_event=on_event, on_sample=lambda s: keep_sample(watched.outside, standalone(s)), shown=shown
    )
    watched.record = handle.record
    stall = StallWatch(options.seconds)
    while handle.wait(_POLL_SECONDS) is None:
        if readers:
            watched.recording = readers[0].read()
            if follow:
                follow(watched, readers[0].folder)
        if stall.is_stuck(watched.recording, handle.record.ranks[0]):
            handle.stop()
            handle.wait()
            watched.record = replace(handle.record, ending="timeout", job=replace(job, timeout=stall.seconds))
    if readers:
        watched.recording = readers[0].read()
    return watched


class _Follower:
    """Shows what is known so far, and ends a pass without a set number of epochs once its verdict holds."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._censuses = 0
        self._settled: tuple[str, int] | None = None  # the verdict, and the step since which it has held

    def __call__(self, watched: Pass, folder: Path) -> None:
        recording = watched.recording
        if len(recording.main.censuses) == self._censuses or recording.start is None:
            return
        self._censuses = len(recording.main.censuses)
        # Workers starting before the first step are no growth.
        started = [placed for placed in curves.by_step(recording, watched.outside) if placed[0] >= 1]
        counts = curves.counts(started, "steps", curves.epoch_marks(recording))
        self._session.publish(Report("watch", "inconclusive", "Still watching.", exhibits=[*counts]))
        if recording.start.epochs is not None:
            return
        diagnosis, steps = diagnose(recording, is_final=False), recording.main.steps
        if not is_settled(diagnosis, recording):
            self._settled = None
        elif self._settled is None or self._settled[0] != diagnosis.growth:
            self._settled = diagnosis.growth, steps
        elif steps >= 1.3 * self._settled[1]:
            (folder / STOP).touch()


def _try_remedies(session: Session, options: Options, first: Recording, report: Report) -> None:
    names = remedies.applicable(options.remedies, first.loaders)
    if not names:
        text = "The remedies change how a DataLoader uses its workers, and would change nothing in this pipeline."
        report.exhibits.append(Note(text, "No remedy applies"))
        return
    tried = {"as it is": report}
    fixes = []
    for name in names:
        if session.stopping.is_set():
            break
        label = remedies.REMEDIES[name].label
        session.status(f"Trying {label}")
        session.publish(report)
        plan = Plan(name, max(options.seconds or 0, PATIENT_SECONDS), steps=first.main.steps, remedy=name)
        watched = _run(session, options, plan)
        tried[label] = build(watched, diagnose(watched.recording, is_final=False))
        fixes.append(remedies.as_fix(name, report, tried[label]))
    if fixes:
        report.exhibits[:1] = [*overlay.overlay(tried), *(replace(e, folded=True) for e in report.exhibits[:1])]
        report.facts["remedies"] = {fix.id: {"outcome": fix.outcome, **fix.facts} for fix in fixes}
    for finding in report.findings[:1]:
        finding.fixes += sorted(fixes, key=lambda fix: fix.outcome != "works")


class _RecordingReader(JournalReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._recording = Recording()
        self._lives = {MAIN: self._recording.main}

    def read(self) -> Recording:
        for name, entry in self.news():
            self._recording.add(self._lives.setdefault(name, Life()), entry)
        return self._recording
