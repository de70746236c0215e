"""The shape of a memory curve, judged by its floor: the lowest that it ever is again.

A sawtooth and a noisy curve have a level floor. Only memory that is never given back lifts it.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

Shape = Literal["rising", "slowing", "levelled", "flat", "unclear"]
Point = tuple[float, float]

EARLY, MIDDLE, LATE = 0.2, 0.5, 0.8  # shares of the run. The last fifth may not have had its trough yet
STEADY = 0.45  # the later rise over the earlier. A step at each epoch's end can make it a half


@dataclass(frozen=True)
class Trend:
    shape: Shape
    rate: float = 0.0  # of the floor, from EARLY to LATE
    rise: float = 0.0  # of the floor, from EARLY to LATE
    middle_gain: float = 0.0  # of the floor, from the end of warm-up to MIDDLE
    gain: float = 0.0  # of the floor, from the end of warm-up to LATE
    fall: float = 0.0  # the largest drop after warm-up

    @property
    def steady_rate(self) -> float:
        return self.rate if self.shape == "rising" else 0.0


def trend(points: Iterable[tuple[float, float | None]], least: float, warm_up: float = 0) -> Trend:
    """Changes smaller than `least` do not count, nor does anything before x reaches `warm_up`."""
    known = [(x, y) for x, y in points if y is not None and x >= warm_up]
    if len(known) < 3 or known[-1][0] == known[0][0]:
        return Trend("flat")
    xs, ys = [x for x, _ in known], [y for _, y in known]
    floors = list(accumulate(reversed(ys), min))[::-1]
    early, middle, late = (bisect_left(xs, xs[0] + share * (xs[-1] - xs[0])) for share in (EARLY, MIDDLE, LATE))
    first, second = floors[middle] - floors[early], floors[late] - floors[middle]
    rise, gain = first + second, floors[late] - floors[0]
    fall = max(y - floor for y, floor in zip(ys[early:], floors[early:], strict=True))
    peaks = [max(ys[start : end + 1]) for start, end in ((early, middle), (middle, late), (late, len(ys)))]
    # A floor can only go up, so under a large swing it must be backed by peaks that go up too.
    peaks_rise = min(peaks[1] - peaks[0], 2 * (peaks[2] - peaks[1])) >= rise / 4
    is_real = rise > 2 * fall or (rise > fall / 4 and peaks_rise)
    has_stopped = _has_stopped(xs, ys, floors, late, rise)
    shape: Shape
    if second < least / 2 or not is_real or has_stopped:
        lasting = floors[middle] - floors[0] if not is_real else gain
        shape = "levelled" if lasting >= max(least, fall / 2) else "flat"
    elif first < second / 4:
        shape = "unclear"
    elif second < STEADY * first:
        shape = "slowing"
    else:
        shape = "rising" if rise >= least else "flat"
    rate = rise / (xs[late] - xs[early]) if xs[late] > xs[early] else 0.0
    return Trend(shape, rate, rise, floors[middle] - floors[0], gain, fall)


def _has_stopped(xs: list[float], ys: list[float], floors: list[float], late: int, rise: float) -> bool:
    """Whether it has been level at the end for much longer than it ever paused on the way up."""
    if rise <= 0 or max(ys[late:]) - floors[late] > rise / 20:
        return False
    levels = [(floor - floors[0]) // (rise / 20) for floor in floors[: late + 1]]
    moves = [xs[i] for i in range(1, len(levels)) if levels[i] > levels[i - 1]]
    pauses = [b - a for a, b in pairwise(moves)]
    return bool(pauses) and xs[-1] - moves[-1] > 2 * max(pauses)


def interpolate(points: Sequence[Point], x: float) -> float:
    """The height at `x` of the line through `points`, which stays level beyond their ends."""
    index = bisect_left(points, x, key=lambda point: point[0])
    if index in (0, len(points)):
        return points[0 if index == 0 else -1][1]
    (x0, y0), (x1, y1) = points[index - 1], points[index]
    return y0 + (y1 - y0) * (x - x0) / (x1 - x0)
