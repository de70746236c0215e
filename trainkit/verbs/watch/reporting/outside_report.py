"""The report on a job that was seen only from outside."""

from typing import Any

from trainkit.meters.samples import HostLimits, TreeSample
from trainkit.report import Finding, Fix, Report, Verdict
from trainkit.report.exhibits import Note
from trainkit.units import format_bytes, format_seconds, plural
from trainkit.verbs.watch.diagnosis.from_outside import Outside
from trainkit.verbs.watch.reporting import curves, look_alikes
from trainkit.verbs.watch.reporting.runway import Rates, Runway, runway

_NO_PSS = (
    "This platform has no PSS, so the figures are RSS. A page that processes share is counted once for each, "
    "and shared memory, copy-on-access and fragmentation cannot be measured."
)
_VERDICTS: dict[str, Verdict] = {"leak": "faulty", "undecided": "inconclusive", "bounded": "healthy", "flat": "healthy"}
_HEADLINES = {
    "copy-on-access": "The workers are copying pages that they inherited: {grown} so far",
    "abandoned-workers": "Child processes pile up, and memory grew by {grown}",
    "kept-worker-batches": "Open files and shared memory grow together, as when batches from workers are kept",
    "open-files": "Open files pile up",
    "unnamed-growth": "Memory in {where} grew by {grown}",
}


def build(samples: list[TreeSample], seen: Outside, limits: HostLimits) -> Report:
    """`limits` are those at the last sample."""
    placed = curves.by_seconds(samples)
    seconds = placed[-1][0] if placed else 0.0
    end = _runway(samples[-1], seen, limits) if seen.growth == "leak" else None
    count = max((len(sample.processes) for sample in samples), default=0)
    extent = f"Watched {plural(count, 'process', 'processes')} for {format_seconds(seconds)}." if samples else ""
    summary = " ".join(filter(None, (_verdict_line(seen), str(end or ""), extent)))
    verdict = "faulty" if seen.mechanism == "copy-on-access" else _VERDICTS[seen.growth]
    report = Report("watch", verdict, summary, findings=_findings(seen))
    notes = look_alikes.of_samples(placed)
    report.exhibits = [
        *curves.memory(placed, "seconds", []),
        *curves.counts(placed, "seconds", []),
        *notes.values(),
    ]
    report.facts = {
        "growth": seen.growth,
        "where": seen.where,
        "bytes_per_second": round(seen.memory.rate) if seen.memory.shape in ("rising", "slowing") else None,
        "runs_out": end.resource if end else None,
        "seconds_left": round(end.seconds) if end else None,
        "seconds": seconds,
        "processes": labels(samples),
        "holder": None,
        "look_alikes": list(notes),
        **sample_facts(placed),
    }
    report.basis_of = {"seconds_left": "modelled"}
    note_method(report, placed)
    return report


def labels(samples: list[TreeSample]) -> list[str]:
    return list(dict.fromkeys(process.label for sample in samples for process in sample.processes))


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
        report.exhibits.append(Note(_NO_PSS, "Measured by RSS"))


def _place(seen: Outside) -> str:
    return "the main process" if seen.where == "main" else "the workers"


def _verdict_line(seen: Outside) -> str:
    if seen.growth == "flat":
        return "Flat: memory did not grow."
    if seen.growth == "leak" and seen.memory.shape == "rising":
        return f"Leak: {format_bytes(seen.memory.rate)} a second in {_place(seen)}."
    return f"{seen.growth.capitalize()}: {seen.reason}."


def _findings(seen: Outside) -> list[Finding]:
    if seen.where is None:
        return []
    headline = _HEADLINES[seen.mechanism].format(grown=format_bytes(seen.grown_bytes), where=_place(seen))
    detail = f"{seen.reason[0].upper()}{seen.reason[1:]}."
    if seen.growth == "leak":
        detail += " From outside, a cache or pool that is still filling looks the same: watch for more than an epoch."
    fix = Fix("watch-from-inside", summary="Give `watch` the command, or the loader and the step, to name the holder.")
    return [Finding(seen.mechanism, headline, detail, facts={"growth": seen.growth, "where": seen.where}, fixes=[fix])]


def _runway(last: TreeSample, seen: Outside, limits: HostLimits) -> Runway | None:
    rates = Rates(
        *(curve.rate if curve.shape == "rising" else 0 for curve in (seen.memory, seen.shared, seen.descriptors))
    )
    return runway(limits, rates, Rates(descriptors=max((p.descriptors or 0 for p in last.processes), default=0)))
