"""Replays a trace on the allocator model, and says what the memory at its peak is used for."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import get_args

from trainkit.exhibits import Basis
from trainkit.gpu_memory.allocator import Allocator, Block, OutOfMemory
from trainkit.gpu_memory.fit.records import Settings
from trainkit.gpu_memory.growth import Growth, growth_over
from trainkit.gpu_memory.segments import Segment, bytes_in
from trainkit.inject.frames import Frame
from trainkit.inject.tracing.records import Allocation, Kind, Phase, Trace


@dataclass
class Usage:
    """The allocator's counters after each event. It ends early at a `failure`."""

    allocated: list[int] = field(default_factory=list)
    reserved: list[int] = field(default_factory=list)
    failure: OutOfMemory | None = None

    @property
    def peak_allocated(self) -> int:
        return max(self.allocated, default=0)

    @property
    def peak_reserved(self) -> int:
        return max(self.reserved, default=0)

    @property
    def fullest(self) -> int:
        """The event after which most is allocated, and of several such the one with most reserved."""
        return max(range(len(self.reserved)), key=lambda event: (self.allocated[event], self.reserved[event]))


@dataclass(frozen=True)
class Moment:
    """The allocator after one event: its segments, and the size of each allocation's block."""

    event: int
    segments: list[Segment]
    blocks: dict[int, int]


def _allocator(settings: Settings) -> Allocator:
    return Allocator(settings.conf, settings.capacity, context=settings.context if settings.capacity else 0)


def _apply(event: int | None, trace: Trace, allocator: Allocator, blocks: dict[int, Block], label: str = "") -> None:
    if event is None:
        allocator.empty_cache()
    elif event >= 0:
        allocation = trace.allocations[event]
        blocks[event] = allocator.malloc(allocation.size, stream=allocation.stream, label=label)
    else:
        allocator.free(blocks.pop(~event))


def replay(trace: Trace, settings: Settings) -> Usage:
    allocator, outcome = _allocator(settings), Usage()
    blocks: dict[int, Block] = {}
    try:
        for event in trace.events:
            _apply(event, trace, allocator, blocks)
            outcome.allocated.append(allocator.allocated)
            outcome.reserved.append(allocator.reserved)
    except OutOfMemory as failure:
        outcome.failure = failure.with_traceback(None)
    return outcome


def moment(trace: Trace, settings: Settings, last_event: int, kind_of: list[Kind]) -> Moment:
    allocator = _allocator(settings)
    blocks: dict[int, Block] = {}
    for event in trace.events[: last_event + 1]:
        _apply(event, trace, allocator, blocks, kind_of[event] if event is not None and event >= 0 else "")
    return Moment(last_event, allocator.segments(), {index: block.size for index, block in blocks.items()})


def phase_at(trace: Trace, event: int) -> Phase:
    return trace.phases[bisect_right(trace.phases, event, key=lambda phase: phase.start) - 1]


def kinds(trace: Trace) -> list[Kind]:
    """An activation is what outlives the forward pass that made it, or what a checkpoint computes again."""
    found: list[Kind] = [allocation.kind or "temporaries" for allocation in trace.allocations]
    for phase, span in trace.spans():
        events = [event for event in trace.events[span.start : span.stop] if event is not None]
        freed = {~event for event in events if event < 0}
        for index in (event for event in events if event >= 0 and trace.allocations[event].kind is None):
            recomputed = phase.stage == "backward" and trace.allocations[index].module is not None
            if phase.stage == "set-up":
                found[index] = "temporaries" if trace.allocations[index].holder else "parameters"
            elif recomputed or (phase.stage == "forward" and index not in freed) or phase.stage == "validation":
                found[index] = "activations"
    return found


def _left_behind(trace: Trace) -> dict[int, dict[int, int]]:
    """At each step's last event, when each allocation was made that is alive and is no weight, gradient or state."""
    ends, alive, found = set(trace.step_ends()), {}, {}
    for position, event in enumerate(trace.events):
        if event is not None and event >= 0 and trace.allocations[event].kind is None:
            alive[event] = position
        elif event is not None and event < 0:
            alive.pop(~event, None)
        if position in ends:
            found[position] = dict(alive)
    return found


def may_grow(trace: Trace) -> bool:
    """Whether every step left more tensors behind than the one before."""
    counts = [len(alive) for alive in _left_behind(trace).values()]
    return len(counts) > 1 and all(before < after for before, after in pairwise(counts))


def growth_in(trace: Trace) -> Growth | None:
    left, sizes = _left_behind(trace), [allocation.size for allocation in trace.allocations]
    alive = ((number, born, sizes[number]) for number, born in left[max(left)].items()) if left else ()
    peak = replay(trace, Settings()).peak_allocated
    return growth_over(list(left), alive, lambda end: sum(sizes[number] for number in left[end]), peak)


def fixed_bytes(trace: Trace) -> int:
    """The least that the job holds at any batch size: parameters, gradients and optimizer state, all at once."""
    return most_held(trace, lambda allocation: allocation.kind in ("parameters", "gradients", "optimizer state"))


def most_held(trace: Trace, counts: Callable[[Allocation], bool]) -> int:
    held = most = 0
    for event in trace.events:
        if event is not None and counts(allocation := trace.allocations[event if event >= 0 else ~event]):
            held += allocation.size if event >= 0 else -allocation.size
            most = max(most, held)
    return most


_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")  # the 3 of layers.3.mlp, and not that of conv3.weight


@dataclass
class Breakdown:
    """A job that does not fit is shown as it would run on a GPU that is large enough."""

    trace: Trace
    settings: Settings
    basis: Basis
    context_is_measured: bool = False

    @cached_property
    def on_card(self) -> Usage:
        return replay(self.trace, self.settings)

    @cached_property
    def _shown_settings(self) -> Settings:
        return replace(self.settings, capacity=None) if self.on_card.failure else self.settings

    @cached_property
    def shown(self) -> Usage:
        return replay(self.trace, self._shown_settings) if self.on_card.failure else self.on_card

    @cached_property
    def kinds(self) -> list[Kind]:
        return kinds(self.trace)

    @cached_property
    def peak(self) -> Moment:
        return moment(self.trace, self._shown_settings, self.shown.fullest, self.kinds)

    @cached_property
    def ledger(self) -> dict[str, int]:
        """Taken when most is allocated. It adds up to the most that nvidia-smi would show."""
        lines = dict.fromkeys(get_args(Kind), 0)
        for index, size in self.peak.blocks.items():
            lines[self.kinds[index]] += size
        lines |= {
            "cached": bytes_in(self.peak.segments, "cached"),
            "stranded": bytes_in(self.peak.segments, "stranded"),
        }
        if further := self.shown.peak_reserved - self.shown.reserved[self.peak.event]:
            lines["further cache"] = further
        return lines | {"context": self.settings.context}

    @cached_property
    def busiest(self) -> Moment:
        """When most is allocated during a forward or backward pass, which is when modules and lines hold memory."""
        events = (event for phase, span in self.trace.spans() if phase.stage != "optimizer" for event in span)
        event = max(events, key=lambda event: (self.shown.allocated[event], event))
        return self.peak if event == self.peak.event else moment(self.trace, self._shown_settings, event, self.kinds)

    def when(self, event: int) -> str:
        phase = phase_at(self.trace, event)
        if phase.stage == "set-up":
            return "while the model moves to the GPU"
        if phase.stage == "validation":
            return "during validation"
        return (
            f"in step {phase.step + 1}'s {'optimizer update' if phase.stage == 'optimizer' else phase.stage + ' pass'}"
        )

    def by_module(self) -> list[tuple[str, int, int]]:
        """(path, what its passes hold, what its weights hold), with numbered siblings added together."""
        passing: Counter[str] = Counter()
        lasting: Counter[str] = Counter()
        for index, size in self.busiest.blocks.items():
            if (module := self.trace.allocations[index].module) is not None:
                path = _LAYER_NUMBER.sub("*", module)
                (passing if self.kinds[index] in ("activations", "temporaries") else lasting)[path] += size
        return [(path, passing[path], lasting[path]) for path, _ in (passing + lasting).most_common()]

    def by_line(self) -> list[tuple[Frame, int, int]]:
        """(line, bytes, tensors)"""
        sizes: dict[Frame, list[int]] = defaultdict(list)
        for index, size in self.busiest.blocks.items():
            if site := self.trace.allocations[index].site:
                sizes[replace(site, function="")].append(size)
        return sorted(((site, sum(held), len(held)) for site, held in sizes.items()), key=lambda row: -row[1])
