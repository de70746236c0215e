"""Builds the plots of a `watch` report. `compare` draws several reports in one plot."""

from collections.abc import Callable, Sequence

from trainkit.errors import BadInput
from trainkit.exhibits import Color, Curves, Exhibit, Line, Mark, Table, Tone
from trainkit.host_memory.diagnosis.growth import interpolate
from trainkit.host_memory.records import HeapRecording
from trainkit.report import Report
from trainkit.run.history import HOST_MEMORY, TOTAL, Placed
from trainkit.run.samples import TreeSample
from trainkit.units import format_bytes, format_seconds

_MOST_MARKS = 24


def by_seconds(samples: Sequence[TreeSample]) -> list[Placed]:
    return [(round(sample.time - samples[0].time, 2), sample) for sample in samples]


def by_step(
    recording: HeapRecording, outside: Sequence[TreeSample], is_whole_job: bool, has_died: bool
) -> list[Placed]:
    """Convert each sample's time to a step. If one process is the whole job, add the samples of its scans."""
    placed: list[Placed] = [(c.step, c.tree) for c in recording.main.scans if c.tree and is_whole_job]
    clock = [(gauge.time, float(gauge.step)) for gauge in recording.main.gauges]
    # A job that ended abruptly took no last sample of its own, and the latest ones show how it ended.
    end = clock[-1][0] if clock and (recording.end or not has_died) else float("inf")
    placed += [(round(interpolate(clock, s.time), 1), s) for s in outside if clock and clock[0][0] <= s.time <= end]
    return sorted(placed, key=lambda pair: pair[1].time)


def epoch_marks(recording: HeapRecording, origin: float | None = None) -> list[Mark]:
    """Mark the ends of epochs by step or, with an `origin`, by the seconds since then."""
    marks = [
        Mark(e.step if origin is None else round(e.time - origin, 2), f"end of epoch {e.number}")
        for e in recording.epochs
    ]
    return marks[:: 1 + len(marks) // _MOST_MARKS]


def counts(placed: list[Placed], x_label: str, marks: list[Mark]) -> list[Curves]:
    """Plot the numbers of open files, threads and child processes, if they have clearly grown."""
    readings: dict[str, tuple[Callable[[TreeSample], int | None], int]] = {
        "open files": (lambda s: s.most_descriptors, 40),
        "threads": (lambda s: max((p.threads for p in s.processes), default=None), 4),
        "child processes": (lambda s: len(s.processes) - 1, 2),
    }
    lines = []
    for name, (read, least) in readings.items():
        values = [read(sample) for _, sample in placed]
        known = [value for value in values if value is not None]
        third = len(known) // 3
        if third and max(known[-third:]) >= max(known[: third + 1]) + least:
            lines.append(Line(name, [x for x, _ in placed], list(values)))
    caption = "Open files and threads are counted in the process that has the most."
    return [Curves("Also growing", lines, "measured", x_label, "count", marks, caption=caption)] if lines else []


def gpu(recording: HeapRecording) -> list[Curves]:
    gauges = [gauge for gauge in recording.main.gauges if gauge.cuda_reserved_bytes]
    if len(gauges) < 2:
        return []
    xs = [float(gauge.step) for gauge in gauges]
    lines = [
        Line("allocated", xs, [gauge.cuda_allocated_bytes for gauge in gauges], "blue"),
        Line("reserved", xs, [gauge.cuda_reserved_bytes for gauge in gauges], "orange"),
    ]
    return [
        Curves(
            "GPU memory", lines, "measured", "steps", marks=epoch_marks(recording), caption="Measured between steps."
        )
    ]


_COLORS: list[Color] = ["red", "green", "blue", "orange", "purple", "teal", "pink", "brown"]
_TONES: dict[str, Tone] = {"leak": "bad", "bounded": "warn", "flat": "good", "undecided": "quiet"}
_COMPARED = ("growth", "peak_total_bytes")


def compare(before: Report, after: Report, *more: Report, labels: Sequence[str] | None = None) -> Report:
    """Draw several reports from `watch` in one plot. They may come from `load`. The verdict is that of the last."""
    reports = [before, after, *more]
    for report in reports:
        if not isinstance(report, Report):
            hint = " Call .wait() on it." if hasattr(report, "wait") else ""
            raise BadInput(f"compare takes reports from watch, not a {type(report).__name__}.{hint}")
        if report.verb != "watch":
            raise BadInput(f"compare takes reports from watch, and one of these is from {report.verb}")
    if len(reports) > len(_COLORS):
        raise BadInput(f"compare is limited to {len(_COLORS)} reports, and got {len(reports)}")
    if labels is None:
        labels = ["before", "after"] if not more else [f"run {number}" for number in range(1, len(reports) + 1)]
    if (
        isinstance(labels, str)
        or not isinstance(labels, Sequence)
        or not len(labels) == len(set(map(str, labels))) == len(reports)
    ):
        raise BadInput(f"labels must be a list of {len(reports)} different names, not {labels!r:.80}")
    named = dict(zip(map(str, labels), reports, strict=False))
    for label, report in named.items():
        if _memory(report) is None:
            raise BadInput(f"The report for {label!r} has no memory curve: its job ended before it was measured")
    if len({curves.x_label for curves in map(_memory, reports) if curves}) > 1:
        raise BadInput("These reports cannot be compared, because one is measured in steps and another in seconds.")
    summary = "; ".join(f"{label}: {_in_brief(report)}" for label, report in named.items())
    facts = {label: {key: report.facts.get(key) for key in _COMPARED} for label, report in named.items()}
    return Report("compare", reports[-1].verdict, f"{summary}.", facts=facts, exhibits=overlay(named))


def overlay(named: dict[str, Report]) -> list[Exhibit]:
    pictures = {label: curves for label, report in named.items() if (curves := _memory(report))}
    lines = [
        Line(label, line.x, line.y, color)
        for (label, curves), color in zip(pictures.items(), _COLORS, strict=False)
        for line in curves.lines
        if line.label == TOTAL
    ]
    rows = [[label, *_figures(report)] for label, report in named.items()]
    tones = [_TONES.get(report.facts.get("growth", ""), "") for report in named.values()]
    table = Table("Side by side", ["", "Growth", "Peak total", "Peak summed RSS", "Time"], rows, "measured", tones)
    if not pictures:
        return [table]
    first = next(iter(pictures.values()))
    has_pss = all(report.facts.get("method") == "pss" for report in named.values())
    caption = "The total includes all processes and their shared memory."
    if not has_pss:
        caption = "These totals are too high, because this system counts shared memory once for each process."
    return [Curves("Total memory", lines, "measured", first.x_label, marks=first.marks, caption=caption), table]


def _memory(report: Report) -> Curves | None:
    pictures = (exhibit for exhibit in report.exhibits if isinstance(exhibit, Curves) and exhibit.title == HOST_MEMORY)
    return next((curves for curves in pictures if any(line.label == TOTAL for line in curves.lines)), None)


def _in_brief(report: Report) -> str:
    peak = report.facts.get("peak_total_bytes")
    return f"{report.facts.get('growth')}{f', peak {format_bytes(peak)}' if peak else ''}"


def _figures(report: Report) -> list[str]:
    facts = report.facts
    sizes = (format_bytes(facts.get(key)) for key in ("peak_total_bytes", "peak_summed_rss_bytes"))
    return [str(facts.get("growth")), *sizes, format_seconds(facts.get("seconds"))]
