"""Drives a watch: the job itself, a closer look if it needs one, then the fixes and the remedies."""

from dataclasses import replace
from functools import partial

from trainkit.exhibits import Note
from trainkit.host_memory import proving
from trainkit.host_memory import records as remedies
from trainkit.host_memory.diagnosis.edits import Change
from trainkit.host_memory.diagnosis.unheld import NO_KERNEL_CACHE
from trainkit.host_memory.diagnosis.verdict import Diagnosis, diagnose_ranks
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import WatchPlan
from trainkit.host_memory.report import build, curves
from trainkit.host_memory.starting import PATIENT_SECONDS, StartedWatch, Target
from trainkit.host_memory.trials import follow, run_to_the_end, run_trial
from trainkit.report import Report
from trainkit.run.session import Session

_CLOSER_LOOK_SECONDS = 15.0
_CLOSER_LOOK_STEPS = 200  # or a third of the first run, if that is more


def drive(target: Target, session: Session, started: StartedWatch) -> Report:
    first = follow(session, target, started)
    diagnosis = _diagnose(session, target, first)
    report = build(first, diagnosis, target.ranks)
    session.failed = any("growth" not in finding.facts for finding in report.findings)
    overlaid: dict[str, Report] = {}
    if target.prove and not first.is_blind:
        run, ending = partial(run_trial, session, target), partial(run_to_the_end, session, target)
        overlaid |= proving.prove(session, run, ending, first, diagnosis, report)
    if target.remedies and first.recording.main.steps:
        overlaid |= _try_remedies(session, target, first, report)
    if overlaid:
        as_it_is = build(replace(first, is_real=False), diagnosis) if first.is_real else report
        pictures = curves.overlay({"as it is": as_it_is, **overlaid})
        report.exhibits[:1] = [*pictures, *(replace(exhibit, folded=True) for exhibit in report.exhibits[:1])]
    return report


def _diagnose(session: Session, target: Target, first: Watched) -> Diagnosis:
    diagnosis = diagnose_ranks(first.ranks, is_final=False)
    if diagnosis.wants_closer_look and (target.prove or not target.is_real) and not session.stopping.is_set():
        session.status("No object holds it: running again with the kernel caches off, and tracing")
        steps = first.recording.main.steps
        plan = WatchPlan(steps=min(steps, max(_CLOSER_LOOK_STEPS, steps // 3)), traced=True)
        second = run_trial(session, target, plan, _CLOSER_LOOK_SECONDS, Change(env=NO_KERNEL_CACHE))
        return diagnose_ranks(first.ranks, second.recording)
    return diagnose_ranks(first.ranks)


def _try_remedies(session: Session, target: Target, first: Watched, report: Report) -> dict[str, Report]:
    names = remedies.applicable(target.remedies, first.recording.loaders)
    if not names:
        text = "The remedies change how a DataLoader uses its workers, and would change nothing in this pipeline."
        report.exhibits.append(Note(text, "No remedy applies"))
    tried, fixes = {}, []
    for name in names:
        if session.stopping.is_set():
            break
        label = remedies.REMEDIES[name].label
        session.status(f"Trying {label}")
        session.publish(report)
        plan = WatchPlan(steps=first.recording.main.steps, remedy=name)
        watched = run_trial(session, target, plan, max(target.seconds or 0, PATIENT_SECONDS), Change())
        tried[label] = build(watched, diagnose_ranks(watched.ranks, is_final=False))
        fixes.append(proving.remedy_as_fix(name, report, tried[label]))
    if fixes:
        report.facts["remedies"] = {fix.id: {"outcome": fix.outcome, **fix.facts} for fix in fixes}
    for finding in report.findings[:1]:
        finding.fixes += sorted(fixes, key=lambda fix: fix.outcome != "works")
    return tried
