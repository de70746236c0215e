"""Compares a process's censuses and picks out the holders that grew."""

from dataclasses import dataclass
from itertools import pairwise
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
from trainkit.host_memory.records import Census, Holder

Course = Literal["steady", "stopped", "saturating", "sawtooth", "irregular"]

_QUIET_SHARE = 0.2  # of the run without growth, to count as having stopped
_MUCH, _HARDLY_ANY = 0.4, 0.1  # shares of a holder's growth
_EMPTIED = 0.9  # a fall to this share is more than turnover
_SLOWER = 0.93  # the later pace of a cache over its earlier, once new keys get rarer
_PREFETCH_QUEUE = 64  # a queue capped at this or less holds batches in flight


@dataclass
class Suspect:
    """A holder that grew. It is measured in items, or in bytes where it is the items themselves that grow."""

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
    def added(self) -> float:
        return self.peak - self.amounts[0][1]

    @property
    def grown_bytes(self) -> float:
        return self.added * self.bytes_each

    def bytes_at(self, step: float) -> float:
        return interpolate(self.amounts, step) * self.bytes_each


def suspects(process: Process) -> list[Suspect]:
    censuses = process.censuses
    if len(censuses) < 2:
        return []
    paths = dict.fromkeys(path for census in censuses[1:] for path in census.holders)
    found = [suspect for path in paths if (suspect := _suspect(path, censuses))]
    # A list that gains items is the cause of what is in it. A dict whose lists gain items is not.
    found = [s for s in found if not any(_contains(other, s) and not other.in_bytes for other in found)]
    parts = [suspect for suspect in found if suspect.course != "sawtooth"]
    whole = [s for s in found if sum(p.grown_bytes for p in parts if _contains(s, p)) < s.grown_bytes / 2]
    return [s for s in found if not s.in_bytes or s in whole]


def _contains(outer: Suspect, inner: Suspect) -> bool:
    return inner.holder.path.startswith((outer.holder.path + "[", outer.holder.path + "."))


def _suspect(path: str, censuses: list[Census]) -> Suspect | None:
    holders = [census.holders.get(path) for census in censuses]
    if holders[0] == holders[-1] == holders[len(holders) // 2] and holders[0] is not None:
        return None
    sightings = [(census.step, holder) for census, holder in zip(censuses, holders, strict=True) if holder]
    present = [holder for _, holder in sightings]
    largest = max(reversed(present), key=lambda holder: holder.items)
    if largest.kind == "queue" and largest.cap and largest.cap <= _PREFETCH_QUEUE:
        return None
    in_bytes = largest.kind == "array" or _items_swell(sightings)
    if in_bytes:
        largest = max(reversed(present), key=lambda holder: holder.bytes)
    amounts: list[Point] = [
        (census.step, 0 if holder is None else holder.bytes if in_bytes else holder.items)
        for census, holder in zip(censuses, holders, strict=True)
    ]
    if max(amount for _, amount in amounts) <= amounts[0][1]:
        return None
    epoch_ends = [point for point, census in zip(amounts, censuses, strict=True) if census.ends_epoch]
    phase = _phase(amounts, censuses)
    # Counted in the steps of its own phase, a holder does not seem to have stopped during the other.
    own_steps = {census.step: _steps_in(phase, census) for census in censuses}
    curve, ends = ([*{own_steps[int(x)]: y for x, y in points[::-1]}.items()][::-1] for points in (amounts, epoch_ends))
    course, rate, limit = _course(curve, ends, largest.kind in ("mapping", "lru_cache") and not in_bytes)
    rate *= (curve[-1][0] - curve[0][0]) / (amounts[-1][0] - amounts[0][0])
    bytes_each = 1 if in_bytes else largest.bytes / largest.items
    return Suspect(largest, amounts, in_bytes, course, rate, bytes_each, limit, phase)


def _steps_in(phase: Phase | None, census: Census) -> float:
    if phase == "validation":
        return census.validation_steps
    return census.step - census.validation_steps if phase else census.step


def _phase(amounts: list[Point], censuses: list[Census]) -> Phase | None:
    """By its pace between censuses that lie inside one validation."""
    spans = [
        (b.step - a.step, b.validation_steps - a.validation_steps, max(0, after - before))
        for (a, b), ((_, before), (_, after)) in zip(pairwise(censuses), pairwise(amounts), strict=True)
    ]
    inside = [(steps, growth) for steps, validated, growth in spans if validated == steps]
    if not inside:
        return None
    pace = sum(growth for _, growth in inside) / sum(steps for steps, _ in inside)
    share = pace * sum(validated for _, validated, _ in spans) / sum(growth for _, _, growth in spans)
    in_training = sum(growth for _, validated, growth in spans if not validated)
    training_pace = in_training / max(1, sum(steps for steps, validated, _ in spans if not validated))
    if share <= _HARDLY_ANY:
        return "training"
    return "validation" if share >= _MUCH and training_pace <= _HARDLY_ANY * pace else None


def _items_swell(sightings: list[tuple[int, Holder]]) -> bool:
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
    shortfall = (opening - after) * (final[0] - middle[0])  # against chance, which gives about its square root
    if is_keyed and after < _SLOWER * before and shortfall > 3 * sqrt(max(1, final[1] - middle[1])):
        # New keys come in proportion to those not yet seen, which gives the number that there are.
        held_before, held_after = (early[1] + middle[1]) / 2, (middle[1] + final[1]) / 2
        return "saturating", after, max(peak, (before * held_after - after * held_before) / (before - after))
    if before > 0 and after >= STEADY * before:
        return "steady", (final[1] - early[1]) / (final[0] - early[0]), None
    return "irregular", overall, None
