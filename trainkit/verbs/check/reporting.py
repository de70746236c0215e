"""Puts the findings and the attempted fixes into a report."""

from copy import deepcopy
from dataclasses import asdict

from trainkit.messages import crashes
from trainkit.report import Finding, Fix, Outcome, Report
from trainkit.report.exhibits import Listing, Note, Table, Tone
from trainkit.units import format_bytes, format_seconds, plural
from trainkit.verbs.check import diagnosis
from trainkit.verbs.check.comparison import FULL_PRECISION
from trainkit.verbs.check.edits import edit_for
from trainkit.verbs.check.evidence import Evidence, format_error
from trainkit.verbs.check.firings import firing_picture
from trainkit.verbs.check.switches import AS_WRITTEN, STATIC_GRAPH, Attempt

_OUTPUT_CHARACTERS = 4000
_PICTURED = ("ddp-ready-twice", "ddp-unused-params", "checkpoint-no-grad", "ddp-static-graph-changed")
_WORDS: dict[Outcome, str] = {
    "works": "works",
    "fails": "fails",
    "wrong-gradients": "wrong gradients",
    "untested": "untested",
}
_TONES: dict[Outcome, Tone] = {"works": "good", "fails": "bad", "wrong-gradients": "warn", "untested": "quiet"}


def build(evidence: Evidence, faults: list[Finding], attempts: list[Attempt], run_fixes: bool = True) -> Report:
    """A new report each time, since earlier ones are on screen while the fixes are still being tried."""
    faults = deepcopy(faults)
    report = Report("check", "inconclusive", "", "modelled" if evidence.predicted else "measured")
    report.findings = faults + diagnosis.advice(evidence)
    _add_facts(report, evidence)
    tried = [attempt for attempt in attempts if attempt.switch != AS_WRITTEN]
    if faults:
        root = faults[0]
        report.verdict = "inconclusive" if root.id in diagnosis.INCOMPLETE else crashes.verdict_for(faults)
        report.summary = _fault_summary(evidence, root, tried)
        if root.id in _PICTURED and (picture := firing_picture(evidence, root.names)):
            root.exhibits.insert(0, picture)
        if tried and run_fixes:
            root.exhibits.append(_table(_ranked(tried), evidence.trial.plan.steps))
        root.fixes = _fixes(evidence, tried, root.fixes, run_fixes)
    else:
        _conclude_without_fault(report, evidence, attempts)
    notes = [
        note for trial in (evidence.trial, evidence.reference) if trial for log in trial.logs for note in log.notes
    ]
    if notes:
        report.facts["notes"] = list(dict.fromkeys(notes))
        report.exhibits.append(Note(" ".join(report.facts["notes"]), "How it was run"))
    if output := evidence.trial.record.ranks[0].output.strip():
        report.exhibits.append(Listing(output[-_OUTPUT_CHARACTERS:], "Output of rank 0", folded=True))
    return report


def _add_facts(report: Report, evidence: Evidence) -> None:
    trial, setup, comparison = evidence.trial, evidence.trial.setup, evidence.comparison
    report.facts = {"ranks": len(trial.logs), "steps": trial.steps_done, "fake_tensors": evidence.predicted}
    if setup:
        report.facts |= {"parameters": setup.parameter_count, "ddp": asdict(setup.settings)}
        report.facts["checkpoints"] = sum(not region.in_backward for region in evidence.trace.regions.values())
    if setup and not evidence.predicted:
        report.facts |= {"device": setup.device, "backend": setup.backend}
    if comparison and comparison.steps:
        report.facts |= {"gradient_error": comparison.largest_error, "tolerance": comparison.tolerance}


def _where(evidence: Evidence) -> str:
    setup, ranks = evidence.trial.setup, plural(len(evidence.trial.logs), "rank")
    return f"{ranks} ({setup.backend} on {'CPU' if setup.device == 'cpu' else 'CUDA'})" if setup else ranks


def _fault_summary(evidence: Evidence, root: Finding, attempts: list[Attempt]) -> str:
    if evidence.predicted:
        return "Examined on fake tensors. Gradients were not compared, and fixes were not run."
    if root.id in diagnosis.INCOMPLETE:
        return "The check could not be completed."
    if diagnosis.fails_anyway(evidence):
        return "The code fails without DDP or checkpointing too, so neither is the cause."
    summary = f"Run on {_where(evidence)}."
    if working := _ranked([attempt for attempt in attempts if attempt.outcome == "works"]):
        return f"{summary} The least invasive fix that works is `{working[0].switch.id}`."
    if attempts and all(attempt.outcome != "untested" for attempt in attempts):
        return f"{summary} No switch helps, so the code has to change."
    return summary


def _conclude_without_fault(report: Report, evidence: Evidence, attempts: list[Attempt]) -> None:
    if doubt := _doubt(evidence):
        report.summary = f"No verdict: {doubt}."
        report.facts["gradients_match"], report.unknown["gradients_match"] = None, doubt
        return
    assert evidence.comparison is not None
    report.verdict, report.facts["gradients_match"] = "healthy", True
    report.summary = (
        f"On {_where(evidence)}, every gradient matched plain autograd in each of "
        f"{plural(evidence.trial.steps_done, 'step')}."
    )
    if attempts and attempts[0].accumulation != "untested":
        report.facts["accumulation"] = outcome = attempts[0].accumulation
        report.summary += {
            "works": " Accumulation with `no_sync()` works too.",
            "fails": " Accumulating gradients with `no_sync()` would fail, though.",
            "wrong-gradients": " Accumulating with `no_sync()` would give wrong gradients, though.",
        }[outcome]
    if picture := firing_picture(evidence, []):
        picture.folded = not any(region.kind == "reentrant" for region in evidence.trial.regions()) and bool(attempts)
        report.exhibits.append(picture)


def _doubt(evidence: Evidence) -> str:
    """Why the absence of a fault is no clean bill of health."""
    trial, reference, comparison = evidence.trial, evidence.reference, evidence.comparison
    if not reference or not comparison:
        if evidence.crash:
            return f"on fake tensors it raised {_brief(evidence)}"
        return "the trace on fake tensors shows no fault, but gradients can only be compared on real ones"
    if not trial.complete:
        return "the check was stopped before it had finished"
    if not reference.complete:
        raised = (
            f"raised `{reference.failure[1].type}: {reference.failure[1].message:.150}`" if reference.failure else ""
        )
        return f"the ranks agree with each other, but the run without DDP or checkpointing {raised or 'did not finish'}"
    if comparison.differs:
        error = format_error(comparison.largest_error)
        return f"gradients differ from plain autograd's by up to {error}, which could be rounding or a fault"
    unrestored = next((region.unrestored for region in trial.regions() if region.unrestored), "")
    if unrestored and comparison.largest_error > FULL_PRECISION:
        return f"a checkpoint draws from {unrestored}, and at this precision rounding could hide the harm"
    return comparison.doubt


def _brief(evidence: Evidence) -> str:
    crash = evidence.crash
    assert crash is not None
    line = next((f" at {frame.file}, line {frame.line}" for frame in reversed(crash.frames) if frame.is_user), "")
    return f"`{crash.type}: {crash.message.strip().partition(chr(10))[0]:.150}`{line}"


def _ranked(attempts: list[Attempt]) -> list[Attempt]:
    order: list[Outcome] = ["works", "untested", "wrong-gradients", "fails"]
    return sorted(attempts, key=lambda attempt: (order.index(attempt.outcome), attempt.switch == STATIC_GRAPH))


def _fixes(evidence: Evidence, attempts: list[Attempt], restructurings: list[Fix], run_fixes: bool) -> list[Fix]:
    setup = evidence.trial.setup
    regions = [region for trial in (evidence.trial, evidence.reference) if trial for region in trial.regions()]
    fixes = []
    for attempt in _ranked(attempts):
        fix = Fix(attempt.switch.id, attempt.outcome, attempt.switch.summary, _detail(attempt))
        if setup and (attempt.outcome == "works" or not run_fixes):
            fix.edit = edit_for(attempt.switch, setup, regions)
        fix.facts = {
            "steps": attempt.steps,
            "accumulation": attempt.accumulation,
            "step_seconds": attempt.step_seconds,
            "activation_bytes": attempt.activation_bytes,
        }
        fixes.append(fix)
    leading = [fix for fix in fixes if fix.outcome == "works" or not run_fixes]
    if any(fix.id not in ("static-graph", "no-checkpoint", "find-unused-on") for fix in leading):
        return fixes  # a cure, where those three only work around the cause
    return leading + restructurings + [fix for fix in fixes if fix not in leading]


def _detail(attempt: Attempt) -> str:
    if attempt.outcome != "works":
        return f"{attempt.seen[0].upper()}{attempt.seen[1:]}."
    accumulation = {
        "works": ", and with `no_sync()`",
        "fails": ", but it fails with `no_sync()`",
        "wrong-gradients": ", but not with `no_sync()`",
    }.get(attempt.accumulation, "")
    return f"Gradients match for {plural(attempt.steps or 0, 'step')}{accumulation}."


def _table(attempts: list[Attempt], steps: int) -> Table:
    rows = []
    for attempt in attempts:
        works = attempt.outcome == "works"
        rows.append(
            [
                f"`{attempt.switch.id}`",
                _WORDS[attempt.outcome] + ("" if works else f" ({attempt.seen})"),
                "" if attempt.steps is None else f"{attempt.steps} of {steps}",
                _WORDS[attempt.accumulation] if works else "",
                format_bytes(attempt.activation_bytes) if works else "",
                format_seconds(attempt.step_seconds) if works else "",
            ]
        )
    return Table(
        "Fixes tried on the unmodified model",
        ["Fix", "Outcome", "Steps", "With no_sync()", "Activations", "Step time"],
        rows,
        "measured",
        tones=[_TONES[attempt.outcome] for attempt in attempts],
        caption="Activations are the tensors that one rank holds between forward and backward.",
    )
