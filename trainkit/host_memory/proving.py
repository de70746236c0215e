"""Tries a fix on a copy of the source, and says `works` only if the growth is gone."""

from collections.abc import Callable
from dataclasses import replace

from trainkit.host_memory.diagnosis import edits
from trainkit.host_memory.diagnosis.edits import Change
from trainkit.host_memory.diagnosis.process import LEAST_BOUNDED, LEAST_LEAK, Cause, Trend, processes, trend
from trainkit.host_memory.diagnosis.verdict import Diagnosis, diagnose_ranks
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import REMEDIES, WatchPlan
from trainkit.host_memory.report import build, endings, wording
from trainkit.report import Fix, Report
from trainkit.run.session import Session
from trainkit.units import GiB, MiB, format_bytes, plural

MOST_TRIALS = 4
REPEATED_SECONDS = 30.0  # of a long run
_SHORTEST_BUDGET = 30.0
_FEWEST_STEPS = 200
_BETTER_THAN = {"leak": ("bounded", "flat"), "undecided": ("flat",)}
_MOST_KEPT_IN_HOLES = 0.5  # of the memory that was gained before the edit

RunTrial = Callable[[WatchPlan, float, Change], Watched]


def prove(
    session: Session,
    run: RunTrial,
    ending: Callable[[Change], Watched],
    first: Watched,
    diagnosis: Diagnosis,
    report: Report,
) -> dict[str, Report]:
    """Puts what was tried among the fixes of the first cause, and returns each trial's report by its label.

    An edit that changes the cause is kept, and the next one is for what is left.
    """
    finding = next((finding for finding in report.findings if "growth" in finding.facts), None)
    if finding is None or not diagnosis.causes or "holder" in report.unknown:
        return {}
    root, (steps, seconds) = diagnosis.causes[0], _extent(first)
    first_run = replace(edits.FirstRun.of(first), share=steps / first.recording.main.steps)
    pending = [(change, root) for change in edits.changes(root, diagnosis.code, first_run)]
    fixes: list[Fix] = []
    trials: dict[str, Report] = {}
    if pending:
        session.first_answer(report)
    while pending and len(fixes) < MOST_TRIALS and not session.stopping.is_set():
        change, aim = pending.pop(0)
        session.status(f"Trying {change.label}")
        session.publish(report)
        wanted = round(steps * change.longer)
        trial = run(
            WatchPlan(steps=wanted, skip_after=first.skip_after),
            max(_SHORTEST_BUDGET, 2 * seconds * change.longer),
            change,
        )
        after = diagnose_ranks(trial.ranks, is_final=False)
        fix = wording.as_fix(change, diagnosis.code)
        left = _judge(fix, trial, after, root, first, min(wanted, steps))
        if fix.outcome == "works" and change.sources and not first.program.loop:
            session.status(f"Running the script to its end, with {change.label}")
            _judge_ending(fix, ending(change), lambda: ending(Change()))
        fixes.append(fix)
        if trial.recording.main.steps and not endings.failures(trial):
            trials[change.label] = build(trial, after)
        if fix.outcome == "works":
            break
        if left and (left.mechanism, left.names[:1]) != (aim.mechanism, aim.names[:1]):
            following = edits.changes(
                left, after.code, replace(edits.FirstRun.of(trial), reruns_source=first_run.reruns_source)
            )
            is_new_holder = left.holder is not None and left.names[:1] != aim.names[:1]
            following = [each for each in following if is_new_holder or each.id not in change.id.split("+")]
            pending[:0] = [(change.then(each), left) for each in following]
    untried = [fix for fix in finding.fixes if not any(fix.id in tried.id.split("+") for tried in fixes)]
    finding.fixes = sorted(fixes + untried, key=lambda fix: ("works", "untested", "fails").index(fix.outcome))
    return trials


def _judge_ending(fix: Fix, edited: Watched, run_unedited: Callable[[], Watched]) -> None:
    if edited.record and edited.record.succeeded:
        return
    failed, before = endings.failures(edited), run_unedited()
    if failed and before.record and before.record.succeeded:
        fix.outcome, fix.detail = "fails", f"The growth stops, but the edited script then fails: {failed[0].headline}"
    else:
        fix.outcome = "untested"
        fix.detail += " The end of the script could not be reached here, with or without the edit."


def _extent(first: Watched) -> tuple[int, float]:
    """The steps that a trial repeats, and the time that they took."""
    start, *gauges = first.recording.main.gauges
    last = next((g for g in gauges if g.time - start.time > REPEATED_SECONDS and g.step >= _FEWEST_STEPS), gauges[-1])
    return last.step, last.time - start.time


def _judge(fix: Fix, trial: Watched, after: Diagnosis, root: Cause, first: Watched, steps: int) -> Cause | None:
    """Sets the fix's outcome, and returns what is left to mend."""
    taken = trial.recording.main.steps
    fix.facts |= {"growth": after.growth, "steps": taken}
    if failed := endings.failures(trial):
        fix.outcome = "fails" if failed[0].id == "user-error" or taken else "untested"
        fix.detail = f"The edited job failed: {failed[0].headline}"
        return None
    was, now = _resident(first, root, taken), _resident(trial, root, taken)
    had_gained = (root.held_bytes or 0) * taken / first.recording.main.steps
    if trial.is_blind or trial.stall or (taken < 0.9 * steps and had_gained < 4 * LEAST_LEAK):
        fix.detail = f"It got through only {plural(taken, 'step')}, too few to tell."
        return None
    if "lower-the-cap" in fix.id and any(
        root.cap and cause.cap == root.cap and cause.names == root.names for cause in after.causes
    ):
        fix.detail = "The cap is set somewhere that this edit did not reach."
        return None
    growing = [cause for cause in after.causes if not _has_levelled_lower(cause, root)]
    growing.sort(key=lambda cause: cause.mechanism == "heap-fragmentation")  # holes may go with what pins them
    if growing:
        fix.outcome, fix.detail = "fails", f"Not enough: {wording.what_is_left(growing[0])}"
        return growing[0]
    if after.growth == "undecided":
        fix.detail = f"It ran, and is undecided: {after.doubt}."
        return None
    # With a lower cap the trial is meant to stop short of where the first run was heading, and not of where it got.
    before = max(was.gain, root.ceiling_bytes or 0) if "lower-the-cap" in fix.id else was.gain
    keeps_holes = root.mechanism == "pinned-views" and now.gain > _MOST_KEPT_IN_HOLES * before
    expected = 2 * sum(cause.held_bytes or 0 for cause in after.causes if cause.projected)  # it is still filling
    if now.gain > LEAST_BOUNDED + expected and (now.shape == "rising" or keeps_holes):
        fix.outcome = "fails"
        fix.detail = f"Not enough: the objects are gone, and the process still grew by {format_bytes(now.gain)}."
        return Cause("heap-fragmentation", "leak", root.where, "")
    fix.outcome = "works"
    fix.detail = f"Over {plural(taken, 'step')} with the edit, " + wording.what_remains(after)
    if now.gain > max(LEAST_BOUNDED, 2 * sum(cause.ceiling_bytes or 0 for cause in after.causes)):
        fix.detail += f" The process still gained {format_bytes(now.gain)} before it levelled off."
    return None


def _has_levelled_lower(cause: Cause, root: Cause) -> bool:
    if cause.mechanism == "garbage-cycles":  # such as closed figures, until the next collection
        return (cause.held_bytes or 0) < LEAST_BOUNDED
    before = root.ceiling_bytes or root.held_bytes or 0
    most = min(before / 2, GiB) if cause.projected else before / 2
    return cause.growth == "bounded" and (cause.ceiling_bytes or before) <= most


def _resident(watched: Watched, root: Cause, steps: int) -> Trend:
    """Where the cause was, over the first `steps`. malloc may keep what Python has freed."""
    found = [Trend("flat")]
    for process in (each for rank in watched.ranks for each in processes(rank) if each.where == root.where):
        points = ((g.step, g.resident_bytes) for g in process.log.gauges if g.step * process.copies <= steps)
        found.append(trend(points, 8 * MiB, process.warm_up))
    return max(found, key=lambda each: each.gain)


def remedy_as_fix(name: str, before: Report, after: Report) -> Fix:
    """A remedy works if it ends a leak or halves the growth. A flat curve that is higher is no cure."""
    facts = {key: after.facts[key] for key in ("growth", "peak_total_bytes", "seconds")}
    fix = Fix(name, "untested", f"Set `{REMEDIES[name].label}`.", facts=facts)
    was, now = before.facts["peak_total_bytes"], after.facts["peak_total_bytes"]
    if (steps := after.facts["steps"] or 0) < before.facts["steps"]:
        failed = next((finding for finding in after.findings if "growth" not in finding.facts), None)
        fix.outcome = "fails" if failed else "untested"
        fix.detail = failed.headline if failed else f"It got through only {plural(steps, 'step')}."
        return fix
    growth, same_cause = after.facts["growth"], before.findings and after.findings
    ends_growth = growth in _BETTER_THAN.get(before.facts["growth"], ())
    fix.detail = {"leak": "Still leaks", "undecided": "Undecided"}.get(growth, growth.capitalize())
    if was is None or now is None:
        fix.outcome = "works" if ends_growth else "fails" if growth == "leak" else "untested"
        fix.detail += ". The totals cannot be compared without PSS."
        return fix
    is_larger = now > 1.1 * was
    fix.outcome = (
        "works"
        if growth in ("flat", "bounded")
        and not is_larger
        and (ends_growth or now < was - before.facts["gained_bytes"] / 2)
        else "fails"
    )
    if is_larger and growth != "leak":
        fix.detail += ", but larger"
    fix.detail += f": a peak of {format_bytes(now)} against {format_bytes(was)}."
    if fix.outcome == "works" and same_cause and before.findings[0].id == after.findings[0].id:
        fix.detail += " It limits the damage, and the cause is still there."
    return fix
