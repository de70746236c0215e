"""Decides which runs a `watch` needs: the job itself, further runs to find the cause, and then the fixes."""

from dataclasses import replace

from trainkit.host_memory import fixes
from trainkit.host_memory.diagnosis.edits import Change
from trainkit.host_memory.diagnosis.rare_code import RareCode
from trainkit.host_memory.diagnosis.verdict import FEWEST_STEPS, Diagnosis, diagnose_ranks
from trainkit.host_memory.diagnosis.without_holder import NO_KERNEL_CACHE
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import WatchPlan
from trainkit.host_memory.report import build, curves, endings
from trainkit.host_memory.starting import StartedWatch, Target
from trainkit.host_memory.trials import WatchTrials, follow
from trainkit.report import Report
from trainkit.run.session import Session

_TRIAL_SECONDS = 20.0
_TRACED_RUN_STEPS = 200  # or a third of the first run, if that is more
_RARE_CODE_PLAN = WatchPlan(steps=160, skip_after=8)


def investigate(target: Target, session: Session, started: StartedWatch) -> Report:
    watched, trials = follow(session, target, started), WatchTrials(session, target)
    may_run_again = (target.prove or not target.is_real) and not session.stopping.is_set()
    diagnosis = diagnose_ranks(watched.ranks, is_final=False)
    traced = _run_traced(trials, watched).recording if diagnosis.needs_tracing and may_run_again else None
    diagnosis = diagnose_ranks(watched.ranks, traced)
    report = build(watched, diagnosis, target.ranks)
    if report.verdict == "healthy" and (rare_code := RareCode(watched, diagnosis)).description:
        watched.unchecked = rare_code.description
        if may_run_again and (found := _run_rare_code(replace(trials, rare_code=rare_code), rare_code)):
            trials, (watched, diagnosis) = replace(trials, rare_code=rare_code), found
        report = build(watched, diagnosis, target.ranks)
    session.failed = any(map(endings.is_failure, report.findings))
    tried: dict[str, Report] = {}
    if target.prove and not watched.observer_failed:
        tried |= fixes.try_edits(trials, watched, diagnosis, report)
    if target.remedies and watched.recording.main.steps:
        tried |= fixes.try_loader_changes(trials, watched, report)
    if tried:
        unchanged = build(replace(watched, is_real=False), diagnosis) if watched.is_real else report
        plots = curves.overlay({"no change": unchanged, **tried})
        report.exhibits[:1] = [*plots, *(replace(exhibit, folded=True) for exhibit in report.exhibits[:1])]
    return report


def _run_traced(trials: WatchTrials, first: Watched) -> Watched:
    trials.session.status("No variable holds the memory. Running again, with line tracing and without kernel caches")
    steps = first.recording.main.steps
    plan = WatchPlan(steps=min(steps, max(_TRACED_RUN_STEPS, steps // 3)), traced=True)
    return trials.run(plan, _TRIAL_SECONDS, Change(env=NO_KERNEL_CACHE))


def _run_rare_code(trials: WatchTrials, rare_code: RareCode) -> tuple[Watched, Diagnosis] | None:
    """Return the trial if it shows a fault. If it shows that there is none, mark the first run as checked."""
    first, what = rare_code.first, rare_code.description
    trials.session.status(f"Running again, to check {what}")
    trial = trials.run(_RARE_CODE_PLAN, _TRIAL_SECONDS, Change())
    diagnosis, scans = trials.diagnose(trial), trial.recording.main.scans
    failures = endings.failures(trial)  # the short periods and epochs may have caused any that is not a consequence
    is_valid = not trial.stall and all(failure.id in endings.CONSEQUENCES for failure in failures)
    if is_valid and diagnosis.causes and not diagnosis.needs_tracing and build(trial, diagnosis).verdict == "faulty":
        return trial, diagnosis
    has_run_enough = scans and scans[-1].step - scans[-1].validation_steps >= FEWEST_STEPS
    has_failed = trial.observer_failed or trial.stall or failures
    if has_run_enough and not has_failed and diagnosis.growth in ("flat", "bounded"):
        first.unchecked = ""
        first.notes.append(f"trainkit ran the job a second time to reach {what}. Memory did not grow there either.")
    return None
