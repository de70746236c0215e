"""Replays a trace on the allocator model: what the memory at its peak is used for, and how much to plan for."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import get_args

from trainkit.exhibits import Basis
from trainkit.gpu_memory.allocator import Allocator, Block, OutOfMemory
from trainkit.gpu_memory.fit.records import Settings
from trainkit.gpu_memory.growth import Growth, growth_over
from trainkit.gpu_memory.segments import bytes_in
from trainkit.inject.frames import Frame
from trainkit.inject.tracing.records import Allocation, Chip, Kind, Phase, Trace
from trainkit.units import MiB

NCCL_BUFFERS = 2 * 32 * 4 * MiB  # its default buffer, for sending and for receiving, on each of up to 32 channels
_CUBLAS_ON_NEWER_CARDS = 2 * (Chip(capability=(9, 0)).cublas_workspace - Chip().cublas_workspace)
_SEGMENT = 20 * MiB  # the least that the allocator takes for a block of 1 to 10 MiB
# Forward, input gradient and weight gradient. Each kernel's workspace may take a new segment, because tensors have
# split the previous one, or because it is slightly too small.
_CUDNN_KERNELS = 3
# Each part of a budget: its name, and why it is there.
CAUSES = {
    "traced": ("the steps", "the peak of reserved memory in the traced steps"),
    "loop": ("your loop", "if it keeps the model's output, calls `zero_grad` late, or accumulates"),
    "cudnn": ("cuDNN", "the segments that the largest convolution's workspaces may leave in the cache"),
    "placement": ("a safety margin", "one large block may need a new segment, if the requests come in another order"),
    "attention": ("attention", "another GPU or release may pick a kernel whose result has to be copied, and kept"),
    "cublas": ("cuBLAS", "its larger workspaces from compute capability 9.0, since the GPU is not named"),
    "nccl": ("NCCL", "its buffers, which lie outside PyTorch's allocator"),
    "queue": ("a queue", "what a `deque` of tensors gains until it reaches its `maxlen`"),
    "joining": ("validation's results", "memory to join the results of validation, as `torch.cat` does"),
    "prefetch": ("Trainer's batches", "it moves all the batches of one step to the GPU at once"),
    "later epochs": ("later epochs", "the memory that each epoch keeps, up to the last epoch"),
    "epoch": ("the rest of an epoch", "what the training loop would keep from the steps that were skipped"),
}
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")  # the 3 of layers.3.mlp, and not that of conv3.weight


class Usage:
    """A trace on the allocator model: the counters after each event, and the blocks at the end or at a `failure`.

    `labels` has a label for each allocation's block, and `events` is how many to replay.
    """

    def __init__(self, trace: Trace, settings: Settings, labels: Sequence[str] = (), events: int | None = None) -> None:
        self.allocator = allocator = Allocator(settings.conf, settings.capacity, context=settings.context)
        self.blocks: dict[int, Block] = {}  # by the number of the allocation
        self.allocated: list[int] = []
        self.reserved: list[int] = []
        self.failure: OutOfMemory | None = None
        try:
            for event in trace.events[:events]:
                if event is None:
                    allocator.empty_cache()
                elif event >= 0:
                    made, label = trace.allocations[event], labels[event] if labels else ""
                    self.blocks[event] = allocator.malloc(made.size, stream=made.stream, label=label)
                else:
                    allocator.free(self.blocks.pop(~event))
                self.allocated.append(allocator.allocated)
                self.reserved.append(allocator.reserved)
        except OutOfMemory as failure:
            self.failure = failure.with_traceback(None)
        self.peak_allocated, self.peak_reserved = max(self.allocated, default=0), max(self.reserved, default=0)
        self.last_event = len(self.allocated) - 1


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
    peak = Usage(trace, Settings()).peak_allocated
    return growth_over(list(left), alive, lambda end: sum(sizes[number] for number in left[end]), peak)


def fixed_bytes(trace: Trace) -> int:
    """The least that the job holds at any batch size: parameters, gradients and optimizer state, all at once."""
    return most_held(trace, lambda allocation: allocation.kind in ("parameters", "gradients", "optimizer state"))


def is_state_too_large(trace: Trace, settings: Settings) -> bool:
    return settings.capacity is not None and fixed_bytes(trace) + settings.context > settings.capacity


def most_held(trace: Trace, counts: Callable[[Allocation], bool]) -> int:
    held = most = 0
    for event in trace.events:
        if event is not None and counts(allocation := trace.allocations[event if event >= 0 else ~event]):
            held += allocation.size if event >= 0 else -allocation.size
            most = max(most, held)
    return most


class Breakdown:
    """A job that does not fit is `shown` as it would run on a GPU that is large enough."""

    def __init__(self, trace: Trace, settings: Settings) -> None:
        self.trace, self.settings = trace, settings
        self.basis: Basis = "modelled"
        self.on_card = Usage(trace, settings)
        self._shown_settings = replace(settings, capacity=None) if self.on_card.failure else settings
        self.shown = Usage(trace, self._shown_settings) if self.on_card.failure else self.on_card
        self.kinds = kinds(trace)

    @cached_property
    def peak(self) -> Usage:
        """Up to when most is allocated, and of several such moments the one with most reserved."""
        levels = list(zip(self.shown.allocated, self.shown.reserved, strict=True))
        return Usage(self.trace, self._shown_settings, self.kinds, levels.index(max(levels)) + 1)

    @cached_property
    def busiest(self) -> Usage:
        """Up to when most is allocated in a forward or backward pass, which is when modules and lines hold memory."""
        events = (event for phase, span in self.trace.spans() if phase.stage != "optimizer" for event in span)
        event = max(events, key=lambda event: (self.shown.allocated[event], event))
        return self.peak if event == self.peak.last_event else Usage(self.trace, self._shown_settings, events=event + 1)

    @cached_property
    def ledger(self) -> dict[str, int]:
        """Taken when most is allocated. It adds up to the most that nvidia-smi would show."""
        lines, segments = dict.fromkeys(get_args(Kind), 0), self.peak.allocator.segments()
        for block in self.peak.blocks.values():
            lines[block.label] += block.size
        lines |= {"cached": bytes_in(segments, "cached"), "stranded": bytes_in(segments, "stranded")}
        if further := self.shown.peak_reserved - self.peak.allocator.reserved:
            lines["further cache"] = further
        return lines | {"context": self.settings.context}

    def when(self, event: int) -> str:
        phase = phase_at(self.trace, event)
        if phase.stage == "set-up":
            return "while the model moves to the GPU"
        if phase.stage == "validation":
            return "during validation"
        part = "optimizer update" if phase.stage == "optimizer" else f"{phase.stage} pass"
        return f"in step {phase.step + 1}'s {part}"

    def by_module(self) -> list[tuple[str, int, int]]:
        """(path, what its passes hold, what its weights hold), with numbered siblings added together."""
        passing: Counter[str] = Counter()
        lasting: Counter[str] = Counter()
        for index, block in self.busiest.blocks.items():
            if (module := self.trace.allocations[index].module) is not None:
                path = _LAYER_NUMBER.sub("*", module)
                (passing if self.kinds[index] in ("activations", "temporaries") else lasting)[path] += block.size
        return [(path, passing[path], lasting[path]) for path, _ in (passing + lasting).most_common()]

    def by_line(self) -> list[tuple[Frame, int, int]]:
        """(line, bytes, tensors)"""
        sizes: dict[Frame, list[int]] = defaultdict(list)
        for index, block in self.busiest.blocks.items():
            if site := self.trace.allocations[index].site:
                sizes[replace(site, function="")].append(block.size)
        return sorted(((site, sum(held), len(held)) for site, held in sizes.items()), key=lambda row: -row[1])


@dataclass(frozen=True)
class Budget:
    safe_reserved: int
    fits: bool | None
    parts: dict[str, int]  # they add up to what a GPU without a limit would see reserved


def budget_for(trace: Trace, settings: Settings) -> Budget:
    unlimited = replace(settings, capacity=None)
    plain, *others = (Usage(loop, unlimited).peak_reserved for loop in _loops(trace, settings))
    looping = max([plain, *others])
    segments = 1 if "expandable_segments:True" in settings.conf else _CUDNN_KERNELS
    cudnn = segments * max((allocation.workspace for allocation in trace.allocations), default=0)
    parts = {"traced": plain, "loop": looping - plain, "cudnn": cudnn} | _allowances(trace, settings)
    parts = {cause: size for cause, size in parts.items() if size}
    total = sum(parts.values())
    if settings.capacity is None:
        return Budget(total, None, parts)
    # On a full GPU the allocator gives back its cache, so a job can run on less than it would reserve.
    room, does_fit = settings.capacity - settings.context, fits(trace, settings)
    return Budget(min(total, room) if does_fit else max(total, room + 1), does_fit, parts)


def fits(trace: Trace, settings: Settings) -> bool:
    """A full GPU releases the segments that earlier workspaces left, so it needs room for only one at a time."""
    narrowed = replace(settings, context=settings.context + sum(_allowances(trace, settings).values()))
    return not any(Usage(_with_workspaces(loop), narrowed).failure for loop in reversed([*_loops(trace, settings)]))


def _allowances(trace: Trace, settings: Settings) -> dict[str, int]:
    passing = (trace.allocations[~event] for event in trace.events if event is not None and event < 0)
    largest = max((allocation.size for allocation in passing), default=0)
    return {
        "placement": _SEGMENT if "expandable_segments:True" in settings.conf else max(largest, _SEGMENT),
        "attention": most_held(trace, lambda allocation: allocation.is_attention),
        "cublas": 0 if settings.chip else _CUBLAS_ON_NEWER_CARDS,
        "nccl": NCCL_BUFFERS if "nccl" in trace.caveats else 0,
        **{cause: size for cause, size in trace.still_to_come.items() if size >= MiB},
    }


def _loops(trace: Trace, settings: Settings) -> Iterator[Trace]:
    """Another loop runs the same operators and only frees later, so its trace is made by moving frees."""
    yield trace
    if settings.loop:
        yield _holding_on(trace, lambda item: item.is_output or _is_gradient(item))
        yield _accumulating(_holding_on(trace, lambda item: item.is_output))


def _is_gradient(allocation: Allocation) -> bool:
    return allocation.kind == "gradients" and allocation.module is not None  # DDP's buckets belong to no module


def _holding_on(trace: Trace, is_held: Callable[[Allocation], bool]) -> Trace:
    """As `outputs = model(x)` and a late `zero_grad` do: until the next forward pass has ended."""
    forward_ends = [span.stop for phase, span in trace.spans() if phase.stage == "forward"]
    events: list[int | None] = []
    due: dict[int, int] = {}
    delayed: dict[int, list[int | None]] = defaultdict(list)
    next_end = dict(pairwise([*forward_ends, len(trace.events)]))
    until = 0
    for phase, span in trace.spans():
        events += delayed.pop(span.start, ())
        until = next_end[span.stop] if phase.stage == "forward" else until
        for position in span:
            event = trace.events[position]
            if event is not None and event >= 0 and is_held(trace.allocations[event]):
                due[event] = until
            is_early = event is not None and event < 0 and position < due.get(~event, 0)
            (delayed[due[~event]] if event is not None and is_early else events).append(event)
    return replace(trace, events=events)


def _accumulating(trace: Trace) -> Trace:
    """The first gradients stay for good. Each later one is added to them, and gone once the next is made."""
    events: list[int | None] = []
    is_first, latest = True, None
    for event in trace.events:
        if event is None or not _is_gradient(trace.allocations[event if event >= 0 else ~event]):
            events.append(event)
        elif event >= 0:
            events += [event] if latest is None else [event, ~latest]
            latest = None if is_first else event
        else:
            events += [] if latest is None else [~latest]
            is_first, latest = False, None
    return replace(trace, events=events)


def _with_workspaces(trace: Trace) -> Trace:
    allocations, events = list(trace.allocations), []
    for event in trace.events:
        events.append(event)
        if event is not None and event >= 0 and (made := allocations[event]).workspace:
            events += [len(allocations), ~len(allocations)]
            allocations.append(Allocation(made.workspace, stream=made.stream))
    return replace(trace, allocations=allocations, events=events)
