"""The report on a job that was seen only from outside."""

from trainkit.messages import crashes
from trainkit.meters.samples import HostLimits, TreeSample
from trainkit.report import Finding, Fix, Report, Verdict
from trainkit.units import format_bytes, format_seconds, plural
from trainkit.verbs.watch.diagnosis.from_outside import Outside
from trainkit.verbs.watch.reporting import curves, look_alikes
from trainkit.verbs.watch.reporting.report import note_method, sample_facts
from trainkit.verbs.watch.reporting.runway import Rates, Runway, runway

_NO_HOLDER = "it cannot be named from outside the process. Give `watch` the loader and the step for that"
_VERDICTS: dict[str, Verdict] = {"leak": "faulty", "undecided": "inconclusive", "bounded": "healthy", "flat": "healthy"}
_HEADLINES = {
    "copy-on-access": "The workers are copying pages that they inherited: {grown} so far",
    "abandoned-workers": "Child processes pile up, and memory grew by {grown}",
    "kept-worker-batches": "Open files and shared memory grow together, as when batches from workers are kept",
    "open-files": "Open files pile up",
    "unnamed-growth": "Memory in {where} grew by {grown}",
}


def build(samples: list[TreeSample], seen: Outside, limits: HostLimits, ending: str, failures: list[Finding]) -> Report:
    """`limits` are those at the last sample, and `ending` is a sentence on how the watch ended."""
    placed = [(round(sample.time - samples[0].time, 2), sample) for sample in samples]
    seconds = placed[-1][0] if placed else 0.0
    end = _runway(samples[-1], seen, limits) if seen.growth == "leak" else None
    count = max((len(sample.processes) for sample in samples), default=0)
    extent = f"Watched {plural(count, 'process', 'processes')} for {format_seconds(seconds)}." if samples else ""
    summary = " ".join(filter(None, (_verdict_line(seen), str(end or ""), extent, ending)))
    verdict = "faulty" if seen.mechanism == "copy-on-access" else _VERDICTS[seen.growth]
    if failures and verdict != "faulty":
        verdict = crashes.verdict_for(failures)
    report = Report("watch", verdict, summary, findings=[*failures, *_findings(seen)])
    notes = look_alikes.of_samples(placed)
    report.exhibits = [
        *curves.memory(placed, "seconds", [], lambda process: process.label),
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
        "processes": list(dict.fromkeys(process.label for sample in samples for process in sample.processes)),
        "holder": None,
        "look_alikes": list(notes),
        **sample_facts(placed),
    }
    report.basis_of = {"seconds_left": "modelled"}
    report.unknown = {"holder": _NO_HOLDER}
    note_method(report, placed)
    return report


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
    fix = Fix("watch-from-inside", summary="Run `tk.watch(make_loader, step)` to name the holder and the line.")
    return [Finding(seen.mechanism, headline, detail, facts={"growth": seen.growth, "where": seen.where}, fixes=[fix])]


def _runway(last: TreeSample, seen: Outside, limits: HostLimits) -> Runway | None:
    rates = Rates(
        *(curve.rate if curve.shape == "rising" else 0 for curve in (seen.memory, seen.shared, seen.descriptors))
    )
    return runway(limits, rates, Rates(descriptors=max((p.descriptors or 0 for p in last.processes), default=0)))
