"""Decides which runs a `watch` needs: the job itself, further runs to find the cause, and then the fixes.

A fix works only if the growth stops and the edited script still reaches its end.
"""

from dataclasses import replace

from trainkit.exhibits import Note
from trainkit.host_memory.diagnosis import edits
from trainkit.host_memory.diagnosis.edits import Change
from trainkit.host_memory.diagnosis.growth import LEAST_BOUNDED, LEAST_LEAK, Cause, Trend, processes, trend
from trainkit.host_memory.diagnosis.rare_code import RareCode
from trainkit.host_memory.diagnosis.verdict import FEWEST_STEPS, Diagnosis, diagnose_ranks
from trainkit.host_memory.diagnosis.without_holder import NO_KERNEL_CACHE
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import LOADER_CHANGES, WatchPlan
from trainkit.host_memory.report import build, curves, endings, wording
from trainkit.host_memory.starting import LONG_SECONDS, StartedWatch, Target
from trainkit.host_memory.trials import WatchTrials, follow
from trainkit.report import Fix, Report
from trainkit.run.session import Session
from trainkit.units import format_bytes, plural

_TRIAL_SECONDS = 20.0
_TRACED_RUN_STEPS = 200  # or a third of the first run, if that is more
_RARE_CODE_PLAN = WatchPlan(steps=160, skip_after=8)
_MOST_TRIALS = 4
_REPEATED_SECONDS = 30.0  # of a long run, a trial repeats only the start
_FEWEST_STEPS = 200
_BETTER_THAN = {"leak": ("bounded", "flat"), "undecided": ("flat",)}
_OUTCOMES = ("works", "untested", "fails")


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
        tried |= _try_edits(trials, watched, diagnosis, report)
    if target.remedies and watched.recording.main.steps:
        tried |= _try_loader_changes(trials, watched, report)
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


def _try_edits(trials: WatchTrials, first: Watched, diagnosis: Diagnosis, report: Report) -> dict[str, Report]:
    """Add the tested edits to the fixes of the first cause, and return each trial's report by its label.

    If an edit leaves another cause, the edit is kept, and the next one is added for that cause.
    """
    finding = next((finding for finding in report.findings if not endings.is_failure(finding)), None)
    if finding is None or not diagnosis.causes or "holder" in report.unknown:
        return {}
    session, root, (steps, seconds) = trials.session, diagnosis.causes[0], _repeated_part(first)
    share = steps / first.recording.main.steps
    pending = [(change, root) for change in edits.changes(root, diagnosis.code, first, share)]
    fixes: list[Fix] = []
    reports: dict[str, Report] = {}
    if pending:
        session.first_answer(report)
    while pending and len(fixes) < _MOST_TRIALS and not session.stopping.is_set():
        change, cause = pending.pop(0)
        session.status(f"Trying {change.label}")
        session.publish(report)
        trial = trials.run(WatchPlan(steps=steps, skip_after=first.skip_after), 2 * max(seconds, 15), change)
        after = trials.diagnose(trial)
        fixes.append(fix := wording.as_fix(change, diagnosis.code))
        left = _judge(fix, trial, after, root, first, steps)
        if fix.outcome == "works" and change.sources and not first.program.loop:
            session.status(f"Running the script to its end, with {change.label}")
            _judge_ending(fix, trials, change)
        if trial.recording.main.steps and not endings.failures(trial):
            reports[change.label] = build(trial, after)
        if fix.outcome == "works":
            break
        if left and (left.mechanism, left.names[:1]) != (cause.mechanism, cause.names[:1]):
            is_new_holder = left.holder is not None and left.names[:1] != cause.names[:1]
            further = edits.changes(left, after.code, trial)
            further = [each for each in further if is_new_holder or each.id not in change.id.split("+")]
            pending[:0] = [(change.then(each), left) for each in further]
    fixes += [fix for fix in finding.fixes if not any(fix.id in tried.id.split("+") for tried in fixes)]
    if all(fix.outcome == "fails" for fix in fixes) and (advice := wording.advice(root)).id != fixes[0].id:
        fixes.append(advice)
    finding.fixes = sorted(fixes, key=lambda fix: _OUTCOMES.index(fix.outcome))
    return reports


def _repeated_part(first: Watched) -> tuple[int, float]:
    """The number of steps that a trial repeats, and the time that they took."""
    start, *gauges = first.recording.main.gauges
    last = next((g for g in gauges if g.time - start.time > _REPEATED_SECONDS and g.step >= _FEWEST_STEPS), gauges[-1])
    return last.step, last.time - start.time


def _judge(fix: Fix, trial: Watched, after: Diagnosis, root: Cause, first: Watched, steps: int) -> Cause | None:
    """Set the fix's outcome, and return the cause that is left."""
    taken = trial.recording.main.steps
    fix.facts |= {"growth": after.growth, "steps": taken}
    if failed := endings.failures(trial):
        fix.outcome = "fails" if failed[0].id == "user-error" or taken else "untested"
        fix.detail = f"The edited job failed: {failed[0].headline}"
        return None
    had_gained = (root.held_bytes or 0) * taken / first.recording.main.steps
    if trial.observer_failed or trial.stall or (taken < 0.9 * steps and had_gained < 4 * LEAST_LEAK):
        fix.detail = f"The edited job ran only {plural(taken, 'step')}, which is too few to tell."
        return None
    if "lower-the-cap" in fix.id and root.cap and any((c.cap, c.names) == (root.cap, root.names) for c in after.causes):
        fix.detail = "This edit did not change the limit, which is set somewhere else."
        return None
    growing = [cause for cause in after.causes if not _is_acceptable(cause, root, first)]
    growing.sort(key=lambda cause: cause.mechanism == "heap-fragmentation")  # fixing the others may end it too
    if growing:
        fix.outcome, fix.detail = "fails", f"This is not enough. {wording.what_is_left(growing[0])}"
        return growing[0]
    if after.growth == "undecided":
        fix.detail = f"The result is not clear, because {after.doubt}."
        return None
    was, now = _resident(first, root, taken), _resident(trial, root, taken)
    still_held = [cause.held_bytes or 0 for cause in after.causes] + [each.grown_bytes for each in after.harmless]
    if now.gain > LEAST_BOUNDED + 2 * sum(still_held) and (now.shape == "rising" or now.gain > was.gain / 2):
        fix.outcome = "fails"
        fix.detail = f"This is not enough. The objects are freed, but the process grew by {format_bytes(now.gain)}."
        return Cause("heap-fragmentation", "leak", root.where, "")
    fix.outcome, fix.detail = "works", f"In {plural(taken, 'step')} with this fix, {wording.what_remains(after)}"
    return None


def _is_acceptable(cause: Cause, root: Cause, first: Watched) -> bool:
    """Whether the growth that is left is no fault, and stops at half of the old size or less."""
    if cause.mechanism == "garbage-cycles":  # such as closed figures, until the next collection
        return (cause.held_bytes or 0) < LEAST_BOUNDED
    before = root.ceiling_bytes or root.held_bytes or 0
    fits = (cause.total_ceiling_bytes or 0) < first.limits.usable_bytes
    is_smaller = (cause.ceiling_bytes or before) <= before / 2
    return cause.growth == "bounded" and not cause.is_wasteful and fits and is_smaller


def _resident(watched: Watched, root: Cause, steps: int) -> Trend:
    """The resident memory of the processes that had the cause. malloc may keep memory that Python has freed."""
    found = [Trend("flat")]
    for process in (each for rank in watched.ranks for each in processes(rank) if each.where == root.where):
        points = ((g.step, g.resident_bytes) for g in process.log.gauges if g.step * process.copies <= steps)
        found.append(trend(points, LEAST_BOUNDED, process.warm_up))
    return max(found, key=lambda each: each.gain)


def _judge_ending(fix: Fix, trials: WatchTrials, change: Change) -> None:
    if (edited := trials.run_to_the_end(change)).succeeded:
        return
    failed = endings.failures(edited)
    if failed and failed[0].id != "timeout" and trials.run_to_the_end(Change()).succeeded:
        fix.outcome, fix.detail = "fails", f"The growth stops, but the edited script then fails: {failed[0].headline}"
    else:
        fix.outcome, reason = "untested", f": {failed[0].headline}" if failed else "."
        fix.detail += f" But trainkit could not run the script to its end{reason}"


def _try_loader_changes(trials: WatchTrials, first: Watched, report: Report) -> dict[str, Report]:
    """Run the same steps with each DataLoader setting in `remedies`, and return each report by its label."""
    session, target = trials.session, trials.target
    loaders = [loader for loader in first.recording.loaders if loader.workers]
    names = [name for name in target.remedies if any(map(LOADER_CHANGES[name].changes, loaders))]
    if not names:
        text = "These settings change how a DataLoader uses its workers. They would change nothing in this job."
        report.exhibits.append(Note(text, "No DataLoader setting applies"))
    reports, fixes = {}, []
    for name in names:
        if session.stopping.is_set():
            break
        label = LOADER_CHANGES[name].label
        session.status(f"Trying {label}")
        session.publish(report)
        plan = WatchPlan(steps=first.recording.main.steps, skip_after=first.skip_after, loader_change=name)
        trial = trials.run(plan, max(target.seconds or 0, LONG_SECONDS), Change())
        reports[label] = build(trial, trials.diagnose(trial))
        fixes.append(_judge_loader_change(name, report, reports[label]))
    if fixes:
        report.facts["remedies"] = {fix.id: {"outcome": fix.outcome, **fix.facts} for fix in fixes}
    for finding in report.findings[:1]:
        finding.fixes += sorted(fixes, key=lambda fix: fix.outcome != "works")
    return reports


def _judge_loader_change(name: str, before: Report, after: Report) -> Fix:
    """A setting works if it ends a leak or halves the growth, and does not raise the peak."""
    facts = {key: after.facts[key] for key in ("growth", "peak_total_bytes", "seconds")}
    fix = Fix(name, "untested", f"Set `{LOADER_CHANGES[name].label}`.", facts=facts)
    if (steps := after.facts["steps"] or 0) < before.facts["steps"]:
        failed = next(filter(endings.is_failure, after.findings), None)
        fix.outcome = "fails" if failed else "untested"
        fix.detail = failed.headline if failed else f"The job ran only {plural(steps, 'step')} with it."
        return fix
    growth, was, now = after.facts["growth"], before.facts["peak_total_bytes"], after.facts["peak_total_bytes"]
    ends_growth = growth in _BETTER_THAN.get(before.facts["growth"], ())
    fix.detail = f"With it, {wording.GROWTH[growth]}."
    if was is None or now is None:
        fix.outcome = "works" if ends_growth else "fails" if growth == "leak" else "untested"
        fix.detail += " This system cannot measure the total memory."
        return fix
    is_larger, is_halved = now > 1.1 * was, now < was - before.facts["gained_bytes"] / 2
    helps = growth in ("flat", "bounded") and not is_larger and (ends_growth or is_halved)
    fix.outcome = "works" if helps else "fails"
    fix.detail += f" The peak is {'higher: ' * is_larger}{format_bytes(now)} instead of {format_bytes(was)}."
    if helps and before.findings and after.findings and before.findings[0].id == after.findings[0].id:
        fix.detail += " The growth is smaller, but its cause is still there."
    return fix
