"""Finds what a recording shows: its steps, the lines that hold or leak memory, and why an allocation failed."""

import shlex
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import pairwise

from trainkit.exhibits import Listing, Table
from trainkit.gpu_memory.allocator import OutOfMemory, cause_alone
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT
from trainkit.gpu_memory.growth import growth_over
from trainkit.gpu_memory.replay.layout import segments_at
from trainkit.gpu_memory.replay.recording import (
    BEFORE,
    Failure,
    Recording,
    Stack,
    in_module,
    in_optimizer,
    name_of,
    own_line,
    site,
)
from trainkit.gpu_memory.replay.replays import Alternative, capped, job_continued, room_at
from trainkit.gpu_memory.segments import Segment, bytes_in, segment_map
from trainkit.gpu_memory.settings import LARGEST_SMALL_BLOCK, parse_conf
from trainkit.logs.shortage import finding_id
from trainkit.report import Finding, Fix, Location
from trainkit.report.catalog import remedy
from trainkit.units import format_bytes, plural

MOST_HOLDERS = 8
_MOST_FRAMES = 12
_MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")

_FEWEST_REPEATS = 3
_LEAST_SPAN = 1 / 3  # of the trace, for a loop to be the job's main one
_OUTLIERS = 0.1  # a validation pass or a checkpoint stretches a few steps
_MOST_UNEVEN = 3  # the longest of the other steps, over the shortest
_MOST_ROWS = 10

_SHARE_TO_EXPLAIN = 0.75  # of stranded memory
_NEED_LESS = replace(remedy("need-less"), id="use-less-memory")


class Anchor(IntEnum):
    """What separates the steps, from the most reliable sign to the least."""

    OPTIMIZER = 0
    OUTER_LOOP = 1  # a line outside every module; it may still loop over frames or tokens
    UNKNOWN = 2  # a size that recurs, where there are no stacks
    MODULE = 3  # a line that may run once per layer


@dataclass(frozen=True)
class Steps:
    """`ends` holds the event at the same point of each pass through the loop."""

    ends: list[int]
    anchor: Anchor
    per_step: int | None = None  # the rise in allocated memory; None if there are too few steps to say
    kept: list[int] = field(default_factory=list)  # the blocks that accumulate, if some do

    @property
    def by_optimizer(self) -> bool:
        return self.anchor is Anchor.OPTIMIZER

    @property
    def noun(self) -> str:
        return "step" if self.by_optimizer else "repeat"


def find_steps(recording: Recording) -> Steps | None:
    annotated = Steps(recording.optimizer_steps, Anchor.OPTIMIZER)
    if len(annotated.ends) >= _FEWEST_REPEATS:
        return _judged(recording, annotated)
    few, recurring = annotated if annotated.ends else _steps_by_stacks(recording), _recurrence(recording)
    judged = _judged(recording, recurring) if recurring else None
    # Beside a step or two, another loop is of interest only if it accumulates memory, as a validation loop may.
    if judged and (not 0 < len(few.ends) < _FEWEST_REPEATS or (judged.kept and not judged.by_optimizer)):
        return judged
    return few if few.ends else None


def _judged(recording: Recording, steps: Steps) -> Steps:
    # A forward pass also accumulates blocks layer by layer, but it frees them before the trace ends.
    blocks, until = recording.blocks, steps.ends[-1] if steps.by_optimizer else recording.events - 1
    alive = ((number, blocks.born[number], blocks.size[number]) for number in in_use_at(recording, until))
    growth = growth_over(steps.ends, alive, recording.allocated_at, recording.peak_allocated)
    if growth is None:
        return steps
    return replace(steps, per_step=growth.per_step, kept=[] if steps.anchor is Anchor.MODULE else growth.kept)


def _split_by_optimizer(recording: Recording) -> tuple[list[int], list[int]]:
    """The events at which an optimizer allocated, and those at which anything else did."""
    updating = [in_optimizer(stack) for stack in recording.stacks]
    inside: list[int] = []
    outside: list[int] = []
    for born, stack in zip(recording.blocks.born, recording.blocks.stack, strict=True):
        if born != BEFORE:
            (inside if updating[stack] else outside).append(born)
    return inside, outside


def _steps_by_stacks(recording: Recording) -> Steps:
    return Steps(_ends_of_bursts(*_split_by_optimizer(recording)), Anchor.OPTIMIZER)


def _recurrence(recording: Recording) -> Steps | None:
    """Steps, found from an allocation that repeats at regular intervals."""
    blocks = recording.blocks
    has_stacks = any(blocks.stack)
    events = defaultdict(list)
    for born, key in zip(blocks.born, blocks.stack if has_stacks else blocks.requested, strict=True):
        if born != BEFORE and key:
            events[key].append(born)
    candidates, passes = [], _split_by_optimizer(recording)[1]
    for key, occurrences in events.items():
        anchor = _anchor(recording.stacks[key]) if has_stacks else Anchor.UNKNOWN
        ends = _ends_of_bursts(occurrences, passes) if anchor is Anchor.OPTIMIZER else occurrences
        if _even(ends, recording.events):
            candidates.append(Steps(ends, anchor))
    # Many lines run once a step and few run once every ten, so the commonest count is the loop's own.
    votes = Counter(len(steps.ends) for steps in candidates)
    return min(candidates, key=lambda steps: (steps.anchor, -votes[len(steps.ends)], len(steps.ends)), default=None)


def _anchor(stack: Stack) -> Anchor:
    if in_optimizer(stack):
        return Anchor.OPTIMIZER
    return Anchor.OUTER_LOOP if own_line(stack) and not in_module(stack) else Anchor.MODULE


def _ends_of_bursts(occurrences: list[int], passes: list[int]) -> list[int]:
    """An optimizer's line runs once per parameter. It is another step only once something else has allocated."""
    pairs = pairwise(occurrences)
    return [one for one, other in pairs if bisect_left(passes, one) < bisect_left(passes, other)] + occurrences[-1:]


def _even(occurrences: list[int], events: int) -> bool:
    if len(occurrences) < _FEWEST_REPEATS or occurrences[-1] - occurrences[0] < _LEAST_SPAN * events:
        return False
    gaps = sorted(after - before for before, after in pairwise(occurrences[1:]))
    outliers = int(_OUTLIERS * len(gaps))
    return gaps[-1 - outliers] <= _MOST_UNEVEN * gaps[outliers]


def step_table(recording: Recording, steps: Steps) -> Table:
    count = len(steps.ends)
    shown = sorted({round(row * (count - 1) / (_MOST_ROWS - 1)) for row in range(_MOST_ROWS)})
    rows, previous = [], None
    for step in shown:
        end, start = steps.ends[step], steps.ends[step - 1] if step else BEFORE
        level, peak = recording.allocated_at(end), max(recording.allocated[start + 1 : end + 2])
        change = "" if previous is None else f"{'+' if level > previous else ''}{format_bytes(level - previous)}"
        sizes = format_bytes(level), change, format_bytes(peak), format_bytes(recording.reserved_at(end))
        rows.append([f"{step + 1:,}", *sizes])
        previous = level
    columns = [steps.noun.capitalize(), "Allocated at its end", "Change", "Peak allocated", "Reserved"]
    from_repeats = "The trace shows no optimizer, so the repeats were found from a regular allocation."
    caption = "" if steps.by_optimizer else from_repeats
    title = f"From {steps.noun} to {steps.noun}, over {plural(count, steps.noun)}"
    return Table(title, columns, rows, "recorded", caption=caption, folded=not steps.kept)


def growth_finding(recording: Recording, steps: Steps) -> Finding:
    found = holders(recording, steps.kept)
    named = [holder for holder in found[:3] if holder.stack]
    detail = (
        f"Blocks that were allocated in {steps.noun}s 3 to {len(steps.ends) - 1:,} are still in use at the end of "
        f"{steps.noun} {len(steps.ends):,}. They total {format_bytes(sum(holder.size for holder in found))}. "
    )
    detail += (
        "This is probably a leak, but a buffer that is not yet full would look the same."
        if steps.by_optimizer
        else "That is a leak if the repeats are batches. It can be normal if they are layers, frames or tokens."
    )
    return Finding(
        "cuda-memory-growth",
        f"Allocated GPU memory grows by {format_bytes(steps.per_step)} every {steps.noun}",
        detail,
        names=[holder.name for holder in named],
        locations=[place for holder in named for place in locations(holder.stack, f"{format_bytes(holder.size)} kept")],
        facts={"growth_bytes_per_step": steps.per_step, "steps": len(steps.ends)},
        fixes=[replace(remedy("release-tensors"), id="drop-references")],
        exhibits=[holder_table(found, f"Memory that the {steps.noun}s do not free")],
    )


@dataclass(frozen=True)
class AllocationSite:
    name: str
    size: int
    blocks: int
    stack: Stack  # of all the stacks through this line, the one that holds the most


def in_use_at(recording: Recording, event: int) -> list[int]:
    return [number for number in recording.blocks.held_at(event) if recording.blocks.freed[number] > event]


def holders(recording: Recording, numbers: Iterable[int]) -> list[AllocationSite]:
    """The blocks grouped by the line that allocated them, the largest group first."""
    blocks, names = recording.blocks, {}
    sizes: dict[str, Counter[int]] = defaultdict(Counter)
    counts: Counter[str] = Counter()
    for number in numbers:
        stack, earlier = key = blocks.stack[number], blocks.born[number] == BEFORE
        if key not in names:
            nameless = "(allocated before the trace)" if earlier and recording.events else "(no stack recorded)"
            frame = site(recording.stacks[stack])
            names[key] = name_of(frame) if frame else nameless
        sizes[names[key]][stack] += blocks.size[number]
        counts[names[key]] += 1
    found = (
        AllocationSite(name, by_stack.total(), counts[name], recording.stacks[by_stack.most_common(1)[0][0]])
        for name, by_stack in sizes.items()
    )
    return sorted(found, key=lambda holder: -holder.size)


def holder_table(found: list[AllocationSite], title: str, folded: bool = False) -> Table:
    total, rest = sum(holder.size for holder in found), found[MOST_HOLDERS:]
    rows = [(_described(holder), holder.size, holder.blocks) for holder in found[:MOST_HOLDERS]]
    if rest:
        rows.append((plural(len(rest), "other line"), sum(h.size for h in rest), sum(h.blocks for h in rest)))
    cells = [[name, format_bytes(size), f"{size / total:.0%}", f"{count:,}"] for name, size, count in rows]
    caption = ""
    if any(holder.name == "(no stack recorded)" for holder in found) and any(holder.stack for holder in found):
        caption = "The snapshot often has no line of code for a gradient, because backward runs in another thread."
    return Table(title, ["Allocated at", "Size", "Share", "Blocks"], cells, "recorded", caption=caption, folded=folded)


def stack_listing(found: list[AllocationSite], title: str) -> Listing:
    paragraphs = []
    for holder in [holder for holder in found[:MOST_HOLDERS] if holder.stack]:
        frames = [f"  {name_of(frame)}" for frame in holder.stack if frame.function not in _MODULE_CALLS]
        if len(frames) > _MOST_FRAMES:
            frames[_MOST_FRAMES:] = [f"  and {len(frames) - _MOST_FRAMES} more"]
        paragraphs.append("\n".join([f"{format_bytes(holder.size)} at {holder.name}", *frames]))
    return Listing("\n\n".join(paragraphs), title, folded=True)


def locations(stack: Stack, note: str) -> list[Location]:
    frame = own_line(stack) or site(stack)
    return [Location(frame.file, frame.line, note=note)] if frame and frame.file else []


def _described(holder: AllocationSite) -> str:
    if not holder.stack:
        return holder.name
    caller = own_line(holder.stack)
    return f"`{holder.name}`" + (f", from `{name_of(caller)}`" if caller and name_of(caller) != holder.name else "")


def recorded_failure(recording: Recording, failure: Failure, alternatives: list[Alternative]) -> Finding:
    allocated, reserved = recording.allocated_at(failure.event), recording.reserved_at(failure.event)
    room, segments = room_at(recording, failure), segments_at(recording, failure.event)
    cause = cause_alone(OutOfMemory(failure.size, allocated, reserved, room), ASSUMED_CONTEXT)
    fragmented = cause == "fragmentation"
    request = format_bytes(failure.size)
    if fragmented:
        headline = f"A request for {request} failed with {format_bytes(reserved - allocated)} reserved but unusable"
    else:
        headline = f"A request for {request} failed with {format_bytes(allocated)} already in use"
    sentences = [_why(failure, segments, allocated, room, fragmented), _room(recording, failure, room)]
    if len(recording.failures) > 1:
        sentences.append(f"This is the last of {plural(len(recording.failures), 'failed request')} in the trace.")
    if job_continued(recording, failure):
        sentences.append(
            "The job caught the error and continued. cuDNN does this when it tries a workspace that is too large."
        )
    fixes = [] if fragmented else [_NEED_LESS]
    if alternatives and alternatives[0].gets_past_failure:
        sentences.append(
            "In a replay from an empty cache, this request succeeds even with the job's own options. So the trace "
            "cannot show which option would have prevented the failure."
        )
        if fragmented and not parse_conf(recording.conf).expandable:
            fixes.append(_conf_fix(alternatives[1].conf, "This usually helps. To test it, record from the start."))
    else:
        detail = "In the replay, the request then succeeds (modelled). The job may need more memory later."
        fixes += [_conf_fix(other.conf, detail) for other in alternatives if other.gets_past_failure][:2]
    in_use = in_use_at(recording, failure.event)
    found = holders(recording, _blocks_that_strand(recording, in_use, segments) if fragmented else in_use)
    names = [holder.name for holder in found[:3] if holder.stack]
    if names:
        which = "the blocks that split the free memory" if fragmented else "the most memory"
        sentences.append(f"The lines below allocated {which}.")
    return Finding(
        finding_id(cause),
        headline,
        " ".join(sentences),
        names=names,
        locations=locations(recording.stacks[failure.stack], "the request that failed"),
        facts={
            "requested_bytes": failure.size,
            "allocated_bytes": allocated,
            "reserved_bytes": reserved,
            "free_bytes": failure.device_free,
            "event": failure.event + 1,
        },
        fixes=fixes or [_NEED_LESS],
        exhibits=[segment_map(segments, "Segments when the request failed", "recorded")],
    )


def modelled_failure(error: OutOfMemory, gpu: int, needed: int, alternatives: list[Alternative]) -> Finding:
    """`needed` is the most that the trace has allocated at once."""
    fitting = [other.conf for other in alternatives if other.on_gpu and other.on_gpu.error is None]
    cause = cause_alone(error, ASSUMED_CONTEXT, needed)
    detail = (
        f"In the replay, a request for {format_bytes(error.requested)} fails with {format_bytes(error.allocated)} in "
        f"use and {format_bytes(error.reserved - error.allocated)} reserved but unusable. The trace needs "
        f"{format_bytes(needed)} at its peak. PyTorch can use {format_bytes(error.limit)} of this GPU, if the CUDA "
        f"context takes {format_bytes(ASSUMED_CONTEXT)}."
    )
    return Finding(
        finding_id(cause),
        f"On a GPU with {format_bytes(gpu)}, this trace would run out of memory (modelled)",
        detail,
        facts={"modelled_requested_bytes": error.requested, "modelled_room_bytes": error.limit},
        fixes=[_conf_fix(conf, "The whole trace then fits on that GPU (modelled).") for conf in fitting[:2]]
        or [_NEED_LESS],
    )


def _blocks_that_strand(recording: Recording, in_use: list[int], segments: list[Segment]) -> list[int]:
    """The blocks in the few segments that strand most of the unusable memory."""
    numbers = {recording.blocks.address[number]: number for number in in_use}
    found, left = [], bytes_in(segments, "stranded") * _SHARE_TO_EXPLAIN
    for segment in sorted(segments, key=lambda segment: -bytes_in([segment], "stranded")):
        found += [numbers[piece.address] for piece in segment.pieces if piece.state == "used"]
        if (left := left - bytes_in([segment], "stranded")) <= 0:
            break
    return found


def _why(failure: Failure, segments: list[Segment], allocated: int, room: int, fragmented: bool) -> str:
    if not fragmented:
        if allocated + failure.size > room:
            return f"The tensors and the request together need {format_bytes(allocated + failure.size)}."
        return "The GPU was full. Little memory was reserved but unused, so fragmentation is not the cause."
    free = [(segment, piece) for segment in segments for piece in segment.pieces if piece.state != "used"]
    small = failure.size <= LARGEST_SMALL_BLOCK
    own = [piece.size for segment, piece in free if (segment.stream, segment.small) == (failure.lane, small)]
    why = f"The free memory was split into {plural(len(free), 'piece')} between blocks in use."
    why += f" The largest piece that this request could use was {format_bytes(max(own))}." if own else ""
    if elsewhere := sum(piece.size for segment, piece in free if segment.stream != failure.lane):
        why += f" {format_bytes(elsewhere)} of the free memory belonged to other CUDA streams or private pools."
    return why


def _room(recording: Recording, failure: Failure, room: int) -> str:
    if capped(recording, failure):
        return (
            f"The GPU still had {format_bytes(failure.device_free)} free, so this process probably has a memory limit "
            f"(`set_per_process_memory_fraction`). The limit is at least {format_bytes(room)}."
        )
    return (
        f"About {format_bytes(room)} in total was available to PyTorch. If the GPU is much larger than that, other "
        "processes used the rest."
    )


def _conf_fix(conf: str, detail: str) -> Fix:
    if not conf:
        return Fix("default-allocator", summary="Unset `PYTORCH_CUDA_ALLOC_CONF`.", detail=detail)
    name = conf.rpartition(",")[2].partition(":")[0] if "expandable" not in conf else "expandable_segments"
    edit = f"export PYTORCH_CUDA_ALLOC_CONF={shlex.quote(conf)}"
    return Fix(name.replace("_", "-"), summary=f"Start the job with `{conf}`.", detail=detail, edit=edit)
