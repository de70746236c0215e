"""Builds `check`'s report from the findings and the fixes that were tried."""

from collections import Counter
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from trainkit.alone import LOOP
from trainkit.errors import first_line
from trainkit.exhibits import Color, Lane, Lanes, Listing, Note, Span, Table, Tone
from trainkit.gradients import diagnosis
from trainkit.gradients.diagnosis import loop_causes, rank_causes
from trainkit.gradients.diagnosis.comparison import FULL_PRECISION
from trainkit.gradients.diagnosis.evidence import Evidence, format_error
from trainkit.gradients.edits import edit_for, sources_of
from trainkit.gradients.records import Plan
from trainkit.gradients.switches import STATIC_GRAPH, WORKAROUNDS, Attempt, likely_fixes
from trainkit.gradients.trial import Trial
from trainkit.logs import crashes
from trainkit.logs.missing import MISSING
from trainkit.report import Finding, Fix, Outcome, Question, Report
from trainkit.report.patches import with_patch
from trainkit.units import format_bytes, format_seconds, plural

TENSORS_ON_THE_CPU = "tensors left on the CPU"  # `fit` looks for them
MOST_LANES = 10
_LONGEST_LABEL = 44
_UNUSED, _MAIN, _INNER, _AGAIN = "marked ready as unused", "ready", "ready, in an inner backward", "ready again"
_COLORS: dict[str, Color] = {_UNUSED: "grey", _MAIN: "blue", _INNER: "teal", _AGAIN: "red"}
_OUTPUT_CHARACTERS = 4000
_PICTURED = ("ddp-ready-twice", "ddp-unused-params", "checkpoint-no-grad", "ddp-static-graph-changed")
# In the order in which fixes are listed.
_TONES: dict[Outcome, Tone] = {"works": "good", "untested": "quiet", "wrong-gradients": "warn", "fails": "bad"}


def build_report(evidence: Evidence, faults: list[Finding], attempts: list[Attempt] | None = None) -> Report:
    """Without `attempts`, the likely fixes are suggested untested.

    It copies the findings, since earlier reports are on screen while the fixes are still being tried.
    """
    trial, faults = evidence.trial, deepcopy(faults)
    report = Report("check", "inconclusive", "", "modelled" if evidence.predicted else "measured")
    report.findings, report.facts = faults + diagnosis.advice(evidence), _facts(evidence)
    if faults:
        _describe_fault(report, evidence, faults[0], attempts)
    elif doubt := _doubt(evidence):
        report.summary = f"No verdict: {doubt}."
        report.facts["gradients_match"], report.unknown["gradients_match"] = None, doubt
    else:
        _describe_match(report, evidence, attempts or [])
    notes = ["The script does not use DDP, so trainkit wrapped its model in DDP."] if trial.plan.wraps_models else []
    notes += [note for each in evidence.trials for log in each.logs for note in log.notes]
    if faults and trial.has_skipped:
        notes.append("The middle of a long epoch was skipped, so in the real job this comes at a later step.")
    if notes := [*notes, *filter(None, [rank_causes.scaled_at_a_collective(evidence)])]:
        report.facts["notes"] = list(dict.fromkeys(notes))
        report.exhibits.append(Note(" ".join(report.facts["notes"]), "How it was run"))
    if output := trial.record.ranks[0].output.strip():
        report.exhibits.append(Listing(output[-_OUTPUT_CHARACTERS:], "Output of rank 0", folded=True))
    return report.answering(_questions(evidence, faults))


def _facts(evidence: Evidence) -> dict[str, Any]:
    trial, setup, comparison = evidence.trial, evidence.trial.setup, evidence.comparison
    facts: dict[str, Any] = {
        "ranks": len(trial.logs),
        "steps": min(trial.steps_done, trial.plan.steps),
        "steps_followed": trial.steps_done,
        "fake_tensors": evidence.predicted,
    }
    if setup:
        facts |= {"parameters": setup.parameter_count, "ddp": setup.keywords | asdict(setup.flags)}
        facts["checkpoints"] = sum(not region.in_backward for region in evidence.trace.regions.values())
    if setup and not evidence.predicted:
        facts |= {"device": setup.device, "backend": setup.backend}
    if comparison and comparison.steps:
        facts |= {"gradient_error": comparison.largest_error, "tolerance": comparison.tolerance}
    return facts


def _describe_fault(report: Report, evidence: Evidence, root: Finding, attempts: list[Attempt] | None) -> None:
    trial, were_run = evidence.trial, attempts is not None
    ranked = sorted(
        likely_fixes(evidence, root) if attempts is None else attempts,
        key=lambda attempt: ([*_TONES].index(attempt.outcome), attempt.switch == STATIC_GRAPH),
    )
    # An error before any model was called says nothing of the model.
    failed_to_load = not (trial.loaded or evidence.predicted or trial.unobserved or root.facts.get("route"))
    report.facts["failed_to_load"] = failed_to_load
    if trial.failure and not trial.plan.wraps_models:
        report.facts["stopped_in_step"] = trial.steps_done + 1
    report.findings += [each.later_error for each in ranked if each.later_error and each.outcome == "works"][:1]
    report.summary = _fault_summary(evidence, root, ranked, failed_to_load)
    if root.id in _PICTURED and (picture := hook_call_picture(evidence, root.names)):
        root.exhibits.insert(0, picture)
    if attempts:
        root.exhibits.append(_table(ranked, trial.plan))
    fixes = [_fix(evidence, attempt, were_run) for attempt in ranked]
    leading = [fix for fix in fixes if fix.outcome == "works" or not were_run]
    # The advice to change the code is kept unless a setting removes the cause.
    restructurings = [] if {fix.id for fix in leading} - {switch.id for switch in WORKAROUNDS} else root.fixes
    root.fixes = leading + restructurings + fixes[len(leading) :]


def _fault_summary(evidence: Evidence, root: Finding, attempts: list[Attempt], failed_to_load: bool) -> str:
    if diagnosis.depends_on_the_guess(evidence, root):
        return "This may come from what trainkit made up, so it is not counted as a fault of the model."
    if root.id == MISSING:
        return f"{root.headline}."
    if root.id in loop_causes.IDS:
        return "The training loop has a mistake."
    if evidence.predicted:
        return "Examined on fake tensors. Gradients were not compared, and fixes were not run."
    if evidence.trial.unobserved:
        return f"trainkit could only read the job's output, because {evidence.trial.unobserved}. No fix was run."
    if diagnosis.is_a_limit(root):
        return "The check could not be completed."
    if failed_to_load:
        return "The job failed before it called a model."
    if diagnosis.fails_anyway(evidence):
        return "The code fails without DDP or checkpointing too, so neither is the cause."
    if not evidence.trial.has_ranks:
        return "It failed before it had a second rank, so DDP is not the cause."
    summary = f"Run on {_where(evidence.trial)}."
    if attempts and attempts[0].outcome == "works":
        return f"{summary} The smallest fix that works is `{attempts[0].switch.id}`."
    if attempts and all(attempt.outcome != "untested" for attempt in attempts):
        return f"{summary} No setting fixes it, so the code has to change."
    return summary


def _where(trial: Trial) -> str:
    ranks, setup = plural(len(trial.logs), "rank"), trial.setup
    if not setup:
        return ranks
    keywords = f"`find_unused_parameters={setup.flags.find_unused_parameters}`"
    keywords += ", `static_graph=True`" if setup.flags.static_graph else ""
    keywords += "" if setup.flags.sync_buffers else f", `{setup.buffer_keyword}=False`"
    wrapped = ", wrapped in DDP by check" if trial.plan.wraps_models else ""
    return f"{ranks} ({setup.backend} on {'CPU' if setup.device == 'cpu' else 'CUDA'}){wrapped}, with {keywords}"


def _describe_match(report: Report, evidence: Evidence, attempts: list[Attempt]) -> None:
    """`attempts` are the other loops that were tried, and the first is gradient accumulation."""
    assert evidence.comparison is not None
    steps = plural(evidence.comparison.steps, "step")
    report.summary = f"On {_where(evidence.trial)}, every gradient was correct for {steps}."
    report.facts["gradients_match"] = True
    if breaking := [attempt for attempt in attempts[1:] if attempt.outcome in ("fails", "wrong-gradients")]:
        report.facts["breaks_with"] = dict(breaking[0].switch.changes.ddp)
        report.summary += (
            f" It fails with `find_unused_parameters=True` ({breaking[0].seen}). The transformers Trainer sets that "
            "for a peft model. To test your real DDP settings, run `check` on your whole script."
        )
    if attempts and attempts[0].accumulation != "untested":
        report.facts["accumulation"] = outcome = attempts[0].accumulation
        report.summary += {
            "works": " Accumulation with `no_sync()` works too.",
            "fails": " Accumulating gradients with `no_sync()` would fail, though.",
            "wrong-gradients": " Accumulating with `no_sync()` would give wrong gradients, though.",
        }[outcome]
    if picture := hook_call_picture(evidence, []):
        picture.folded = not any(region.kind == "reentrant" for region in evidence.trial.regions()) and bool(attempts)
        report.exhibits.append(picture)


def _doubt(evidence: Evidence) -> str:
    """Why the job cannot be called healthy, although no fault was found."""
    trial, comparison = evidence.trial, evidence.comparison
    if evidence.predicted:
        if crash := trial.crash:
            line = next((f" at {each.file}, line {each.line}" for each in reversed(crash.frames) if each.is_user), "")
            return f"on fake tensors it raised `{crash.type}: {first_line(crash.message):.150}`{line}"
        return "the trace on fake tensors shows no fault, but gradients can only be compared on real ones"
    if trial.unobserved:
        return f"{evidence.trial.unobserved}. Its output showed no error, and nothing else could be checked"
    if trial.record.ending != "exited" and not trial.complete:
        return "the check was stopped before it had finished"
    if trial.stalled:
        return "it waits in `init_process_group` for ranks that were never started. Give the command that starts all"
    if any(log.alone for log in trial.logs):
        return "it trains in a single process, where DDP has nothing to do. Give it at least two"
    if not trial.complete or not comparison:
        return "it ended without an optimizer step, so there was nothing to check"
    if trial.unsettled:
        return trial.unsettled
    if trial.not_compared:
        return f"gradients were not compared with a reference, since {trial.not_compared}"
    if not comparison.steps and not comparison.doubt:
        is_late = trial.record.ending == "timeout"
        return "it reached trainkit's time limit" if is_late else "no step could be compared with the reference"
    if comparison.differs:
        error = format_error(comparison.largest_error)
        return f"gradients differ from those without DDP by up to {error}, which could be rounding or a fault"
    unrestored = next((region.unrestored for region in trial.regions() if region.unrestored), "")
    if unrestored and comparison.largest_error > FULL_PRECISION:
        return f"a checkpoint uses {unrestored}, and at this precision rounding could hide a wrong gradient"
    return comparison.doubt


def _fix(evidence: Evidence, attempt: Attempt, was_run: bool) -> Fix:
    detail = f"{attempt.seen[0].upper()}{attempt.seen[1:]}."
    if attempt.outcome == "works":
        accumulation = {
            "works": ", and also with gradient accumulation",
            "fails": ", but gradient accumulation with `no_sync()` fails",
            "wrong-gradients": ", but not with gradient accumulation under `no_sync()`",
        }.get(attempt.accumulation, "")
        detail = f"The gradients were correct for {plural(attempt.steps or 0, 'step')}{accumulation}."
    facts = {key: vars(attempt)[key] for key in ("steps", "accumulation", "step_seconds", "activation_bytes")}
    fix = Fix(attempt.switch.id, attempt.outcome, attempt.switch.summary, detail, facts=facts)
    if was_run and attempt.outcome != "works":
        return fix
    edit = edit_for(attempt.switch.changes, evidence)
    fix.summary, fix.edit = " ".join([*edit.instructions, fix.summary]), "\n".join(edit.snippets)
    return with_patch(fix, sources_of(evidence), edit.sources if attempt.is_patched or not was_run else {})


def _table(attempts: list[Attempt], plan: Plan) -> Table:
    rows = []
    for attempt in attempts:
        works = attempt.outcome == "works"
        rows.append(
            [
                f"`{attempt.switch.id}`",
                attempt.outcome.replace("-", " ") + ("" if works else f" ({attempt.seen})"),
                "" if attempt.steps is None else f"{attempt.steps} of {max(attempt.steps, plan.steps)}",
                attempt.accumulation.replace("-", " ") if works else "",
                format_bytes(attempt.activation_bytes) if works else "",
                format_seconds(attempt.step_seconds) if works else "",
            ]
        )
    columns = ["Fix", "Outcome", "Steps", "With no_sync()", "Activations", "Step time"]
    caption = "Activations are the tensors that one rank holds between forward and backward."
    if not any(attempt.activation_bytes for attempt in attempts):  # only the built-in script can be measured so
        columns, *rows = ([*row[:3], row[-1]] for row in (columns, *rows))
        caption = ""
    tones = [_TONES[attempt.outcome] for attempt in attempts]
    return Table("Fixes that were tested", columns, rows, "measured", tones=tones, caption=caption)


def _questions(evidence: Evidence, faults: list[Finding]) -> list[Question]:
    trial = evidence.trial
    gradients = "Gradients" + (f" on {len(trial.logs)} ranks" if trial.has_ranks else "")
    has_loop = not trial.is_built_in
    topics = [gradients, *[LOOP] * has_loop]
    if faults and diagnosis.depends_on_the_guess(evidence, faults[0]):
        return [Question(gradients, "not checked", "what was seen may come from the made-up input")]
    of_ddp = [each for each in faults if diagnosis.is_about_ddp(each)]
    mistakes = [each for each in faults if each.id in loop_causes.IDS]
    errors = [each for each in faults if diagnosis.is_an_error(each)]
    if errors and not of_ddp and errors[0].id == "memory-limit":
        rows = [Question(topic, "not checked", "the job reached its memory limit") for topic in topics]
    elif errors and not of_ddp:
        rows = crashes.questions_after(errors[0], *topics)
    else:
        rows = [Question(gradients, "failed", "see above") if of_ddp else _gradients_row(evidence, gradients)]
        rows += [_loop_row(evidence)] * has_loop
        if any(log.stream_ended_early for log in trial.logs) and not trial.plan.wraps_models:
            rows += [Question("Equal steps on all ranks", "not checked", "the stream is too long to read to its end")]
    return [*(row for row in rows if row.topic != LOOP), Question(LOOP, "failed", "see above")] if mistakes else rows


def _gradients_row(evidence: Evidence, topic: str) -> Question:
    if (doubt := _doubt(evidence)) or evidence.comparison is None:
        return Question(topic, "not checked", doubt)
    detail = f"correct for {plural(evidence.comparison.steps, 'step')}, within {100 * evidence.comparison.tolerance:g}%"
    return Question(topic, "passed", detail, _left_out(evidence) if evidence.trial.is_built_in else [])


def _loop_row(evidence: Evidence) -> Question:
    trial = evidence.trial
    if trial.failure or trial.mismatch or trial.stalled:
        how = "crashed" if trial.failure else "stopped"
        return Question(LOOP, "not checked", f"the job {how} in step {trial.steps_done + 1}")
    if trial.unconfirmed:
        error = f"`{trial.unconfirmed.type}: {first_line(trial.unconfirmed.message)}`"
        return Question(LOOP, "not checked", f"it raised {error}, perhaps because trainkit skipped batches")
    if not trial.complete or not (trial.record.succeeded or any(log.done for log in trial.logs)):
        reason = next((log.cut_off for log in trial.logs if log.cut_off), "it did not run far enough")
        return Question(LOOP, "not checked", reason)
    reached = ""
    if trial.record.succeeded:
        reached = ", to the end of the script"
    elif any(log.joined for log in trial.logs):
        reached = ", under `Join` to the end of the first epoch"
    elif any(log.epoch_ended for log in trial.logs):
        reached = ", through the end of an epoch" + ", skipping some batches" * trial.has_skipped
    return Question(LOOP, "passed", plural(trial.steps_done, "step") + reached, _left_out(evidence))


def _left_out(evidence: Evidence) -> list[str]:
    """What a healthy report of this job says nothing about."""
    trial, setup, chosen = evidence.trial, evidence.trial.setup, evidence.chosen
    if setup is None:
        return []
    # A plain script asks for CUDA if it is meant for a GPU. A framework takes a GPU whenever there is one.
    is_for_gpus = setup.wrapper not in ("user", "script") or trial.logs[0].asked_for_cuda
    has_more = not (trial.is_built_in or trial.record.succeeded)
    has_sampler = any(log.loader and log.loader.is_split for log in trial.logs)
    applies = {
        "your own data, loss and training loop": chosen,
        "your constructor's arguments": chosen and chosen.has_guessed_arguments,
        "your own training loop": trial.is_built_in and not chosen,
        "later steps, and the code after the training loop": has_more,
        "the end of an epoch": has_more and not any(log.epoch_ended or log.joined for log in trial.logs),
        "the batches that were skipped": trial.record.succeeded and trial.has_skipped,
        "numerical errors on a GPU, such as a float16 overflow": setup.device == "cpu",
        TENSORS_ON_THE_CPU: setup.device == "cpu" and is_for_gpus,
        "whether the ranks read different samples": not (setup.is_wrapped_by_check or has_sampler),
    }
    told = dict.fromkeys(part for log in trial.logs for part in log.left_out)
    return [*(part for part, is_left_out in applies.items() if is_left_out), *told]


def hook_call_picture(evidence: Evidence, blamed: list[str]) -> Lanes | None:
    """A row for each parameter, with a dot for each time that its gradient reached DDP.

    It shows the step that went wrong, on the rank that raised or was left waiting. Otherwise it shows the first step.
    """
    trace, flags = evidence.trace, evidence.flags
    if not trace.hook_calls:
        return None
    by_interest = dict.fromkeys([*blamed[: MOST_LANES // 2], *trace.hook_call_counts(), *evidence.trainable])
    shown = list(by_interest)[:MOST_LANES]
    spans: dict[str, list[Span]] = {name: [] for name in evidence.trainable if name in shown}
    seen: Counter[str] = Counter()
    if flags.find_unused_parameters and not flags.static_graph:
        for name in trace.unreachable:
            seen[name] += 1
            spans.get(name, []).append(Span(0, 0, _UNUSED))
    for order, (name, region) in enumerate(trace.hook_calls, start=1):
        again = seen[name] and not flags.static_graph
        spans.get(name, []).append(Span(order, 0, _AGAIN if again else _MAIN if region is None else _INNER))
        seen[name] += 1
    kinds = {span.kind for lane in spans.values() for span in lane}
    caption = "DDP expects one dot in each row."
    if flags.static_graph:
        caption = "With `static_graph`, DDP waits for as many hook calls as it saw in the first step."
    if evidence.trial.says("ready only once"):
        caption += " The backward pass failed at the red dot."
    if len(evidence.trainable) > len(spans):
        caption += f" {len(spans)} of {len(evidence.trainable):,} trainable parameters are shown."
    labels = (name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :] for name in spans)
    return Lanes(
        f"Gradient hook calls in step {evidence.step + 1}",
        list(map(Lane, labels, spans.values())),
        {kind: color for kind, color in _COLORS.items() if kind in kinds},
        "modelled" if evidence.predicted else "measured",
        x_label="order in the backward pass",
        unit="count",
        dots=True,
        caption=caption,
    )
