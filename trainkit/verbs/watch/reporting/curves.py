"""The pictures of a watch: memory for each process, and whatever else moved."""

from collections.abc import Callable, Sequence
from itertools import groupby

from trainkit.meters.samples import TreeSample
from trainkit.observers.heap.records import Recording
from trainkit.report.exhibits import Curves, Line, Mark
from trainkit.units import MiB
from trainkit.verbs.watch.diagnosis.trend import interpolate

TITLE, TOTAL = "Host memory", "total"
_MOST_PROCESSES = 6
_MOST_MARKS = 24
_MOST_POINTS = 300

Placed = tuple[float, TreeSample]  # a sample and its place on the x axis


def by_seconds(samples: Sequence[TreeSample]) -> list[Placed]:
    return [(round(sample.time - samples[0].time, 2), sample) for sample in samples]


def by_step(recording: Recording, outside: Sequence[TreeSample], has_own_loop: bool) -> list[Placed]:
    """Samples from outside, placed by their time. trainkit's own loop adds one at each census."""
    placed: list[Placed] = [(c.step, c.tree) for c in recording.main.censuses if c.tree and has_own_loop]
    clock = [(gauge.time, float(gauge.step)) for gauge in recording.main.gauges]
    # A job that ended abruptly took no last sample of its own, and the latest ones show how it ended.
    end = clock[-1][0] if clock and (recording.end or not has_own_loop) else float("inf")
    placed += [(round(interpolate(clock, s.time), 1), s) for s in outside if clock and clock[0][0] <= s.time <= end]
    return sorted(placed, key=lambda pair: pair[1].time)


def epoch_marks(recording: Recording, origin: float | None = None) -> list[Mark]:
    """At their steps, or with an `origin` at their seconds since then."""
    marks = [
        Mark(e.step if origin is None else round(e.time - origin, 2), f"end of epoch {e.number}")
        for e in recording.epochs
    ]
    return marks[:: 1 + len(marks) // _MOST_MARKS]


def summed_rss(sample: TreeSample) -> int:
    return sum(process.rss_bytes for process in sample.processes)


def memory(placed: list[Placed], x_label: str, marks: list[Mark], is_forked: bool = False) -> list[Curves]:
    if len(placed) < 2:
        return []
    placed = _thinned(placed)
    xs = [x for x, _ in placed]
    owned = [{process.label: process.own_bytes for process in sample.processes} for _, sample in placed]
    names = list(dict.fromkeys(name for sizes in owned for name in sizes if "helper" not in name))
    groups = {name: [name] for name in names} if len(names) <= _MOST_PROCESSES else _by_role(names)
    lines = [Line(label, xs, [_sum(sizes, group) for sizes in owned]) for label, group in groups.items()]
    shared: list[float | None] = [sample.shared_bytes for _, sample in placed]
    if any((size or 0) >= 4 * MiB for size in shared):
        lines.append(Line("shared memory", xs, shared, "brown", dashed=True))
    total = Line(TOTAL, xs, [sample.total_bytes for _, sample in placed], "grey")
    caption = "Anonymous memory, with each shared page counted once. Mapped files are left out."
    if is_forked:
        caption = "The main process's anonymous memory, and what each worker adds to it. Mapped files are left out."
    if placed[0][1].method != "pss":
        caption = "RSS, since this platform has no PSS. The total counts shared pages once for each process."
    return [
        Curves(TITLE, [*lines, total] if len(lines) > 1 else [total], "measured", x_label, marks=marks, caption=caption)
    ]


def _by_role(names: list[str]) -> dict[str, list[str]]:
    """`8 ranks` and `32 workers`, each as one line."""
    roles: dict[str, list[str]] = {}
    for name in names:
        roles.setdefault(next(word for word in reversed(name.split()) if not word.isdigit()), []).append(name)
    many = {"child": "other processes"}
    return {f"{len(g)} {many.get(role, role + 's')}" if len(g) > 1 else g[0]: g for role, g in roles.items()}


def _sum(sizes: dict[str, int | None], names: list[str]) -> float | None:
    known = [size for name in names if (size := sizes.get(name)) is not None]
    return sum(known) if known else None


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
