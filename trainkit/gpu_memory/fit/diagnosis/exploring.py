"""What would fit: the largest batch, and the remedies for a job that is too large."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from trainkit.gpu_memory.fit.diagnosis.accounting import fixed_bytes, replay
from trainkit.gpu_memory.fit.diagnosis.safety import budget_for, fits
from trainkit.gpu_memory.fit.records import Largest, Settings, TriedRemedy
from trainkit.inject.tracing.records import Trace

Retrace = Callable[[Settings], Trace | str]
LARGEST_TRIED = 1 << 20
_MOST_TRACES = 16
_LEAP = 16  # how much larger a batch to try, where the peak has not yet risen with it
_BELOW_FAILING = 0.9  # the share of a failing size to try, where the line through the peaks points above it
_CLOSE_ENOUGH = 0.01  # the prediction itself is no finer
EXPANDABLE = "expandable_segments:True"


def explore(trace: Trace, settings: Settings, retrace: Retrace) -> Iterator[Largest | TriedRemedy]:
    if settings.capacity is None:
        return
    is_state_too_large = fixed_bytes(trace) + settings.context > settings.capacity
    yield Largest(0) if is_state_too_large else largest_batch(trace, settings, retrace)
    if not fits(trace, settings):
        for name, changed in _remedies(trace, settings, is_state_too_large).items():
            retraced = trace if name == "expandable-segments" else retrace(changed)
            if isinstance(retraced, Trace) and (retraced is trace or retraced.events != trace.events):
                budget, on_card = budget_for(retraced, changed), replay(retraced, changed)
                needed = replay(retraced, replace(changed, capacity=None)) if on_card.failure else on_card
                peaks = needed.peak_allocated, needed.peak_reserved
                yield TriedRemedy(name, bool(budget.fits), not on_card.failure, *peaks, budget.safe_reserved)


def with_expandable_segments(settings: Settings) -> Settings | None:
    """None if the options already say whether segments expand."""
    if "expandable_segments" in settings.conf:
        return None
    return replace(settings, conf=",".join(filter(None, (settings.conf.strip(" ,"), EXPANDABLE))))


def _remedies(trace: Trace, settings: Settings, is_state_too_large: bool) -> dict[str, Settings]:
    """The least intrusive first. A script is not changed."""
    changes = {} if is_state_too_large else {"expandable-segments": with_expandable_segments(settings)}
    if (loop := settings.loop) and not is_state_too_large:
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
    """A size that was traced and fits, where the next one, or one at most 1% larger, was traced and does not."""
    if trace.batch_size is None:
        return Largest(None, f"the batch has no tensor with a dimension {settings.batch_dim} to resize")
    size, fitting, failing = trace.batch_size, 0, LARGEST_TRIED + 1
    traces: list[tuple[int, Trace]] = []
    for _ in range(_MOST_TRACES):
        fitting, failing = (size, failing) if fits(trace, settings) else (fitting, size)
        if fitting >= LARGEST_TRIED:
            return Largest(None, f"even {fitting:,} samples fit")
        if failing <= _just_over(fitting):
            return Largest(fitting)
        traces = [*traces[-1:], (size, trace)]
        size = min(max(_guess(traces, settings, fitting, failing), _just_over(fitting)), failing - 1)
        retraced = retrace(replace(settings, batch_size=size))
        if isinstance(retraced, str):
            return Largest(None, f"with dimension {settings.batch_dim} of the batch resized to {size:,}, {retraced}")
        trace = retraced
    return Largest(None, f"the search did not settle: {fitting:,} samples fit and {failing:,} do not")


def _just_over(size: int) -> int:
    return size + max(1, int(_CLOSE_ENOUGH * size))


def _guess(traces: list[tuple[int, Trace]], settings: Settings, fitting: int, failing: int) -> int:
    """The size to trace next. Tracing is slow, so sizes are tried first on traces made by interpolation."""
    (first_size, first), (size, trace) = traces[0], traces[-1]
    if first is not trace and first.events == trace.events:
        while failing > _just_over(fitting):
            middle = (fitting + failing) // 2 if failing <= 4 * max(fitting, 1) else 2 * max(fitting, 1)
            between = _interpolated(first, trace, (middle - first_size) / (size - first_size))
            fitting, failing = (middle, failing) if fits(between, settings) else (fitting, middle)
        return fitting

    # Until two traces have the same events, follow the line through their peaks.
    unlimited = replace(settings, capacity=None)
    peak = budget_for(trace, unlimited).safe_reserved
    first_size, first_peak = (
        (0, fixed_bytes(trace)) if first is trace else (first_size, budget_for(first, unlimited).safe_reserved)
    )
    slope = (peak - first_peak) / (size - first_size)
    guess = int(size + ((settings.capacity or 0) - settings.context - peak) / slope) if slope > 0 else _LEAP * size
    if guess < failing or failing > LARGEST_TRIED:
        return guess
    return max(int(_BELOW_FAILING * failing), (fitting + failing) // 2)


def _interpolated(first: Trace, second: Trace, share: float) -> Trace:
    def between(one: int, other: int) -> int:
        return max(min(one, 1), round(one + share * (other - one)))

    allocations = [
        replace(a, size=between(a.size, b.size), workspace=between(a.workspace, b.workspace))
        for a, b in zip(first.allocations, second.allocations, strict=False)
    ]
    to_come = {cause: between(size, second.still_to_come.get(cause, 0)) for cause, size in first.still_to_come.items()}
    return replace(first, allocations=allocations, still_to_come=to_come)
