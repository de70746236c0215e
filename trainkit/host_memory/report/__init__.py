"""Builds the report on one run of a job."""

from dataclasses import replace
from typing import Any

from trainkit.exhibits import Note
from trainkit.host_memory.diagnosis import from_outside
from trainkit.host_memory.diagnosis.growth import Cause
from trainkit.host_memory.diagnosis.verdict import Diagnosis, TimeLeft, time_left_of
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import HeapRecording
from trainkit.host_memory.report import curves, endings, notes, wording
from trainkit.logs import crashes
from trainkit.report import Fix, Question, Report, Verdict
from trainkit.run.history import Placed, host_curves
from trainkit.units import format_bytes, format_seconds, plural

_TOPIC = "Host memory"
_MOST_FINDINGS = 5
_FROM_INSIDE = "To find the variable that holds the memory, give `watch` your script, or your loader and step."
_NO_PSS = (
    "This system does not report how much memory processes share (PSS). So shared memory is counted once for each "
    "process, and copy-on-access and fragmentation cannot be measured."
)


def build(watched: Watched, diagnosis: Diagnosis, ranks: int = 1) -> Report:
    """`ranks` is how many copies of the job will share a machine."""
    numbers = watched.rank_numbers
    watched = replace(watched, samples=[sample.with_ranks(numbers) for sample in watched.samples])
    if not diagnosis.no_holder:
        diagnosis = from_outside.where_unseen(diagnosis, watched)
    report = _on_memory(watched, replace(diagnosis, causes=diagnosis.causes[:_MOST_FINDINGS]), ranks)
    report = endings.conclude(report, watched)
    return report.answering(_questions(report, watched, diagnosis))


def _questions(report: Report, watched: Watched, diagnosis: Diagnosis) -> list[Question]:
    """So far, the report's verdict is that on memory alone, without the way that the job ended."""
    recording, growth = watched.recording, report.facts["growth"]
    if failures := [finding for finding in report.findings if endings.is_failure(finding)]:
        rows = [] if failures[0].id == "stuck" else crashes.questions_after(failures[0], _TOPIC)
        if "stuck_seconds" in failures[0].facts:
            rows[-1:] = [Question(_TOPIC, "not checked", "the job made no progress")]
        has_run_out = len(failures) < len(report.findings) and any(f.id in endings.CONSEQUENCES for f in failures)
        has_failed = report.verdict == "faulty" or has_run_out
        return [*rows[:-1], Question(_TOPIC, "failed", wording.GROWTH["leak"])] if has_failed else rows
    if report.verdict != "healthy":
        return [Question(_TOPIC, "failed" if report.verdict == "faulty" else "not checked", wording.GROWTH[growth])]
    if reason := notes.why_not_checked(watched, diagnosis):
        return [Question(_TOPIC, "not checked", reason)]
    steps = recording.main.steps
    detail = f"no growth in {plural(steps, 'step')}" if growth == "flat" and steps else wording.GROWTH[growth]
    return [Question(_TOPIC, "passed", detail, notes.left_out(watched, diagnosis))]


def so_far(watched: Watched) -> Report:
    """A partial report for the live view, which draws the memory curve itself."""
    counts = curves.counts(curves.by_seconds(watched.samples_since_first_step), "seconds", [])
    findings = [endings.stuck(watched.stall)] if watched.stall and watched.stall.is_worth_saying else []
    return Report("watch", "inconclusive", "Still watching.", findings=findings, exhibits=[*counts])


def _on_memory(watched: Watched, diagnosis: Diagnosis, ranks: int) -> Report:
    recording, growth, causes = diagnosis.recording, diagnosis.growth, diagnosis.causes
    if diagnosis.no_holder:
        judged, unit, marks = curves.by_seconds(watched.samples_since_first_step), "seconds", []
        seconds = judged[-1][0] if judged else 0.0
    else:
        is_whole_job = not watched.program.command and [recording.pid] == [*watched.recordings]
        has_died = bool(watched.record and not watched.record.succeeded and not watched.is_real)
        judged, unit = curves.by_step(recording, watched.samples, is_whole_job, has_died), "steps"
        marks, seconds = curves.epoch_marks(recording), watched.seconds
    drawn, memory = judged, host_curves(judged, unit, marks)
    if watched.samples and (watched.is_real or not memory):  # include the start-up, as the live view did
        drawn = curves.by_seconds(watched.samples)
        memory = host_curves(drawn, "seconds", curves.epoch_marks(recording, watched.samples[0].time))
    limits = (recording.start and recording.start.limits) or watched.limits
    ceiling = _ceiling(diagnosis, ranks)
    fits = ceiling is None or ceiling < limits.usable_bytes
    may_run_out = (growth in ("leak", "undecided") or not fits) and not watched.skip_after  # skipping changes the rate
    end = time_left_of(diagnosis, judged, seconds, limits, ranks) if may_run_out else None
    has_run_out = watched.record is not None and watched.record.ending == "memory-limit"
    summary = [
        _verdict_line(diagnosis, ceiling, None if fits else limits.usable_bytes),
        "" if has_run_out else str(end or ""),
        _time_watched(judged) if diagnosis.no_holder else _steps_watched(watched),
    ]
    report = Report("watch", _verdict(growth, causes, fits), " ".join(filter(None, summary)))
    report.findings = [wording.finding(cause, diagnosis.code, watched, ranks) for cause in causes]
    look_alikes = notes.of_recording(recording, diagnosis) | notes.of_samples(judged)
    stepping = [pair for pair in judged if pair[0] >= 1]  # workers start with the first step
    report.exhibits = [
        *memory,
        *curves.gpu(recording),
        *curves.counts(stepping, unit, marks),
        *(replace(note, folded=bool(causes)) for note in look_alikes.values()),
    ]
    report.facts = _facts(watched, diagnosis, seconds, ceiling, end) | _peaks(drawn)
    report.facts["look_alikes"] = list(look_alikes)
    report.basis_of = {"seconds_left": "modelled"}
    if any(cause.projected for cause in causes) or ranks > 1:
        report.basis_of |= {"ceiling_bytes": "modelled", "ceiling_bytes_per_process": "modelled"}
    _note_unknowns(report, diagnosis)
    return report


def _note_unknowns(report: Report, diagnosis: Diagnosis) -> None:
    if diagnosis.no_holder:
        report.unknown["holder"] = diagnosis.no_holder
        for finding in report.findings:
            finding.fixes = [fix for fix in finding.fixes if fix.id != "narrow-it-down"]
            finding.fixes.append(Fix("watch-from-inside", summary=_FROM_INSIDE))
    elif diagnosis.growth == "bounded" and report.facts["ceiling_bytes"] is None:
        report.unknown["ceiling_bytes"] = (
            "the growth had not stopped when the run ended, and its limit is not a number of bytes"
        )
    if report.facts["method"] is None:
        report.unknown["peak_total_bytes"] = "the job ended before its memory was read"
    elif report.facts["method"] != "pss":
        report.unknown["peak_total_bytes"] = "it needs PSS, which only Linux has"
        report.exhibits.append(Note(_NO_PSS, "The totals are too high"))


def _verdict(growth: str, causes: list[Cause], fits: bool) -> Verdict:
    if growth == "leak" or not fits or any(cause.growth == "bounded" and cause.is_wasteful for cause in causes):
        return "faulty"
    return "inconclusive" if growth == "undecided" else "healthy"


def _ceiling(diagnosis: Diagnosis, ranks: int) -> float | None:
    causes = [cause for cause in diagnosis.causes if not cause.is_on_gpu]
    if diagnosis.growth != "bounded" or not causes or causes[0].total_ceiling_bytes is None:
        return None
    return ranks * sum((cause.total_ceiling_bytes or 0) * len(cause.ranks) for cause in causes)


def _verdict_line(diagnosis: Diagnosis, ceiling: float | None, too_little: int | None) -> str:
    """`too_little` is the free memory, if the ceiling is above it."""
    growth = diagnosis.growth
    if not diagnosis.causes:
        return "Memory does not grow." if growth == "flat" else f"There is no verdict, because {diagnosis.doubt}."
    root = diagnosis.causes[0]
    rate = wording.by_rate(diagnosis.bytes_per_step, root.bytes_per_second)
    children = "child processes" if root.mechanism == "abandoned-workers" else "the workers"
    where = ("the main process" if root.where == "main" else children) + wording.of_ranks(root)
    if growth == "leak":
        return f"Memory grows{rate} in {where}."
    if growth == "undecided":
        longer = "`seconds`" if diagnosis.no_holder else "`epochs` or `seconds`"
        return f"Memory grows{rate} in {where}, but the growth may stop. To find out, watch for more {longer}."
    line = f"Memory grows in {where}, up to a limit" + ("" if ceiling is None else f" of {format_bytes(ceiling)}")
    return f"{line}." if too_little is None else f"{line}. Only {format_bytes(too_little)} is free."


def _counts(recording: HeapRecording) -> tuple[int, int]:
    """The number of epochs, and the number of validation steps."""
    scans = recording.main.scans
    return recording.epochs[-1].number if recording.epochs else 0, scans[-1].validation_steps if scans else 0


def _time_watched(placed: list[Placed]) -> str:
    count = max((len(sample.processes) for _, sample in placed), default=0)
    return f"Watched {plural(count, 'process', 'processes')} for {format_seconds(placed[-1][0])}." if placed else ""


def _steps_watched(watched: Watched) -> str:
    recording, (epochs, validated) = watched.recording, _counts(watched.recording)
    if not recording.main.steps:
        return ""
    text = f"Watched {plural(recording.main.steps, 'step')}" + (" of training and validation" if validated else "")
    text += f" in {plural(epochs, 'epoch')}" if epochs else ""
    text += f" on {len(watched.ranks)} ranks" if len({rank.rank for rank in watched.ranks}) > 1 else ""
    text += f" ({format_seconds(watched.seconds)})"
    text += ", until it was stopped" if watched.was_stopped else ", until the time limit" if watched.time_was_up else ""
    if watched.ran_rare_code:
        return f"{text}. To find this, trainkit shortened the epochs and ran periodic code more often."
    if watched.skip_after:
        text += ". The middle of each long epoch was skipped"
    return f"{text}." if epochs or watched.succeeded else f"{text}. No epoch ended."


def _facts(
    watched: Watched, diagnosis: Diagnosis, seconds: float, ceiling: float | None, end: TimeLeft | None
) -> dict[str, Any]:
    root = next(iter(diagnosis.causes), None)
    has_steps = bool(watched.recordings)
    return {
        "growth": diagnosis.growth,
        "where": root and root.where,
        "holder": root.names[0] if root and root.names else None,
        "phase": root and root.phase,
        "bytes_per_step": round(diagnosis.bytes_per_step) or None,
        "bytes_per_second": round(diagnosis.bytes_per_second(seconds)) or None,
        "ceiling_bytes": wording.whole(ceiling),
        "runs_out": end.resource if end else None,
        "seconds_left": wording.whole(end.seconds) if end else None,
        "steps": watched.recording.main.steps if has_steps else None,
        "epochs": _counts(watched.recording)[0] if has_steps else None,
        "seconds": round(seconds, 3),
        "processes": list(dict.fromkeys(process.label for sample in watched.samples for process in sample.processes)),
    }


def _peaks(placed: list[Placed]) -> dict[str, Any]:
    samples = [sample for _, sample in placed]
    has_pss = bool(samples) and samples[0].method == "pss"
    peak = max((sample.total_bytes for sample in samples), default=0)
    return {
        "method": samples[0].method if samples else None,
        "peak_total_bytes": peak if has_pss else None,
        "gained_bytes": peak - samples[0].total_bytes if has_pss else None,
        "peak_shared_bytes": max(sample.shared_bytes or 0 for sample in samples) if has_pss else None,
        "peak_summed_rss_bytes": max((sample.summed_rss_bytes for sample in samples), default=None),
    }
