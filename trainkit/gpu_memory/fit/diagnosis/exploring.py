"""Finds the largest batch that fits, and tries the fixes for a job that is too large."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

from trainkit.gpu_memory.fit.diagnosis.accounting import (
    Breakdown,
    Usage,
    budget_for,
    fits,
    fixed_bytes,
    is_state_too_large,
)
from trainkit.gpu_memory.fit.records import Largest, Settings
from trainkit.inject.tracing.records import Trace
from trainkit.report import Fix
from trainkit.report.catalog import remedy
from trainkit.units import format_bytes

Retrace = Callable[[Settings], Trace | str]
LARGEST_TRIED = 1 << 20
_MOST_TRACES = 8
_NEAR, _NEAR_IF_PREDICTABLE = 0.03, 30.0  # how far from a traced size an answer may be, as a share of that size
_USABLE = 0.85  # of a GPU, for tensors. Only a first guess depends on it
_LEAP = 16  # how much larger a batch to try, where the peak has not yet risen with it
_WIDEST_GAP = 1.5  # between a size that fits and the next that does not, for the first to be the answer
_CLOSE_ENOUGH = 0.01  # the prediction itself is no finer
EXPANDABLE = "expandable_segments:True"


def explore(trace: Trace, settings: Settings, retrace: Retrace) -> Iterator[Largest | Fix]:
    if settings.capacity is None:
        return
    yield Largest(0) if is_state_too_large(trace, settings) else largest_batch(trace, settings, retrace)
    if not fits(trace, settings):
        for name, changed in _remedies(trace, settings).items():
            retraced = trace if name == "expandable-segments" else retrace(changed)
            if isinstance(retraced, Trace) and (retraced is trace or _sequence(retraced) != _sequence(trace)):
                yield _modelled_fix(name, retraced, changed)


def _modelled_fix(name: str, trace: Trace, settings: Settings) -> Fix:
    budget, breakdown = budget_for(trace, settings), Breakdown(trace, settings)
    allocated, reserved = breakdown.shown.peak_allocated, breakdown.shown.peak_reserved
    outcome = "this alone is not enough" if breakdown.on_card.failure else "it then may not fit"
    peaks = f"{format_bytes(allocated)} allocated and {format_bytes(reserved)} reserved"
    detail = f"{'it then fits' if budget.fits else outcome}, at {peaks}; plan for {format_bytes(budget.safe_reserved)}"
    fix = remedy(name, detail=f"Modelled: {detail}.")
    return replace(fix, facts={"fits": bool(budget.fits), "peak_allocated_bytes": allocated})


def with_expandable_segments(settings: Settings) -> Settings | None:
    """None if the options already say whether segments expand."""
    if "expandable_segments" in settings.conf:
        return None
    return replace(settings, conf=",".join(filter(None, (settings.conf.strip(" ,"), EXPANDABLE))))


def _remedies(trace: Trace, settings: Settings) -> dict[str, Settings]:
    """The least intrusive first. A script is not changed."""
    only_sharding_helps = is_state_too_large(trace, settings)
    changes = {} if only_sharding_helps else {"expandable-segments": with_expandable_segments(settings)}
    if (loop := settings.loop) and not only_sharding_helps:
        changes |= {
            "fused-optimizer": settings.with_loop(optimizer="AdamW-fused") if loop.optimizer == "AdamW" else None,
            "checkpoint": None if loop.checkpoint else settings.with_loop(checkpoint=True),
            "autocast": None if trace.settings.get("autocast") or loop.weights else settings.with_loop(autocast="bf16"),
        }
    if loop and settings.cards > 1 and loop.shard != "full":
        changes["shard-optimizer"] = None if loop.shard else settings.with_loop(shard="optimizer")
        changes["shard-full"] = settings.with_loop(shard="full")
    return {name: changed for name, changed in changes.items() if changed}


def largest_batch(trace: Trace, settings: Settings, retrace: Retrace) -> Largest:
    """Two traces with the same events give the trace of any size nearby, so the job is started only a few times."""
    if (given := trace.batch_size) is None:
        return Largest(None, f"the batch has no tensor with a dimension {settings.batch_dim} to resize")
    traces, is_fitting = {given: trace}, fits(trace, settings)
    sequences = {given: _sequence(trace)}
    size = _along_the_peaks(traces, settings)
    for _ in range(_MOST_TRACES):
        size = min(max(size, 1), LARGEST_TRIED)
        while size in traces:
            size = _just_over(size)
        retraced = retrace(replace(settings, batch_size=size))
        if isinstance(retraced, str):
            return Largest(None, f"with the batch resized to {size:,}, {retraced}")
        traces[size], sequences[size] = retraced, _sequence(retraced)
        alike = [other for other in traces if other != size and sequences[other] == sequences[size]]
        if not alike:  # other kernels run at this size
            guess = _along_the_peaks(traces, settings)
            size = guess if len(traces) < 3 or abs(guess - size) > 0.3 * size else round(size * 0.97)
            continue
        nearest = min(alike, key=lambda other: abs(other - size))
        found = _search_between(traces, nearest, size, settings)
        if found >= LARGEST_TRIED:
            return Largest(None, f"every batch size that was tried fits, up to {found:,}")
        reach = _NEAR_IF_PREDICTABLE if _is_predictable(traces[nearest], retraced, size / nearest) else _NEAR
        if any(abs(found - each) <= max(1, reach * each) for each in (size, *alike)):
            return Largest(max(found, given) if is_fitting else min(found, given - 1))
        size = found
    # Every size has events of its own, as in a loop over samples. The largest that was seen to fit is safe.
    fitting = [size for size, each in traces.items() if fits(each, settings)]
    if not fitting:
        return Largest(None, "no batch size that was tried fits")
    too_large = min((size for size in traces if size > max(fitting)), default=0)
    if too_large > _WIDEST_GAP * max(fitting) + 1:
        return Largest(None, f"a batch of {max(fitting):,} fits, {too_large:,} does not, and the search ended there")
    return Largest(max(fitting))


def _sequence(trace: Trace) -> list[frozenset[int | None]]:
    """The events without the order of consecutive frees. Autocast frees its cache in an order that varies by run."""
    runs = groupby(trace.events, key=lambda event: "free" if event is not None and event < 0 else event)
    return [frozenset(events) for _, events in runs]


def _is_predictable(first: Trace, second: Trace, factor: float) -> bool:
    """Whether nearly every byte is in an allocation whose growth with the batch size is known."""
    pairs = [(one.size, other.size) for one, other in zip(first.allocations, second.allocations, strict=False)]
    odd = sum(max(pair) for pair in pairs if _power(*pair, factor) is None)
    return abs(factor - 1) > 0.1 and odd < 0.01 * sum(map(max, pairs))


def _power(one: int, other: int, factor: float) -> int | None:
    """An allocation is usually constant, proportional to the batch size, or proportional to its square."""
    return next((power for power in (0, 1, 2) if abs(one * factor**power - other) <= 0.001 * other), None)


def _just_over(size: int) -> int:
    return size + max(1, int(_CLOSE_ENOUGH * size))


def _search_between(traces: dict[int, Trace], first: int, second: int, settings: Settings) -> int:
    """It always tries the same sizes in the same order, so the answer does not depend on the job's own batch size."""

    def is_too_large(size: int) -> bool:
        return not fits(_interpolated(traces[first], traces[second], second / first, size / first), settings)

    exponent = bisect_left(range(LARGEST_TRIED.bit_length()), True, key=lambda power: is_too_large(1 << power))
    if exponent in (0, LARGEST_TRIED.bit_length()):
        return exponent and LARGEST_TRIED
    sizes = range(1 << (exponent - 1), 1 << exponent, max(1, (1 << exponent) // 256))
    return sizes[bisect_left(sizes, True, lo=1, key=is_too_large) - 1]


def _along_the_peaks(traces: dict[int, Trace], settings: Settings) -> int:
    """Where the line through the last two traces' peaks meets the GPU's size."""
    unlimited = replace(settings, capacity=None)
    points = [(size, Usage(trace, unlimited).peak_allocated) for size, trace in list(traces.items())[-2:]]
    (first, low), (size, peak) = [(0, fixed_bytes(traces[points[0][0]])), *points][-2:]
    slope, room = (peak - low) / (size - first), _USABLE * ((settings.capacity or 0) - settings.context)
    return int(size + (room - peak) / slope) if slope > 0 else _LEAP * size


def _interpolated(first: Trace, second: Trace, factor: float, wanted: float) -> Trace:
    """`factor` is the second trace's batch size, and `wanted` the result's. Both are multiples of the first one's."""

    def between(one: int, other: int) -> int:
        power = _power(one, other, factor) or 1
        return max(min(one, 1), round(one + (other - one) * (wanted**power - 1) / (factor**power - 1)))

    allocations = [
        replace(a, size=between(a.size, b.size), workspace=between(a.workspace, b.workspace))
        for a, b in zip(first.allocations, second.allocations, strict=False)
    ]
    to_come = {cause: between(size, second.still_to_come.get(cause, 0)) for cause, size in first.still_to_come.items()}
    return replace(first, allocations=allocations, still_to_come=to_come)
