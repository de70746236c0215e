"""The pictures of a watch: where its samples lie, and what moved besides host memory."""

from collections.abc import Callable, Sequence

from trainkit.exhibits import Curves, Line, Mark
from trainkit.host_memory.diagnosis.process_watch_diagnosis_trend import interpolate
from trainkit.host_memory.records import HeapRecording
from trainkit.run.history import Placed
from trainkit.run.samples import TreeSample

_MOST_MARKS = 24


def by_seconds(samples: Sequence[TreeSample]) -> list[Placed]:
    return [(round(sample.time - samples[0].time, 2), sample) for sample in samples]


def by_step(
    recording: HeapRecording, outside: Sequence[TreeSample], is_whole_job: bool, has_died: bool
) -> list[Placed]:
    """Samples from outside, placed by their time. A process that is the whole job adds those of its censuses."""
    placed: list[Placed] = [(c.step, c.tree) for c in recording.main.censuses if c.tree and is_whole_job]
    clock = [(gauge.time, float(gauge.step)) for gauge in recording.main.gauges]
    # A job that ended abruptly took no last sample of its own, and the latest ones show how it ended.
    end = clock[-1][0] if clock and (recording.end or not has_died) else float("inf")
    placed += [(round(interpolate(clock, s.time), 1), s) for s in outside if clock and clock[0][0] <= s.time <= end]
    return sorted(placed, key=lambda pair: pair[1].time)


def epoch_marks(recording: HeapRecording, origin: float | None = None) -> list[Mark]:
    """At their steps, or with an `origin` at their seconds since then."""
    marks = [
        Mark(e.step if origin is None else round(e.time - origin, 2), f"end of epoch {e.number}")
        for e in recording.epochs
    ]
    return marks[:: 1 + len(marks) // _MOST_MARKS]


def counts(placed: list[Placed], x_label: str, marks: list[Mark]) -> list[Curves]:
    """Descriptors, threads and child processes, for those that end well above where they began."""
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
    caption = "Files and threads are those of the process that has most."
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
    return [Curves("GPU memory", lines, "measured", "steps", marks=epoch_marks(recording), caption="Between steps.")]
