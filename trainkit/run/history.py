"""The curves of a run, in bounded memory however long it lasts."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from trainkit.exhibits import Color, Curves, Line, Mark, Unit
from trainkit.run.samples import CudaSample, TreeSample
from trainkit.units import MiB

HOST_MEMORY, TOTAL = "Host memory", "total"
MOST_POINTS = 400
MOST_LINES = 8
MOST_MARKS = 40
MOST_VALUE_CURVES = 6
_FAR_BELOW = 0.8
_STRETCHES = MOST_POINTS // 5
_LEAST_SHARED = 4 * MiB  # a few batches in flight are not worth a line

Point = tuple[float, float | None]
Placed = tuple[float, TreeSample]  # a sample and its place on the x axis
_T = TypeVar("_T")


def thinned(readings: list[_T], point: Callable[[_T], Point]) -> list[_T]:
    """At most `MOST_POINTS`. Each stretch keeps its lowest and highest, so no peak is lost, and a gap at its end."""
    if len(readings) <= MOST_POINTS:
        return readings
    points = [point(reading) for reading in readings]
    start, last = points[0][0], len(points) - 1
    width = (points[last][0] - start) / _STRETCHES or 1.0
    stretches: dict[int, list[int]] = {}
    for index, (x, _) in enumerate(points):
        stretches.setdefault(int((x - start) / width), []).append(index)
    kept = {0, last}
    for stretch in stretches.values():
        known = sorted((y, index) for index in stretch if (y := points[index][1]) is not None)
        kept.update(index for _, index in known[:1] + known[-1:])
        if points[stretch[-1]][1] is None:
            kept.add(stretch[-1])
    return [readings[index] for index in sorted(kept)]


def keep_sample(samples: list[TreeSample], sample: TreeSample) -> None:
    samples[:] = thinned([*samples, sample], lambda each: (each.time, each.total_bytes))


def host_curves(placed: Sequence[Placed], x_label: str, marks: list[Mark]) -> list[Curves]:
    """A line for each process or, where there are many, for each kind of process."""
    if len(placed) < 2:
        return []
    xs = [x for x, _ in placed]
    owned = [{process.label: process.own_bytes for process in sample.processes} for _, sample in placed]
    names = list(dict.fromkeys(name for sizes in owned for name in sizes if "helper" not in name))
    groups = {name: [name] for name in names} if len(names) <= MOST_LINES else _by_role(names)
    lines = [Line(label, xs, [_sum(sizes, group) for sizes in owned]) for label, group in groups.items()]
    shared: list[float | None] = [sample.shared_bytes for _, sample in placed]
    if any((size or 0) >= _LEAST_SHARED for size in shared):
        lines.append(Line("shared memory", xs, shared, "brown", dashed=True))
    total = Line(TOTAL, xs, [sample.total_bytes for _, sample in placed], "grey")
    caption = "RAM that the job allocated. Shared memory is counted once. Memory-mapped files are not counted."
    if placed[0][1].method != "pss":
        caption = "RSS, since this platform has no PSS. The total counts shared pages once for each process."
    lines = [*lines, total] if len(lines) > 1 else [total]
    return [Curves(HOST_MEMORY, lines, "measured", x_label, marks=marks, caption=caption)]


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


class Series:
    def __init__(self) -> None:
        self.points: list[Point] = []

    def add(self, x: float, y: float | None) -> None:
        if y is not None or (self.points and self.points[-1][1] is not None):
            self.points.append((x, y))
            self.points = thinned(self.points, lambda point: point)

    def line(self, label: str, color: Color | None = None, dashed: bool = False) -> Line:
        return Line(label, [round(x, 3) for x, _ in self.points], [y for _, y in self.points], color, dashed)


def memory_lines(allocated: Sequence[int], reserved: Sequence[int], x_of: Callable[[int], float]) -> list[Line]:
    """A finished trace of a GPU's allocator, as the highs of equal stretches, and their lows if those are far below."""
    width = -(-len(reserved) // MOST_POINTS) or 1
    starts = range(0, len(reserved), width)
    x = [x_of(start) for start in starts]
    highs, lows = ([pick(allocated[start : start + width]) for start in starts] for pick in (max, min))
    lines = [
        Line("reserved", x, [max(reserved[start : start + width]) for start in starts], "orange"),
        Line("allocated", x, [*highs], "blue"),
    ]
    if sum(lows) < _FAR_BELOW * sum(highs):
        lines.append(Line("allocated, lowest", x, [*lows], "teal", dashed=True))
    return lines


class History:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._origin: float | None = None
        self._placed: list[Placed] = []
        self._cuda: dict[int, dict[str, Series]] = {}
        self._values: dict[str, dict[int, Series]] = {}
        self._marks: deque[Mark] = deque(maxlen=MOST_MARKS)
        self.version = 0  # goes up with each change, so that a view can skip a frame

    def begin(self) -> None:
        """Put second 0 here, unless it is set."""
        self._seconds(time.time())

    def add(self, sample: TreeSample) -> None:
        with self._lock:
            self._placed.append((round(self._seconds(sample.time), 3), sample))
            self._placed = thinned(self._placed, lambda pair: (pair[0], pair[1].total_bytes))

    def add_cuda(self, rank: int, sample: CudaSample) -> None:
        figures: dict[str, int | None] = {"allocated": sample.allocated_bytes, "reserved": sample.reserved_bytes}
        if sample.nvml_process_bytes is not None:
            figures["NVML"] = sample.nvml_process_bytes
        else:
            figures["NVML, whole GPU"] = sample.nvml_device_bytes
        with self._lock:
            for name, value in figures.items():
                self._cuda.setdefault(rank, {}).setdefault(name, Series()).add(self._seconds(sample.time), value)

    def add_values(self, rank: int, when: float, values: dict[str, float | None]) -> None:
        with self._lock:
            for name, value in values.items():
                if name in self._values or len(self._values) < MOST_VALUE_CURVES:
                    self._values.setdefault(name, {}).setdefault(rank, Series()).add(self._seconds(when), value)

    def mark(self, label: str = "", when: float | None = None) -> None:
        with self._lock:
            self._marks.append(Mark(round(self._seconds(when or time.time()), 3), label))

    def exhibits(self) -> list[Curves]:
        with self._lock:
            found = [*self._value_curves(), self._cuda_curves(), *host_curves(self._placed, "seconds", [])]
            for curves in found:
                curves.marks = list(self._marks)
            return [curves for curves in found if any(len(line.x) > 1 for line in curves.lines)]

    def _seconds(self, when: float) -> float:
        self.version += 1
        if self._origin is None:
            self._origin = when
        return max(0.0, when - self._origin)

    def _cuda_curves(self) -> Curves:
        colors: dict[str, Color] = {"allocated": "blue", "reserved": "orange"}
        ranks = sorted(self._cuda)[:2]
        lines = [
            series.line(f"rank {rank} {name}" if len(ranks) > 1 else name, colors.get(name, "green"), rank != ranks[0])
            for rank in ranks
            for name, series in self._cuda[rank].items()
            if series.points
        ]
        caption = "Sampled, so a short peak can fall between two points."
        if not any("NVML" in line.label for line in lines):
            caption += " NVML's figure is unknown: it could not be read for this GPU."
        if len(self._cuda) > len(ranks):
            caption += " The first two ranks are drawn."
        return Curves("GPU memory", lines, "measured", caption=caption)

    def _value_curves(self) -> list[Curves]:
        """Sizes share one picture. Other values have scales of their own."""
        pictures: dict[str, Curves] = {}
        for name, ranks in self._values.items():
            unit: Unit = "bytes" if name.endswith("_bytes") else "number"
            label = name.removesuffix("_bytes").replace("_", " ")
            title = "Sizes" if unit == "bytes" else label
            lines = pictures.setdefault(title, Curves(title, [], "measured", unit=unit)).lines
            for rank, series in sorted(ranks.items())[:MOST_LINES]:
                lines.append(series.line(f"{label}, rank {rank}" if len(ranks) > 1 else label))
        return list(pictures.values())
