"""Works out the memory to plan for: the traced peak, plus a margin for each part that is not modelled."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from trainkit.gpu_memory.fit.diagnosis.accounting import most_held, replay
from trainkit.gpu_memory.fit.records import Settings
from trainkit.inject.tracing.records import Allocation, Chip, Trace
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


@dataclass(frozen=True)
class Budget:
    safe_reserved: int
    fits: bool | None
    parts: dict[str, int]  # they add up to what a GPU without a limit would see reserved


def budget_for(trace: Trace, settings: Settings) -> Budget:
    unlimited = replace(settings, capacity=None)
    plain, *others = (replay(loop, unlimited).peak_reserved for loop in _loops(trace, settings))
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
    return not any(replay(_with_workspaces(loop), narrowed).failure for loop in reversed([*_loops(trace, settings)]))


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
