"""The report on one run of a job."""

from dataclasses import replace
from typing import Any

from trainkit.meters.samples import HostLimits
from trainkit.observers.heap.records import Recording
from trainkit.report import Report, Verdict
from trainkit.units import GiB, MiB, format_bytes, format_seconds, plural
from trainkit.verbs.watch.diagnosis import edits, from_outside
from trainkit.verbs.watch.diagnosis.cause import Cause
from trainkit.verbs.watch.diagnosis.process import processes
from trainkit.verbs.watch.diagnosis.trend import trend
from trainkit.verbs.watch.diagnosis.verdict import FEWEST_STEPS, Diagnosis
from trainkit.verbs.watch.following import Watched
from trainkit.verbs.watch.reporting import curves, endings, look_alikes, outside_report, wording
from trainkit.verbs.watch.reporting.runway import Rates, Runway, runway
from trainkit.verbs.watch.samples import with_ranks

# A plateau of one of these is something the user chose, and a fault only if it will not fit.
_DELIBERATE = ("growing-cache", "growing-collection", "filling-buffer", "unnamed-growth", "gpu-cache-growth")
_TOO_LARGE_FOR_A_WORKER = GiB  # each worker of each rank has a copy, which nobody chooses
_LEAST_UNSEEN = 64 * MiB  # of growth that shows from outside, to doubt the observers
_START_UP_SECONDS = 20.0  # importing torch and building a model look like a leak
_MOST_FINDINGS = 5


def build(watched: Watched, diagnosis: Diagnosis, ranks: int = 1) -> Report:
    """`ranks` is how many copies of the job will share a machine."""
    numbers = {pid: recording.rank for pid, recording in watched.recordings.items() if recording.rank is not None}
    watched = replace(watched, samples=[with_ranks(sample, numbers) for sample in watched.samples])
    is_seen = watched.has_own_loop or diagnosis.recording.main.steps >= FEWEST_STEPS
    if is_seen:
        report = _from_inside(watched, diagnosis, ranks)
    else:
        report = _from_outside(watched)
        _explain_unseen(report, watched)
    if is_seen and not watched.has_own_loop and not diagnosis.causes and (unseen := _unseen_growth(watched)):
        report = unseen
    if watched.is_real and watched.record and watched.record.ending in ("timeout", "stopped"):
        report.summary += " The command was then ended."
    return endings.conclude(report, watched)


def setting_of(watched: Watched) -> edits.Setting:
    recording, record = watched.recording, watched.record
    is_whole = recording.end.reason == "epochs" if recording.end else bool(record and record.succeeded)
    return edits.Setting(watched.has_own_loop, watched.reruns_source, len(recording.epochs), is_whole)


def _from_outside(watched: Watched) -> Report:
    """From the first step on, if there was one."""
    since = min((rank.main.gauges[0].time for rank in watched.ranks), default=0)
    samples = [sample for sample in watched.samples if sample.time >= since] or watched.samples[-1:]
    used, limits = max((sample.total_bytes for sample in samples), default=0), watched.limits
    limits = replace(
        limits,
        available_bytes=limits.available_bytes - used,
        cgroup_available_bytes=limits.cgroup_available_bytes and limits.cgroup_available_bytes - used,
    )
    return outside_report.build(samples, from_outside.diagnose(samples, saw_start=True, saw_end=True), limits)


def _explain_unseen(report: Report, watched: Watched) -> None:
    if not watched.torch_version:
        report.unknown["holder"] = "no process that imports torch could be looked into"
        return
    report.unknown["holder"] = f"it takes {FEWEST_STEPS} batches from a DataLoader, or backward passes, to look for it"
    may_be_starting = report.facts["seconds"] < _START_UP_SECONDS and not watched.ranks
    if may_be_starting or (report.verdict == "healthy" and not (watched.record and watched.record.succeeded)):
        report.verdict, report.findings, report.facts["growth"] = "inconclusive", [], "undecided"
        report.facts |= dict.fromkeys(("where", "bytes_per_second", "runs_out", "seconds_left"))
        report.summary = f"Undecided: the job took {plural(watched.recording.main.steps, 'step')} that could be seen."


def _unseen_growth(watched: Watched) -> Report | None:
    """A process that takes no steps has no observer, and neither has one whose observer has failed."""
    report = _from_outside(watched)
    report.unknown["holder"] = "nothing grew in the processes and objects that were looked into"
    is_large = (report.facts["bytes_per_second"] or 0) * report.facts["seconds"] >= _LEAST_UNSEEN
    if report.facts["growth"] != "leak" or not is_large or report.findings[0].id == "copy-on-access":
        return None
    if not watched.is_blind:  # between the low points that the observers see, a sawtooth rises too
        report.verdict, report.facts["growth"] = "inconclusive", "undecided"
        report.summary = report.summary.replace("Leak:", "Undecided: memory is growing,", 1)
    return report


def _from_inside(watched: Watched, diagnosis: Diagnosis, ranks: int) -> Report:
    recording, growth, causes = diagnosis.recording, diagnosis.growth, diagnosis.causes[:_MOST_FINDINGS]
    by_step = curves.by_step(recording, watched.samples, watched.has_own_loop)
    placed, x_label, marks = by_step, "steps", curves.epoch_marks(recording)
    if watched.is_real and watched.samples:
        placed, x_label = curves.by_seconds(watched.samples), "seconds"
        marks = curves.epoch_marks(recording, watched.samples[0].time)
    ceiling, free = _ceiling(diagnosis, ranks), _limits(watched, recording).usable_bytes
    fits = ceiling is None or ceiling < free
    end = _runway(watched, recording, causes, by_step, ranks) if growth in ("leak", "undecided") or not fits else None
    has_ended = watched.record is not None and watched.record.ending == "memory-limit"
    summary = [
        _verdict_line(diagnosis, ceiling, None if fits else free),
        "" if has_ended else str(end or ""),
        _extent(watched),
    ]
    report = Report("watch", _verdict(growth, causes, fits), " ".join(filter(None, summary)))
    report.findings = [wording.finding(cause, diagnosis.code, setting_of(watched), ranks) for cause in causes]
    notes = look_alikes.of_recording(recording, diagnosis) | look_alikes.of_samples(by_step)
    report.exhibits = [
        *curves.memory(placed, x_label, marks, is_forked=watched.has_own_loop),
        *curves.gpu(recording),
        *curves.counts(
            [pair for pair in by_step if pair[0] >= 1 or watched.has_own_loop], "steps", curves.epoch_marks(recording)
        ),
        *(replace(note, folded=bool(causes)) for note in notes.values()),
    ]
    report.facts = _facts(watched, growth, causes, ceiling, end) | outside_report.sample_facts(placed)
    report.facts["look_alikes"] = list(notes)
    report.basis_of = {"seconds_left": "modelled"}
    if any(cause.projected for cause in causes) or ranks > 1:
        report.basis_of |= {"ceiling_bytes": "modelled", "ceiling_bytes_per_process": "modelled"}
    if growth == "bounded" and ceiling is None:
        report.unknown["ceiling_bytes"] = "it had not levelled off when the run ended, and its limit is not in bytes"
    outside_report.note_method(report, placed)
    return report


def _limits(watched: Watched, recording: Recording) -> HostLimits:
    return recording.start.limits if recording.start and recording.start.limits else watched.limits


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


def _rate(causes: list[Cause]) -> float:
    """Bytes per step in one rank, from the causes that are as bad as the worst."""
    return sum(cause.bytes_per_step or 0 for cause in causes if cause.growth == causes[0].growth)


def _runway(
    watched: Watched, recording: Recording, causes: list[Cause], placed: list[curves.Placed], ranks: int
) -> Runway | None:
    if not (causes and placed and watched.seconds):
        return None
    speed = recording.main.steps / watched.seconds
    first, last, gauge = placed[0][1], placed[-1][1], recording.main.gauges[-1]
    shared = trend(((x, sample.shared_bytes) for x, sample in placed), MiB)
    files = max(processes(recording), key=lambda process: process.descriptors.rate / process.copies)
    on_gpu = trend(((gauge.step, gauge.cuda_allocated_bytes) for gauge in recording.main.gauges), MiB)
    gpu_rate = on_gpu.rate if on_gpu.shape == "rising" else 0
    rates = Rates(
        max(0, _rate(causes) - gpu_rate) * speed * ranks * len(causes[0].ranks),
        shared.rate * speed * ranks if shared.shape == "rising" else 0,
        files.descriptors.rate / files.copies * speed if files.descriptors.shape == "rising" else 0,
        gpu_rate * speed,
    )
    taken = Rates(
        last.total_bytes * ranks - first.total_bytes,
        (last.shared_bytes or 0) * ranks,
        files.life.gauges[-1].descriptors or 0,
        gauge.cuda_allocated_bytes or 0,
    )
    return runway(_limits(watched, recording), rates, taken, gauge.cuda_total_bytes)


def _verdict_line(diagnosis: Diagnosis, ceiling: float | None, too_little: int | None) -> str:
    growth = diagnosis.growth
    if not diagnosis.causes:
        return "Flat: memory does not grow." if growth == "flat" else f"Undecided: {diagnosis.doubt}."
    root, rate = diagnosis.causes[0], _rate(diagnosis.causes)
    children = "child processes" if root.mechanism == "abandoned-workers" else "the workers"
    where = ("the main process" if root.where == "main" else children) + wording.of_ranks(root)
    pace = f"{format_bytes(rate)} a step in {where}" if rate else f"in {where}"
    if growth == "leak":
        return f"Leak: {pace}." if rate else f"Leak {pace}."
    if growth == "undecided":
        return f"Undecided: memory is growing, {pace}, and may yet level off. Watch for more `epochs` or `seconds`."
    if ceiling is None:
        return f"Bounded: memory grows in {where}, up to a limit."
    line = f"Bounded: memory in {where} grows by up to {format_bytes(ceiling)}"
    return f"{line}." if too_little is None else f"{line}, and only {format_bytes(too_little)} is free."


def _counts(recording: Recording) -> tuple[int, int]:
    """Its epochs, and those of its steps that were validation."""
    censuses = recording.main.censuses
    return recording.epochs[-1].number if recording.epochs else 0, censuses[-1].validation_steps if censuses else 0


def _extent(watched: Watched) -> str:
    recording, (epochs, validated) = watched.recording, _counts(watched.recording)
    if not recording.main.steps:
        return ""
    text = f"Watched {plural(recording.main.steps, 'step')}" + (" of training and validation" if validated else "")
    text += f" in {plural(epochs, 'epoch')}" if epochs else ""
    text += f" on {len(watched.ranks)} ranks" if len({rank.rank for rank in watched.ranks}) > 1 else ""
    text += f", {format_seconds(watched.seconds)}"
    if watched.was_stopped:
        return f"{text}, until it was stopped."
    if recording.end and recording.end.reason == "empty":
        return f"{text}; the loader then yielded nothing more."
    if watched.time_was_up:
        text += ", until the time was up"
    return f"{text}." if epochs else f"{text}. No epoch ended, so what happens between epochs was not seen."


def _facts(
    watched: Watched, growth: str, causes: list[Cause], ceiling: float | None, end: Runway | None
) -> dict[str, Any]:
    steps, rate, root = watched.recording.main.steps, _rate(causes), causes[0] if causes else None
    return {
        "growth": growth,
        "where": root and root.where,
        "holder": root.names[0] if root and root.names else None,
        "phase": root and root.phase,
        "bytes_per_step": round(rate) or None,
        "bytes_per_second": round(rate * len(root.ranks) * steps / watched.seconds) if root and rate else None,
        "ceiling_bytes": wording.whole(ceiling),
        "runs_out": end.resource if end else None,
        "seconds_left": wording.whole(end.seconds) if end else None,
        "steps": steps,
        "epochs": _counts(watched.recording)[0],
        "seconds": round(watched.seconds, 3),
        "processes": outside_report.labels(watched.samples),
    }
