"""Describes growth: its `Cause`, the `Trend` of a curve, and each holder that grew in a `Process`."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import sqrt
from typing import Literal

from trainkit.host_memory.records import HeapRecording, Holder, LoaderSettings, ProcessLog, Scan
from trainkit.report import Location
from trainkit.units import GiB, KiB, MiB

Growth = Literal["leak", "bounded", "flat", "undecided"]
Where = Literal["main", "workers"]
Phase = Literal["training", "validation"]

# Smaller growth, such as that of a list of losses, is harmless.
LEAST_LEAK = 4 * MiB
LEAST_LEAK_PER_STEP = 1 * KiB
LEAST_BOUNDED = 8 * MiB
ENOUGH_EPOCHS = 3  # to tell growth in every epoch from growth in the first
LEAST_DESCRIPTORS = 24  # as seen from outside
MANY_ITEMS = 20  # a holder that gained fewer may only be warming up
# If one of these has a limit, the user chose it. It is then a fault only if it does not fit.
_DELIBERATE = ("growing-cache", "growing-collection", "filling-buffer", "unnamed-growth", "gpu-cache-growth")
_TOO_LARGE_FOR_A_WORKER = GiB  # users rarely expect a copy in each worker of each rank


@dataclass
class Cause:
    """One reason why memory grows.

    Sizes are for one process. A worker's growth for each batch equals all workers' growth for each step.
    """

    mechanism: str  # a finding id
    growth: Growth
    where: Where
    reason: str  # a clause that says why it stops, why it does not, or why that is not known
    held_bytes: float | None = None
    bytes_per_step: float | None = None
    ceiling_bytes: float | None = None
    projected: bool = False  # the ceiling was not reached in this run
    processes: int = 1
    holder: Holder | None = None
    names: list[str] = field(default_factory=list)
    locations: list[Location] = field(default_factory=list)
    evidence: str = ""
    needs_tracing: bool = False  # no object holds the memory, so a traced run may find the cause
    cap: int | None = None  # the number of items at which the user's code stops it
    numbers: dict[str, int] = field(default_factory=dict)  # the user's whole-number settings
    bytes_per_second: float | None = None  # for a job that was seen only from outside, and so has no steps
    items_grow: bool = False  # each item grows, and the number of items does not
    phase: Phase | None = None  # set if it grows in only one of the two
    ranks: list[int | None] = field(default_factory=lambda: [None])  # the ranks that have this cause

    @property
    def is_on_gpu(self) -> bool:
        return self.mechanism == "gpu-cache-growth" or bool(self.holder and "cuda" in self.holder.traits)

    @property
    def is_wasteful(self) -> bool:
        """Whether this growth is a fault even if it has a limit that fits."""
        is_large = self.where == "workers" and (self.ceiling_bytes or 0) >= _TOO_LARGE_FOR_A_WORKER
        return self.mechanism not in _DELIBERATE or is_large

    @property
    def total_ceiling_bytes(self) -> float | None:
        return None if self.ceiling_bytes is None else self.ceiling_bytes * self.processes


Shape = Literal["rising", "slowing", "levelled", "flat", "unclear"]
Point = tuple[float, float]

EARLY, MIDDLE, LATE = 0.2, 0.5, 0.8  # shares of the run. After LATE, memory may be about to be freed
STEADY = 0.45  # the least ratio of the later rise to the earlier one. Growth once in each epoch can give 0.5


@dataclass(frozen=True)
class Trend:
    """Describes a curve by its floor, which at each point is the lowest value from there to the end.

    Memory that is freed again leaves the floor level. Only memory that is never freed raises it.
    """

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
    """Ignore changes that are smaller than `least`, and points whose x is less than `warm_up`."""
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
    # A floor never falls. So if the curve goes up and down a lot, its peaks must rise too.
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


WARM_UP_STEPS = 8  # the optimizer's state, lazy imports and prefetch queues take memory in these steps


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
    def job_steps(self) -> int:
        """The steps of the whole job that this log covers. A worker fetches only its share of the batches."""
        return self.log.steps * self.copies

    @property
    def warm_up(self) -> int:
        """The first step that counts. With accumulation or prefetching, the optimizer's state appears late."""
        update = self.log.scans[-1].first_update if self.log.scans else 0
        usual = WARM_UP_STEPS if self.log.steps >= 5 * WARM_UP_STEPS else 2
        is_followed = self.log.steps - update > min(update, 5 * WARM_UP_STEPS)  # by enough steps to judge
        return max(usual, update + 1) if is_followed else usual

    @cached_property
    def scans(self) -> list[Scan]:
        """The scans after warm-up, at most one for each step."""
        by_step: dict[int, Scan] = {}
        for scan in self.log.scans:
            if scan.step >= self.warm_up:
                by_step[scan.step] = scan if scan.ends_epoch else by_step.get(scan.step, scan)
        return list(by_step.values())

    @cached_property
    def live(self) -> Trend:
        return trend(((gauge.step, gauge.live_bytes) for gauge in self.log.gauges), LEAST_LEAK / 2, self.warm_up)

    @cached_property
    def descriptors(self) -> Trend:
        # A few descriptors are normal, for prefetched batches and for each set of workers.
        return trend(((gauge.step, gauge.descriptors) for gauge in self.log.gauges), 12, self.warm_up)

    @property
    def passes(self) -> float:
        """How many times the data has been seen in full."""
        if self.loader and self.loader.batches:
            return self.job_steps / self.loader.batches
        return len(self.recording.epochs)

    @property
    def validations(self) -> int:
        """The number of validations that the scans show. There may have been more."""
        counts = [(scan.step - scan.validation_steps, scan.validation_steps) for scan in self.scans]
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
        chosen += sorted(candidates, key=lambda process: (len(process.scans) > 1, process.live.gain))[-1:]
    return chosen


Course = Literal["steady", "stopped", "saturating", "sawtooth", "irregular"]

_QUIET_SHARE = 0.2  # a holder has stopped if it did not grow in this last share of the run
_MUCH, _HARDLY_ANY = 0.4, 0.1  # shares of a holder's growth
_EMPTIED = 0.9  # a holder that falls below this share of its size has been emptied
_SLOWER = 0.93  # a cache is filling up if its later rate is below this share of its earlier rate
_PREFETCH_QUEUE = 64  # a queue with this limit or less is taken to be a prefetch queue


@dataclass
class Suspect:
    """A holder that grew. Its amount is the number of items, or the number of bytes if the items themselves grow."""

    holder: Holder  # at its largest
    amounts: list[Point]  # by step
    in_bytes: bool
    course: Course
    rate: float  # amount per step, while it grew
    bytes_each: float
    limit: float | None = None  # the amount that a saturating one approaches
    phase: Phase | None = None

    @property
    def peak(self) -> float:
        return max(amount for _, amount in self.amounts)

    @property
    def held_bytes(self) -> float:
        return self.peak * self.bytes_each

    @property
    def bytes_per_step(self) -> float:
        return self.rate * self.bytes_each

    @property
    def added(self) -> float:
        return self.peak - self.amounts[0][1]

    @property
    def additions(self) -> float:
        """The number of new items or, if it is measured in bytes, of steps in which it grew steadily."""
        if not self.in_bytes:
            return self.added
        return self.added / self.rate if self.course == "steady" and self.rate else 0

    @property
    def grown_bytes(self) -> float:
        return self.added * self.bytes_each

    def without_falls(self) -> "Suspect":
        """The same holder, as if it always kept the largest amount that it has had so far."""
        return replace(self, amounts=list(accumulate(self.amounts, lambda a, b: (b[0], max(a[1], b[1])))))

    def bytes_at(self, step: float) -> float:
        return interpolate(self.amounts, step) * self.bytes_each


def candidates(process: Process) -> list[Suspect]:
    scans = process.scans
    if len(scans) < 2:
        return []
    paths = dict.fromkeys(path for scan in scans[1:] for path in scan.holders)
    found = [candidate for path in paths if (candidate := _candidate(path, scans))]
    # If a list gains items, report the list and not its items. If the lists in a dict grow, report the lists.
    found = [each for each in found if not any(_contains(other, each) and not other.in_bytes for other in found)]
    parts = [candidate for candidate in found if candidate.course != "sawtooth"]
    whole = [each for each in found if sum(p.grown_bytes for p in parts if _contains(each, p)) < each.grown_bytes / 2]
    return [each for each in found if not each.in_bytes or each in whole]


def _contains(outer: Suspect, inner: Suspect) -> bool:
    return inner.holder.path.startswith((outer.holder.path + "[", outer.holder.path + "."))


def _candidate(path: str, scans: list[Scan]) -> Suspect | None:
    holders = [scan.holders.get(path) for scan in scans]
    if holders[0] == holders[-1] == holders[len(holders) // 2] and holders[0] is not None:
        return None
    sightings = [(scan.step, holder) for scan, holder in zip(scans, holders, strict=True) if holder]
    present = [holder for _, holder in sightings]
    largest = max(reversed(present), key=lambda holder: holder.items)
    if largest.kind == "queue" and largest.cap and largest.cap <= _PREFETCH_QUEUE:
        return None
    in_bytes = largest.kind == "array" or _items_grow(sightings)
    if in_bytes:
        largest = max(reversed(present), key=lambda holder: holder.bytes)
    amounts: list[Point] = [
        (scan.step, 0 if holder is None else holder.bytes if in_bytes else holder.items)
        for scan, holder in zip(scans, holders, strict=True)
    ]
    if max(amount for _, amount in amounts) <= amounts[0][1]:
        return None
    epoch_ends = [point for point, scan in zip(amounts, scans, strict=True) if scan.ends_epoch]
    phase = _phase(amounts, scans)
    # Count only the steps of its own phase. Otherwise it would seem to stop during the other phase.
    own_steps = {scan.step: _steps_in(phase, scan) for scan in scans}
    curve, ends = ([*{own_steps[int(x)]: y for x, y in points[::-1]}.items()][::-1] for points in (amounts, epoch_ends))
    course, rate, limit = _course(curve, ends, largest.kind in ("mapping", "lru_cache") and not in_bytes)
    if largest.kind == "array" and course == "irregular" and len({holder.bytes for holder in present}) == 1:
        return None  # it was assigned late in the run, and has had only one size
    rate *= (curve[-1][0] - curve[0][0]) / (amounts[-1][0] - amounts[0][0])
    bytes_each = 1 if in_bytes else largest.bytes / largest.items
    return Suspect(largest, amounts, in_bytes, course, rate, bytes_each, limit, phase)


def _steps_in(phase: Phase | None, scan: Scan) -> float:
    if phase == "validation":
        return scan.validation_steps
    return scan.step - scan.validation_steps if phase else scan.step


def _phase(amounts: list[Point], scans: list[Scan]) -> Phase | None:
    """Find the phase in which a holder grows, from its rate between two scans of the same validation."""
    spans = [
        (b.step - a.step, b.validation_steps - a.validation_steps, max(0, after - before))
        for (a, b), ((_, before), (_, after)) in zip(pairwise(scans), pairwise(amounts), strict=True)
    ]
    inside = [(steps, growth) for steps, validated, growth in spans if validated == steps]
    if not inside:
        return None
    rate = sum(growth for _, growth in inside) / sum(steps for steps, _ in inside)
    share = rate * sum(validated for _, validated, _ in spans) / sum(growth for _, _, growth in spans)
    in_training = sum(growth for _, validated, growth in spans if not validated)
    training_rate = in_training / max(1, sum(steps for steps, validated, _ in spans if not validated))
    if share <= _HARDLY_ANY:
        return "training"
    return "validation" if share >= _MUCH and training_rate <= _HARDLY_ANY * rate else None


def _items_grow(sightings: list[tuple[int, Holder]]) -> bool:
    """Whether it is the items that grow, as in a dict with a list for each class."""
    first, (end, last) = sightings[0][1], sightings[-1]
    halfway = min(sightings, key=lambda sighting: abs(sighting[0] - MIDDLE * end))[1]
    swells = last.items <= 1.1 * halfway.items and last.bytes >= 1.4 * halfway.bytes
    return last.bytes - first.bytes >= LEAST_LEAK and (last.items == first.items or swells)


def _course(amounts: list[Point], epoch_ends: list[Point], is_keyed: bool) -> tuple[Course, float, float | None]:
    (start, first), (end, last) = amounts[0], amounts[-1]
    peak = max(amount for _, amount in amounts)
    if peak <= first or end == start:
        return "sawtooth", 0.0, None
    reached = next(step for step, amount in amounts if amount >= peak - 0.002 * (peak - first))
    overall = (peak - first) / (reached - start)
    if any(b < _EMPTIED * a for (_, a), (_, b) in pairwise(amounts)):
        floor = trend(amounts, 1)
        return ("steady", floor.rate, None) if floor.shape == "rising" and last == peak else ("sawtooth", overall, None)
    per_epoch = len(epoch_ends) >= 3 and epoch_ends[-1][1] > epoch_ends[-2][1] > epoch_ends[-3][1]
    if end - reached >= _QUIET_SHARE * end and not per_epoch:
        return "stopped", max((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(amounts)), None
    # Epoch ends are compared with each other, so that growth once an epoch reads as steady.
    points = epoch_ends if len(epoch_ends) >= 3 else amounts
    if len(points) < 3:
        return "irregular", overall, None
    final = points[-1]
    early = min(points[:-2], key=lambda point: abs(point[0] - EARLY * final[0]))
    middle = min((p for p in points[:-1] if p[0] > early[0]), key=lambda point: abs(point[0] - MIDDLE * final[0]))
    before, after = (middle[1] - early[1]) / (middle[0] - early[0]), (final[1] - middle[1]) / (final[0] - middle[0])
    opening = (middle[1] - first) / (middle[0] - start)
    shortfall = (opening - after) * (final[0] - middle[0])  # random variation is about the square root of the count
    if is_keyed and after < _SLOWER * before and shortfall > 3 * sqrt(max(1, final[1] - middle[1])):
        # The rate of new keys is proportional to the number not yet seen. That gives the total number.
        held_before, held_after = (early[1] + middle[1]) / 2, (middle[1] + final[1]) / 2
        return "saturating", after, max(peak, (before * held_after - after * held_before) / (before - after))
    if before > 0 and after >= STEADY * before:
        return "steady", (final[1] - early[1]) / (final[0] - early[0]), None
    return "irregular", overall, None
