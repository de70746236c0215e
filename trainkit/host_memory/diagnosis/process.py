"""One process of a recording, with what the diagnosis needs to know about it.

One reason why memory grows, before it is put into words.
The shape of a memory curve, judged by its floor: the lowest that it ever is again.

A sawtooth and a noisy curve have a level floor. Only memory that is never given back lifts it.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

from trainkit.host_memory.records import Census, HeapRecording, Holder, LoaderSettings, ProcessLog
from trainkit.report import Location
from trainkit.units import KiB, MiB

Growth = Literal["leak", "bounded", "flat", "undecided"]
Where = Literal["main", "workers"]
Phase = Literal["training", "validation"]

# Below these, growth is real but harmless, as a list of losses is.
LEAST_LEAK = 4 * MiB
LEAST_LEAK_PER_STEP = 1 * KiB
LEAST_BOUNDED = 8 * MiB
MANY_ITEMS = 20  # a holder that gained fewer may only be warming up


@dataclass
class Cause:
    """Sizes are for one process. A worker's rate per batch fetched is also all workers' rate per step."""

    mechanism: str  # a finding id
    growth: Growth
    where: Where
    reason: str  # why it stops, why it does not, or why that is not known: a clause
    held_bytes: float | None = None
    bytes_per_step: float | None = None
    ceiling_bytes: float | None = None
    projected: bool = False  # the ceiling was not reached in this run
    processes: int = 1
    holder: Holder | None = None
    names: list[str] = field(default_factory=list)
    locations: list[Location] = field(default_factory=list)
    evidence: str = ""
    wants_closer_look: bool = False  # no object accounts for it, so a second pass may say more
    cap: int | None = None  # the items at which the user's code stops it
    numbers: dict[str, int] = field(default_factory=dict)  # the user's whole-number settings
    bytes_per_second: float | None = None  # of a job that was seen only from outside, and has no steps
    items_swell: bool = False  # it is the holder's items that grow, and not their number
    phase: Phase | None = None  # in a job that has both
    ranks: list[int | None] = field(default_factory=lambda: [None])  # where it was found alike

    @property
    def is_on_gpu(self) -> bool:
        return self.mechanism == "gpu-cache-growth" or bool(self.holder and "cuda" in self.holder.traits)

    @property
    def total_ceiling_bytes(self) -> float | None:
        return None if self.ceiling_bytes is None else self.ceiling_bytes * self.processes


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


WARM_UP_STEPS = 8  # optimizer state, lazy imports and prefetch queues have settled by then


@dataclass
class Process:
    log: ProcessLog
    recording: HeapRecording

    @property
    def loader(self) -> LoaderSettings | None:
        """A worker's loader. For the main process, the job's if it has only one."""
        if self.log.worker:
            return self.log.worker.loader
        return self.recording.loaders[0] if len(self.recording.loaders) == 1 else None

    @property
    def where(self) -> Where:
        return "workers" if self.log.worker else "main"

    @property
    def copies(self) -> int:
        return self.log.worker.loader.workers if self.log.worker else 1

    @property
    def warm_up(self) -> int:
        return WARM_UP_STEPS if self.log.steps >= 5 * WARM_UP_STEPS else 2

    @cached_property
    def censuses(self) -> list[Census]:
        """From the end of warm-up on, one for each step."""
        by_step: dict[int, Census] = {}
        for census in self.log.censuses:
            if census.step >= self.warm_up:
                by_step[census.step] = census if census.ends_epoch else by_step.get(census.step, census)
        return list(by_step.values())

    @cached_property
    def live(self) -> Trend:
        return trend(((gauge.step, gauge.live_bytes) for gauge in self.log.gauges), LEAST_LEAK / 2, self.warm_up)

    @cached_property
    def descriptors(self) -> Trend:
        # Batches in flight hold a few, and so does each set of workers.
        return trend(((gauge.step, gauge.descriptors) for gauge in self.log.gauges), 12, self.warm_up)

    @property
    def passes(self) -> float:
        """How many times the data has been seen in full."""
        if self.loader and self.loader.batches:
            return self.log.steps * self.copies / self.loader.batches
        return len(self.recording.epochs)

    @property
    def awaits_epochs(self) -> bool:
        """Whether epochs have ends, and too few have passed to show what an end clears."""
        has_ends = self.recording.epochs or (self.recording.start and self.recording.start.epoch_steps)
        return bool(has_ends) and len(self.recording.epochs) < 2

    @property
    def validations(self) -> int:
        """How many have been seen to begin, at least."""
        counts = [(census.step - census.validation_steps, census.validation_steps) for census in self.censuses]
        return len({a[0] for a, b in pairwise(counts) if a[0] == b[0] and b[1] > a[1]})

    @cached_property
    def lifetime(self) -> float | None:
        """The batches that a worker fetches before it is replaced, or None if it stays."""
        worker, gauges = self.log.worker, self.log.gauges
        if worker is None or worker.loader.persistent or not gauges:
            return None
        last_fetch = next(gauge.time for gauge in gauges if gauge.step >= 0.9 * self.log.steps)
        if sum(gauges[0].time < epoch.time < last_fetch for epoch in self.recording.epochs) >= 2:
            return None  # the loop keeps one iterator across its epochs
        starts = (log.worker for log in self.recording.workers if log.worker and log.worker.loader == worker.loader)
        if self.recording.epochs or any(other.generation > worker.generation for other in starts):
            return self.log.steps
        return max(self.log.steps, worker.loader.batches / self.copies) if worker.loader.batches else None


def processes(recording: HeapRecording) -> list[Process]:
    """The main process, and for each loader the worker that grew most among its long-lived ones."""
    chosen = [Process(recording.main, recording)]
    for loader in recording.loaders:
        logs = [log for log in recording.workers if log.worker and log.worker.loader == loader and log.steps]
        longest = max((log.steps for log in logs), default=0)
        candidates = [Process(log, recording) for log in logs if log.steps >= 0.8 * longest]
        chosen += sorted(candidates, key=lambda process: (len(process.censuses) > 1, process.live.gain))[-1:]
    return chosen
