"""The report on one pass of a pipeline."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.messages import crashes
from trainkit.meters.samples import TreeSample
from trainkit.observers.heap.records import Recording
from trainkit.report import Finding, Report, Verdict
from trainkit.report.exhibits import Exhibit, Listing, Note
from trainkit.runner.records import JobRecord
from trainkit.units import MiB, format_bytes, format_seconds, plural
from trainkit.verbs.watch import stalls
from trainkit.verbs.watch.diagnosis.cause import Cause
from trainkit.verbs.watch.diagnosis.process import processes
from trainkit.verbs.watch.diagnosis.trend import trend
from trainkit.verbs.watch.diagnosis.verdict import Diagnosis
from trainkit.verbs.watch.reporting import curves, look_alikes, wording
from trainkit.verbs.watch.reporting.runway import Rates, Runway, runway

NO_PSS = (
    "This platform has no PSS, so the figures are RSS. A page that processes share is counted once for each, "
    "and shared memory, copy-on-access and fragmentation cannot be measured."
)
# A plateau of one of these is something the user chose, and a fault only if it will not fit.
_DELIBERATE = ("growing-cache", "growing-collection", "filling-buffer", "unnamed-growth", "gpu-cache-growth")
_MOST_FINDINGS = 5


@dataclass
class Pass:
    """One job: what it wrote down, what was seen of it from outside, and how it ended."""

    recording: Recording = field(default_factory=Recording)
    outside: list[TreeSample] = field(default_factory=list)
    record: JobRecord | None = None

    @property
    def seconds(self) -> float:
        gauges = self.recording.main.gauges
        return gauges[-1].time - gauges[0].time if gauges else 0.0


def build(watched: Pass, diagnosis: Diagnosis, ranks: int = 1) -> Report:
    recording = watched.recording
    placed, marks = curves.by_step(recording, watched.outside), curves.epoch_marks(recording)
    failures = _failures(watched)
    growth = "undecided" if failures and diagnosis.growth == "flat" else diagnosis.growth
    causes = diagnosis.causes[:_MOST_FINDINGS]
    findings = [wording.finding(cause, ranks) for cause in causes]
    ceiling = _ceiling(diagnosis, ranks)
    fits = ceiling is None or recording.start is None or ceiling < recording.start.limits.usable_bytes
    end = _runway(watched, causes, placed, ranks) if growth in ("leak", "undecided") or not fits else None
    # Running out of something is the consequence of a leak, and any other failure is its own story.
    is_consequence = failures and failures[0].id in ("memory-limit", "shm-exhausted", "fd-exhausted", "host-oom-kill")
    outlook = "" if is_consequence else str(end or "")
    summary = [_verdict_line(growth, diagnosis, ceiling, fits, recording), outlook, _extent(watched)]
    report = Report("watch", _verdict(growth, causes, fits, failures), " ".join(filter(None, summary)))
    report.findings = findings + failures if is_consequence else failures + findings
    notes = look_alikes.of_recording(recording, diagnosis) | look_alikes.of_samples(placed)
    report.exhibits = [
        *curves.memory(placed, "steps", marks, curves.short_label),
        *curves.gpu(recording),
        *curves.counts(placed, "steps", marks),
        *(replace(note, folded=bool(causes)) for note in notes.values()),
        *_output(watched),
    ]
    report.facts = _facts(watched, growth, causes, ceiling, end) | sample_facts(placed) | {"look_alikes": list(notes)}
    report.basis_of = {"seconds_left": "modelled"}
    if any(cause.projected for cause in causes) or ranks > 1:
        report.basis_of |= {"ceiling_bytes": "modelled", "ceiling_bytes_per_process": "modelled"}
    if growth == "bounded" and ceiling is None:
        report.unknown["ceiling_bytes"] = "it had not levelled off when the run ended, and its limit is not in bytes"
    note_method(report, placed)
    return report


def sample_facts(placed: list[curves.Placed]) -> dict[str, Any]:
    samples = [sample for _, sample in placed]
    has_pss = bool(samples) and samples[0].method == "pss"
    peak = max((sample.total_bytes for sample in samples), default=0)
    return {
        "method": samples[0].method if samples else None,
        "peak_total_bytes": peak if has_pss else None,
        "gained_bytes": peak - samples[0].total_bytes if has_pss else None,
        "peak_shared_bytes": max(sample.shared_bytes or 0 for sample in samples) if has_pss else None,
        "peak_summed_rss_bytes": max(map(curves.summed_rss, samples), default=None),
    }


def note_method(report: Report, placed: list[curves.Placed]) -> None:
    if not placed:
        report.unknown["peak_total_bytes"] = "the job ended before its memory was read"
    elif placed[0][1].method != "pss":
        report.unknown["peak_total_bytes"] = "it needs PSS, which only Linux has"
        report.exhibits.append(Note(NO_PSS, "Measured by RSS"))


def _failures(watched: Pass) -> list[Finding]:
    failures = crashes.diagnose(watched.record) if watched.record and watched.record.ending else []
    if watched.record and watched.record.ending == "timeout":
        failures[-1].detail = "It may hang, or only need longer: raise `seconds` to tell which."
        if watched.recording.start is None:
            failures[-1].headline = f"The loader was still not built after {format_seconds(watched.record.job.timeout)}"
        failures = stalls.exhaustion(watched.record.ranks[0].output) or failures
    recording = watched.recording
    if recording.end and recording.end.reason == "empty" and not recording.main.steps:
        detail = "Check that the dataset has samples, and that `drop_last` does not drop its only batch."
        failures.append(Finding("bad-input", "The loader yielded no batches", detail))
    return failures


def _verdict(growth: str, causes: list[Cause], fits: bool, failures: list[Finding]) -> Verdict:
    is_wasteful = any(cause.growth == "bounded" and cause.mechanism not in _DELIBERATE for cause in causes)
    if growth == "leak" or not fits or is_wasteful:
        return "faulty"
    if failures:
        return crashes.verdict_for(failures)
    return "inconclusive" if growth == "undecided" else "healthy"


def _ceiling(diagnosis: Diagnosis, ranks: int) -> float | None:
    ceilings = [cause.total_ceiling_bytes for cause in diagnosis.causes if not _is_on_gpu(cause)]
    if diagnosis.growth != "bounded" or not ceilings or ceilings[0] is None:
        return None
    return ranks * sum(ceiling or 0 for ceiling in ceilings)


def _is_on_gpu(cause: Cause) -> bool:
    return cause.mechanism == "gpu-cache-growth" or bool(cause.holder and "cuda" in cause.holder.traits)


def _rate(causes: list[Cause]) -> float:
    """Bytes per step, from the causes that are as bad as the worst."""
    return sum(cause.bytes_per_step or 0 for cause in causes if cause.growth == causes[0].growth)


def _runway(watched: Pass, causes: list[Cause], placed: list[curves.Placed], ranks: int) -> Runway | None:
    recording = watched.recording
    if not (causes and placed and recording.start and watched.seconds):
        return None
    speed = recording.main.steps / watched.seconds
    first, last, gauge = placed[0][1], placed[-1][1], recording.main.gauges[-1]
    shared = trend(((x, sample.shared_bytes) for x, sample in placed), MiB)
    files = max(processes(recording), key=lambda process: process.descriptors.rate / process.copies)
    on_gpu = trend(((gauge.step, gauge.cuda_allocated_bytes) for gauge in recording.main.gauges), MiB)
    gpu_rate = on_gpu.rate if on_gpu.shape == "rising" else 0
    rates = Rates(
        max(0, _rate(causes) - gpu_rate) * speed * ranks,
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
    return runway(recording.start.limits, rates, taken, gauge.cuda_total_bytes)


def _verdict_line(growth: str, diagnosis: Diagnosis, ceiling: float | None, fits: bool, recording: Recording) -> str:
    if not diagnosis.causes:
        if growth == "flat":
            return "Flat: memory does not grow."
        return f"Undecided: {diagnosis.doubt or 'memory had not grown when the job failed'}."
    root, rate = diagnosis.causes[0], _rate(diagnosis.causes)
    where = "the main process" if root.where == "main" else "the workers"
    pace = f"{format_bytes(rate)} a step in {where}" if rate else f"in {where}"
    if growth == "leak":
        return f"Leak: {pace}." if rate else f"Leak {pace}."
    if growth == "undecided":
        return f"Undecided: memory is growing, {pace}, and may yet level off. Watch for more `epochs` or `seconds`."
    if ceiling is None:
        return f"Bounded: memory grows in {where}, up to a limit."
    line = f"Bounded: memory in {where} grows by up to {format_bytes(ceiling)}"
    if not fits and recording.start:
        return f"{line}, and only {format_bytes(recording.start.limits.usable_bytes)} is free."
    return f"{line}."


def _extent(watched: Pass) -> str:
    recording = watched.recording
    if not recording.main.steps:
        return ""
    epochs = f" in {plural(len(recording.epochs), 'epoch')}" if recording.epochs else ""
    text = f"Watched {plural(recording.main.steps, 'step')}{epochs}, {format_seconds(watched.seconds)}"
    if watched.record and watched.record.ending == "stopped":
        return f"{text}, until it was stopped."
    if recording.end and recording.end.reason == "empty":
        return f"{text}; the loader then yielded nothing more."
    if recording.end and recording.end.reason == "seconds":
        text += ", until the time was up"
    return f"{text}." if recording.epochs else f"{text}. No epoch ended, so what happens between epochs was not seen."


def _facts(
    watched: Pass, growth: str, causes: list[Cause], ceiling: float | None, end: Runway | None
) -> dict[str, Any]:
    return {
        "growth": growth,
        "where": causes[0].where if causes else None,
        "bytes_per_step": round(_rate(causes)) if causes and _rate(causes) else None,
        "ceiling_bytes": wording.whole(ceiling),
        "runs_out": end.resource if end else None,
        "seconds_left": wording.whole(end.seconds) if end else None,
        "steps": watched.recording.main.steps,
        "epochs": len(watched.recording.epochs),
        "seconds": round(watched.seconds, 3),
    }


def _output(watched: Pass) -> list[Exhibit]:
    output = watched.record.ranks[0].output if watched.record else ""
    return [Listing(output, "Output", folded=True)] if output.strip() else []
