"""The pictures of a watch: memory for each process, and whatever else moved."""

from collections.abc import Callable, Sequence
from itertools import groupby

from trainkit.meters.samples import ProcessSample, TreeSample
from trainkit.observers.heap.records import Recording
from trainkit.report.exhibits import Curves, Line, Mark
from trainkit.units import MiB
from trainkit.verbs.watch.diagnosis.trend import interpolate

TITLE, TOTAL = "Host memory", "total"
_MOST_PROCESSES = 8
_MOST_MARKS = 24
_MOST_POINTS = 300

Placed = tuple[float, TreeSample]  # a sample and its place on the x axis


def by_step(recording: Recording, outside: Sequence[TreeSample]) -> list[Placed]:
    """The job's own samples, with those taken from outside placed between them by their time."""
    placed: list[Placed] = [(census.step, census.tree) for census in recording.main.censuses if census.tree]
    clock = [(gauge.time, float(gauge.step)) for gauge in recording.main.gauges]
    # A job that ended abruptly took no last sample of its own, and the latest ones show how it ended.
    end = clock[-1][0] if clock and recording.end else float("inf")
    placed += [(round(interpolate(clock, s.time), 1), s) for s in outside if clock and clock[0][0] <= s.time <= end]
    return sorted(placed, key=lambda pair: pair[1].time)


def epoch_marks(recording: Recording) -> list[Mark]:
    marks = [Mark(epoch.step, f"epoch {number}") for number, epoch in enumerate(recording.epochs, 1)]
    return marks[:: 1 + len(marks) // _MOST_MARKS]


def summed_rss(sample: TreeSample) -> int:
    return sum(process.rss_bytes for process in sample.processes)


def short_label(process: ProcessSample) -> str:
    """The runner calls the one process of a watched pipeline `rank 0`."""
    return "main" if process.is_root else process.label.removeprefix("rank 0 ")


def memory(
    placed: list[Placed], x_label: str, marks: list[Mark], label: Callable[[ProcessSample], str]
) -> list[Curves]:
    if len(placed) < 2:
        return []
    placed = _thinned(placed)
    xs = [x for x, _ in placed]
    owned = [{label(process): process.own_bytes for process in sample.processes} for _, sample in placed]
    names = list(dict.fromkeys(name for sizes in owned for name in sizes if "helper" not in name))
    lines = [Line(name, xs, [sizes.get(name) for sizes in owned]) for name in names[:_MOST_PROCESSES]]
    shared: list[float | None] = [sample.shared_bytes for _, sample in placed]
    if any((size or 0) >= 4 * MiB for size in shared):
        lines.append(Line("shared memory", xs, shared, "brown", dashed=True))
    total = Line(TOTAL, xs, [sample.total_bytes for _, sample in placed], "grey")
    caption = "Each process's share of anonymous memory (PSS). Mapped files are left out."
    if x_label == "steps":
        caption = "The main process's anonymous memory, and what each worker adds to it. Mapped files are left out."
    if placed[0][1].method != "pss":
        caption = "RSS, since this platform has no PSS. The total counts shared pages once for each process."
    if len(names) > _MOST_PROCESSES:
        caption += f" {_MOST_PROCESSES} of {len(names)} processes are drawn, and the total covers all."
    return [
        Curves(TITLE, [*lines, total] if len(lines) > 1 else [total], "measured", x_label, marks=marks, caption=caption)
    ]


def counts(placed: list[Placed], x_label: str, marks: list[Mark]) -> list[Curves]:
    """Descriptors, threads and child processes, for those that end well above where they began."""
    placed = _thinned(placed)
    readings: dict[str, tuple[Callable[[TreeSample], int | None], int]] = {
        "open files": (lambda s: max((p.descriptors for p in s.processes if p.descriptors), default=None), 40),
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
    caption = "Files and threads are those of the process that has most."
    return [Curves("Also growing", lines, "measured", x_label, "count", marks, caption=caption)] if lines else []


def gpu(recording: Recording) -> list[Curves]:
    gauges = [gauge for gauge in recording.main.gauges if gauge.cuda_reserved_bytes]
    if len(gauges) < 2:
        return []
    xs = [float(gauge.step) for gauge in gauges]
    lines = [
        Line("allocated", xs, [gauge.cuda_allocated_bytes for gauge in gauges], "blue"),
        Line("reserved", xs, [gauge.cuda_reserved_bytes for gauge in gauges], "orange"),
    ]
    return [Curves("GPU memory", lines, "measured", "steps", marks=epoch_marks(recording), caption="Between steps.")]


def _thinned(placed: list[Placed]) -> list[Placed]:
    """Each stretch keeps its highest total, so that no peak is lost."""
    width = 1 + len(placed) // _MOST_POINTS
    stretches = groupby(enumerate(placed), key=lambda pair: pair[0] // width)
    return [max((pair for _, pair in stretch), key=lambda pair: pair[1].total_bytes) for _, stretch in stretches]
