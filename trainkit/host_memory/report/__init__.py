"""The report on one run of a job.

Things that look like a leak in `top` and are not one, explained when they were seen.
"""

from dataclasses import replace
from typing import Any

from trainkit.exhibits import Note
from trainkit.host_memory.diagnosis import edits, from_outside
from trainkit.host_memory.diagnosis.process import MANY_ITEMS, Cause, Process
from trainkit.host_memory.diagnosis.runway import Runway, runway_of
from trainkit.host_memory.diagnosis.suspects import Suspect
from trainkit.host_memory.diagnosis.verdict import Diagnosis
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import HeapRecording
from trainkit.host_memory.report import curves, endings, wording
from trainkit.logs import crashes
from trainkit.report import Answer, Fix, Question, Report, Verdict
from trainkit.run.history import Placed, host_curves
from trainkit.run.samples import TreeSample
from trainkit.units import GiB, MiB, format_bytes, format_seconds, plural

_NOTICEABLE = 32 * MiB


def of_samples(placed: list[Placed]) -> dict[str, Note]:
    samples = [sample for _, sample in placed if sample.method == "pss"]
    if not samples:
        return {}
    notes = {}
    peak = max(samples, key=lambda sample: sample.summed_rss_bytes)
    if len(peak.processes) > 1 and peak.summed_rss_bytes >= 1.5 * peak.total_bytes:
        text = (
            f"Adding up RSS, as `top` invites, gives {format_bytes(peak.summed_rss_bytes)} for "
            f"{format_bytes(peak.total_bytes)} in use: it counts a shared page once for every process."
        )
        notes["summed-rss"] = Note(text, "Summed RSS is too high")
    if (mapped := max(map(_mapped, samples)) - _mapped(samples[0])) >= 2 * _NOTICEABLE:
        text = (
            f"RSS includes {format_bytes(mapped)} more of mapped files than at the start. Those pages are the "
            "disk cache, which the system takes back when it needs them."
        )
        notes["mapped-files"] = Note(text, "Mapped files are not a leak")
    return notes


def of_recording(recording: HeapRecording, diagnosis: Diagnosis) -> dict[str, Note]:
    main = Process(recording.main, recording)
    notes: dict[str, Note] = {}
    if diagnosis.growth != "flat" or diagnosis.no_holder or not main.log.gauges:
        return notes
    if main.live.fall >= _NOTICEABLE:
        holder = max(diagnosis.harmless, key=lambda suspect: suspect.grown_bytes, default=None)
        where = f" in `{holder.holder.label}`" if holder and holder.grown_bytes >= main.live.fall / 2 else ""
        text = f"{format_bytes(main.live.fall)} builds up{where} and is freed again. The low points do not rise."
        notes["sawtooth"] = Note(text, "A sawtooth is not a leak")
    residents = [gauge.resident_bytes for gauge in main.log.gauges]
    if "sawtooth" not in notes and (gain := min(residents[len(residents) // 2 :]) - residents[0]) >= _NOTICEABLE:
        text = (
            f"The main process took {format_bytes(gain)} early on and then no more to speak of. Optimizer state, "
            "lazy imports and the allocator's own pools all arrive in the first steps."
        )
        notes["warm-up"] = Note(text, "Warm-up is not a leak")
    if slow := [s for s in diagnosis.harmless if s.course == "steady" and s.added >= MANY_ITEMS and s.bytes_each]:
        notes["slow-growth"] = _slow_growth(max(slow, key=lambda suspect: suspect.rate * suspect.bytes_each))
    return notes


def _slow_growth(suspect: Suspect) -> Note:
    rate = suspect.rate * suspect.bytes_each
    text = (
        f"`{suspect.holder.label}` grows by {format_bytes(rate)} a step, which is "
        f"1 GiB after {float(f'{GiB / rate:.2g}'):,.0f} steps (modelled)."
    )
    return Note(text, "Too small to call a leak")


def _mapped(sample: TreeSample) -> int:
    return max((process.mapped_bytes or 0 for process in sample.processes), default=0)


# A plateau of one of these is something the user chose, and a fault only if it will not fit.
_DELIBERATE = ("growing-cache", "growing-collection", "filling-buffer", "unnamed-growth", "gpu-cache-growth")
_TOO_LARGE_FOR_A_WORKER = GiB  # each worker of each rank has a copy, which nobody chooses
_TOPIC = "Host memory"
_ANSWERS: dict[str, Answer] = {"healthy": "passed", "faulty": "failed", "inconclusive": "not checked"}
_MOST_FINDINGS = 5
_FROM_INSIDE = "Give `watch` the command, or the loader and the step, to name the holder."
_NO_PSS = (
    "This platform has no PSS, so the figures are RSS. A page that processes share is counted once for each, "
    "and shared memory, copy-on-access and fragmentation cannot be measured."
)


def build(watched: Watched, diagnosis: Diagnosis, ranks: int = 1) -> Report:
    """`ranks` is how many copies of the job will share a machine."""
    numbers = watched.rank_numbers
    watched = replace(watched, samples=[sample.with_ranks(numbers) for sample in watched.samples])
    if not diagnosis.no_holder:
        diagnosis = from_outside.where_unseen(diagnosis, watched)
    report = _on_memory(watched, replace(diagnosis, causes=diagnosis.causes[:_MOST_FINDINGS]), ranks)
    answer = _ANSWERS[report.verdict]
    report = endings.conclude(report, watched)
    return report.answering(_questions(report, answer, watched))


def _questions(report: Report, answer: Answer, watched: Watched) -> list[Question]:
    """`answer` is that of the memory alone."""
    recording = watched.recording
    endings_found = [finding for finding in report.findings if "growth" not in finding.facts]
    if any(finding.id in endings.CONSEQUENCES for finding in endings_found) and len(endings_found) < len(
        report.findings
    ):
        answer = "failed"
    if endings_found:
        is_stuck = endings_found[0].id == "stuck"
        rows = (
            [Question(_TOPIC, "not checked", "the job made no progress")]
            if is_stuck
            else crashes.questions_after(endings_found[0], _TOPIC)
        )
        return [*rows[:-1], Question(_TOPIC, "failed", "it keeps growing")] if answer == "failed" else rows
    has_ended = watched.record is not None and watched.record.succeeded
    if answer == "passed" and watched.is_blind:
        return [Question(_TOPIC, "not checked", "trainkit could not look inside the job")]
    if answer == "passed" and recording.start and recording.start.epoch_steps and not (recording.epochs or has_ended):
        return [Question(_TOPIC, "not checked", "it did not grow, but the end of an epoch was not reached")]
    steps = f" in {plural(recording.main.steps, 'step')}" if recording.main.steps else ""
    growth = {"leak": "it keeps growing", "bounded": "it grows up to a limit", "flat": f"no growth{steps} (measured)"}
    return [Question(_TOPIC, answer, growth.get(report.facts["growth"], "the run was too short to tell"))]


def so_far(watched: Watched) -> Report:
    """For the live view, which draws the memory itself."""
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
    if watched.samples and (watched.is_real or not memory):  # with its start-up, as the live view had it
        drawn = curves.by_seconds(watched.samples)
        memory = host_curves(drawn, "seconds", curves.epoch_marks(recording, watched.samples[0].time))
    limits = (recording.start and recording.start.limits) or watched.limits
    ceiling = _ceiling(diagnosis, ranks)
    fits = ceiling is None or ceiling < limits.usable_bytes
    end = runway_of(diagnosis, judged, seconds, limits, ranks) if growth in ("leak", "undecided") or not fits else None
    has_run_out = watched.record is not None and watched.record.ending == "memory-limit"
    summary = [
        _verdict_line(diagnosis, ceiling, None if fits else limits.usable_bytes),
        "" if has_run_out else str(end or ""),
        _time_watched(judged) if diagnosis.no_holder else _steps_watched(watched),
    ]
    report = Report("watch", _verdict(growth, causes, fits), " ".join(filter(None, summary)))
    report.findings = [wording.finding(cause, diagnosis.code, edits.FirstRun.of(watched), ranks) for cause in causes]
    notes = of_recording(recording, diagnosis) | of_samples(judged)
    stepping = [pair for pair in judged if pair[0] >= 1]  # workers come with the first step
    report.exhibits = [
        *memory,
        *curves.gpu(recording),
        *curves.counts(stepping, unit, marks),
        *(replace(note, folded=bool(causes)) for note in notes.values()),
    ]
    report.facts = _facts(watched, diagnosis, seconds, ceiling, end) | _peaks(drawn) | {"look_alikes": list(notes)}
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
        report.unknown["ceiling_bytes"] = "it had not levelled off when the run ended, and its limit is not in bytes"
    if report.facts["method"] is None:
        report.unknown["peak_total_bytes"] = "the job ended before its memory was read"
    elif report.facts["method"] != "pss":
        report.unknown["peak_total_bytes"] = "it needs PSS, which only Linux has"
        report.exhibits.append(Note(_NO_PSS, "Measured by RSS"))


def _verdict(growth: str, causes: list[Cause], fits: bool) -> Verdict:
    if growth == "leak" or not fits or any(cause.growth == "bounded" and _is_wasteful(cause) for cause in causes):
        return "faulty"
    return "inconclusive" if growth == "undecided" else "healthy"


def _is_wasteful(cause: Cause) -> bool:
    is_large = cause.where == "workers" and (cause.ceiling_bytes or 0) >= _TOO_LARGE_FOR_A_WORKER
    return cause.mechanism not in _DELIBERATE or is_large


def _ceiling(diagnosis: Diagnosis, ranks: int) -> float | None:
    causes = [cause for cause in diagnosis.causes if not cause.is_on_gpu]
    if diagnosis.growth != "bounded" or not causes or causes[0].total_ceiling_bytes is None:
        return None
    return ranks * sum((cause.total_ceiling_bytes or 0) * len(cause.ranks) for cause in causes)


def _verdict_line(diagnosis: Diagnosis, ceiling: float | None, too_little: int | None) -> str:
    growth = diagnosis.growth
    if not diagnosis.causes:
        return "Flat: memory does not grow." if growth == "flat" else f"Undecided: {diagnosis.doubt}."
    root = diagnosis.causes[0]
    rate = wording.pace(diagnosis.bytes_per_step, root.bytes_per_second)
    children = "child processes" if root.mechanism == "abandoned-workers" else "the workers"
    where = ("the main process" if root.where == "main" else children) + wording.of_ranks(root)
    pace = f"{rate} in {where}" if rate else f"in {where}"
    if growth == "leak":
        return f"Leak: {pace}." if rate else f"Leak {pace}."
    if growth == "undecided":
        longer = "`seconds`" if diagnosis.no_holder else "`epochs` or `seconds`"
        return f"Undecided: memory is growing, {pace}, and may yet level off. Watch for more {longer}."
    if ceiling is None:
        return f"Bounded: memory grows in {where}, up to a limit."
    line = f"Bounded: memory in {where} grows by up to {format_bytes(ceiling)}"
    return f"{line}." if too_little is None else f"{line}, and only {format_bytes(too_little)} is free."


def _counts(recording: HeapRecording) -> tuple[int, int]:
    """Its epochs, and those of its steps that were validation."""
    censuses = recording.main.censuses
    return recording.epochs[-1].number if recording.epochs else 0, censuses[-1].validation_steps if censuses else 0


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
    text += f", {format_seconds(watched.seconds)}"
    if watched.was_stopped:
        return f"{text}, until it was stopped."
    text += ", skipping the middle of long epochs" if watched.skip_after else ""
    if watched.time_was_up:
        text += ", until the time was up"
    return f"{text}." if epochs else f"{text}. No epoch ended, so what happens between epochs was not seen."


def _facts(
    watched: Watched, diagnosis: Diagnosis, seconds: float, ceiling: float | None, end: Runway | None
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
