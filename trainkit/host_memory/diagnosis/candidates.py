"""Compares the scans of one process, and finds the holders that grew."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import sqrt
from typing import Literal

from trainkit.host_memory.diagnosis.process import (
    EARLY,
    LEAST_LEAK,
    MIDDLE,
    STEADY,
    Phase,
    Point,
    Process,
    interpolate,
    trend,
)
from trainkit.host_memory.records import Holder, Scan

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
