"""The curves of a run, in bounded memory however long it lasts."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from trainkit.meters.samples import CudaSample, TreeSample
from trainkit.report.exhibits import Color, Curves, Line, Mark, Unit
from trainkit.units import MiB

MOST_POINTS = 400
MOST_LINES = 12
MOST_MARKS = 40
MOST_VALUE_CURVES = 6
_FAR_BELOW = 0.8

Point = tuple[float, float | None]


class Series:
    """Points that thin out as they pile up. Each stretch keeps its lowest and highest, so no peak is lost."""

    def __init__(self) -> None:
        self.points: list[Point] = []

    def add(self, x: float, y: float | None) -> None:
        if y is None and (not self.points or self.points[-1][1] is None):
            return
        self.points.append((x, y))
        if len(self.points) > MOST_POINTS:
            self._thin()

    def line(self, label: str, color: Color | None = None, dashed: bool = False) -> Line:
        return Line(label, [round(x, 3) for x, _ in self.points], [y for _, y in self.points], color, dashed)

    def _thin(self) -> None:
        first, *middle, last = self.points
        width = (last[0] - first[0]) / (MOST_POINTS // 5) or 1.0
        stretches: dict[int, list[Point]] = {}
        for point in middle:
            stretches.setdefault(int((point[0] - first[0]) / width), []).append(point)
        self.points = [first]
        for stretch in stretches.values():
            known = [point for point in stretch if point[1] is not None]
            extremes = [pick(known, key=lambda point: point[1] or 0) for pick in (min, max)] if known else []
            kept = extremes if stretch[-1][1] is not None else [*extremes, stretch[-1]]
            self.points += sorted(set(kept), key=lambda point: point[0])
        self.points.append(last)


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
        self._method = "pss"
        self._total, self._shared = Series(), Series()
        self._processes: dict[str, Series] = {}
        self._cuda: dict[int, dict[str, Series]] = {}
        self._values: dict[str, dict[int, Series]] = {}
        self._marks: deque[Mark] = deque(maxlen=MOST_MARKS)
        self.version = 0  # goes up with each change, so that a view can skip a frame

    def begin(self) -> None:
        """Put second 0 here, unless it is set."""
        self._seconds(time.time())

    def add(self, sample: TreeSample) -> None:
        with self._lock:
            x = self._seconds(sample.time)
            self._method = sample.method
            self._total.add(x, sample.total_bytes)
            self._shared.add(x, sample.shared_bytes)
            owned = {process.label: process.own_bytes for process in sample.processes}
            for label in owned:
                if len(self._processes) < MOST_LINES:
                    self._processes.setdefault(label, Series())
            for label, series in self._processes.items():
                series.add(x, owned.get(label))

    def add_cuda(self, rank: int, sample: CudaSample) -> None:
        figures: dict[str, int | None] = {"allocated": sample.allocated_bytes, "reserved": sample.reserved_bytes}
        if sample.nvml_process_bytes is not None:
            figures["NVML"] = sample.nvml_process_bytes
        else:
            figures["NVML, whole card"] = sample.nvml_device_bytes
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
            found = [*self._value_curves(), self._cuda_curves(), self._host_curves()]
            for curves in found:
                curves.marks = list(self._marks)
            return [curves for curves in found if any(len(line.x) > 1 for line in curves.lines)]

    def _seconds(self, when: float) -> float:
        self.version += 1
        if self._origin is None:
            self._origin = when
        return max(0.0, when - self._origin)

    def _host_curves(self) -> Curves:
        lines = [series.line(label) for label, series in self._processes.items()]
        if any((y or 0) >= MiB for _, y in self._shared.points):
            lines.append(self._shared.line("shared memory", "brown", dashed=True))
        if len(lines) > 1:
            lines.append(self._total.line("total" if self._method == "pss" else "summed RSS", "grey"))
        caption = (
            "Anonymous memory, with each shared page counted once. Mapped files are left out."
            if self._method == "pss"
            else "RSS, since this platform has no PSS. It counts shared pages once for each process."
        )
        if len(self._processes) == MOST_LINES:
            caption += f" The first {MOST_LINES} processes are drawn, and the total covers all."
        return Curves("Host memory", lines, "measured", caption=caption)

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
            caption += " NVML's figure is unknown: it could not be read for this card."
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
