"""Works out what a snapshot's trace leaves out.

A trace may start in the middle of a run, so `rewind` works backwards from the final segments to find when each existed.
`complete` then adds what a trace omits: each block's real size, the running totals, and the calls to `empty_cache`.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

from trainkit.gpu_memory.replay.recording import (
    BEFORE,
    EMPTY_CACHE,
    FAILURE,
    NEVER,
    Extent,
    Recording,
    column,
    empties_cache,
)
from trainkit.gpu_memory.settings import LARGEST_SMALL_BLOCK, Conf, parse_conf
from trainkit.units import MiB


class AddressSpace:
    """The extents that exist at one moment."""

    def __init__(self) -> None:
        self._ends: list[int] = []
        self._by_end: dict[int, Extent] = {}

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._by_end.values())

    def add(self, extent: Extent) -> None:
        if extent.end not in self._by_end:
            insort(self._ends, extent.end)
        self._by_end[extent.end] = extent

    def first_after(self, address: int) -> Extent | None:
        """The lowest extent that ends above `address`."""
        index = bisect_right(self._ends, address)
        return self._by_end[self._ends[index]] if index < len(self._ends) else None

    def carve(self, address: int, end: int) -> list[Extent]:
        """Remove an address range, and return the parts of extents that were in it."""
        parts = []
        while (extent := self.first_after(address)) and extent.address < end:
            del self._by_end[self._ends.pop(bisect_right(self._ends, address))]
            if extent.address < address:
                self.add(replace(extent, size=address - extent.address))
            if extent.end > end:
                self.add(replace(extent, address=end, size=extent.end - end))
            first = max(address, extent.address)
            parts.append(replace(extent, address=first, size=min(end, extent.end) - first))
        return parts


def rewind(final: list[Extent], changes: list[Extent]) -> tuple[list[Extent], int]:
    """The lifetime of every extent, and the number of changes that contradict the rest.

    `changes` is in the trace's order. Each has either its `born` or its `released` set.
    """
    space, lifetimes, contradictions = AddressSpace(), [], 0
    for extent in final:
        contradictions += bool(space.carve(extent.address, extent.end))
        space.add(extent)
    for change in reversed(changes):
        parts = space.carve(change.address, change.end)
        if change.released != NEVER:
            contradictions += bool(parts)
            lifetimes += [
                replace(part, born=change.released + 1) for part in parts if part.released > change.released + 1
            ]
            space.add(change)
        elif parts:
            lifetimes += [replace(part, born=change.born) for part in parts]
        else:
            contradictions += 1
            lifetimes.append(change)
    return [*space, *lifetimes], contradictions


def complete(recording: Recording, events: int, final_sizes: dict[int, int], release_stacks: dict[int, int]) -> None:
    """Fill in the rest of a recording whose blocks and extents have their lifetimes."""
    blocks, settings = recording.blocks, parse_conf(recording.conf)
    calls: list[int | None] = [None] * events
    displaced: dict[int, int] = {}  # blocks with no free of their own, by the event that took their address
    for number, born in enumerate(blocks.born):
        if born != BEFORE:
            calls[born] = number
    for number, reusable in enumerate(blocks.reusable):
        if reusable != NEVER:
            if calls[reusable] is None:
                calls[reusable] = ~number
            else:
                displaced[reusable] = number
    for failure in recording.failures:
        calls[failure.event] = FAILURE

    _size_blocks(recording, settings, calls, displaced)
    for number, size in final_sizes.items():
        blocks.size[number] = size
    extents = [(extent.born, extent.released, extent.size) for extent in recording.extents]
    recording.reserved = _totals(events, extents)
    recording.allocated = _totals(events, zip(blocks.born, blocks.freed, blocks.size, strict=True))

    for event in _explicit_releases(recording, settings, calls, release_stacks):
        calls[event] = EMPTY_CACHE
    for event, call in enumerate(calls):
        if call is not None:
            if event in displaced:
                recording.calls.append(~displaced[event])
            recording.calls.append(call)


def _totals(events: int, lifetimes: Iterable[tuple[int, int, int]]) -> "array[int]":
    changes = [0] * (events + 1)
    for start, end, size in lifetimes:
        changes[start + 1] += size
        if end != NEVER:
            changes[end + 1] -= size
    return column(accumulate(changes))


def _size_blocks(recording: Recording, settings: Conf, calls: list[int | None], displaced: dict[int, int]) -> None:
    """A trace gives requested sizes. A large block also takes any remainder that was not worth splitting off."""
    blocks = recording.blocks
    rounded = {request: settings.block_size(request) for request in set(blocks.requested)}
    sizes = blocks.size = column(map(rounded.__getitem__, blocks.requested))
    lanes = blocks.lane = column([0]) * len(sizes)
    addresses, space = blocks.address, AddressSpace()
    size_class: dict[tuple[int, int], bool] = {}

    def place(number: int) -> None:
        address, size = addresses[number], sizes[number]
        extent = space.first_after(address)
        if extent is None or extent.address > address:
            recording.contradictions += 1
            return
        lanes[number] = extent.lane
        if extent.expandable:
            size_class[extent.address, extent.born] = size <= LARGEST_SMALL_BLOCK
        elif size > LARGEST_SMALL_BLOCK:
            index = bisect_right(large_starts, address)
            spare = min(extent.end, large_starts[index]) - address - size
            if spare > 0 and (spare <= MiB or size >= settings.max_split):
                sizes[number] = size + spare
            # The remainder of a block from before the trace shows only once it has a neighbour.
            earlier = initial_large.get(large_starts[index - 1])
            if earlier is not None and extent.address <= addresses[earlier] < address:
                gap = address - addresses[earlier] - sizes[earlier]
                sizes[earlier] += gap if 0 < gap <= MiB else 0

    def vacate(number: int) -> None:
        if sizes[number] > LARGEST_SMALL_BLOCK:
            del large_starts[bisect_left(large_starts, addresses[number])]
            initial_large.pop(addresses[number], None)

    changes: dict[int, list[Extent]] = defaultdict(list)
    for extent in recording.extents:
        changes[extent.born].append(extent)
        changes[extent.released].append(extent)
    for extent in changes[BEFORE]:
        space.add(extent)
    initial = [number for number, born in enumerate(blocks.born) if born == BEFORE]
    initial_large = {addresses[number]: number for number in initial if sizes[number] > LARGEST_SMALL_BLOCK}
    large_starts = sorted(addresses[number] for number in initial if sizes[number] > LARGEST_SMALL_BLOCK) + [1 << 63]
    for number in initial:
        place(number)

    for event, call in enumerate(calls):
        if event in changes:
            for extent in changes[event]:
                space.carve(extent.address, extent.end)
                if extent.born == event:
                    space.add(extent)
        if call is None or call == FAILURE:
            continue
        if call < 0:
            vacate(~call)
            continue
        if event in displaced:
            vacate(displaced[event])
        place(call)
        if sizes[call] > LARGEST_SMALL_BLOCK:
            insort(large_starts, addresses[call])

    recording.extents = [
        replace(extent, small=size_class.get((extent.address, extent.born), extent.small))
        if extent.expandable
        else extent
        for extent in recording.extents
    ]


def _explicit_releases(
    recording: Recording, settings: Conf, calls: list[int | None], release_stacks: dict[int, int]
) -> Iterator[int]:
    """The events at which the program called `empty_cache`. Counts the other releases in `recording.flushes`.

    The trace marks neither. A release that the allocator chose has the stack of the allocation that follows it,
    and that allocation would have taken `reserved` higher than it ever went.
    """
    failures = {failure.event: failure for failure in recording.failures}
    peak, end = recording.peak_reserved, BEFORE
    for first, stack in release_stacks.items():
        if first < end:
            continue
        end = first + 1
        while end < len(calls) and calls[end] is None and release_stacks.get(end, stack) == stack:
            end += 1
        call = calls[end] if end < len(calls) else None
        if call is None or call < 0 or empties_cache(recording.stacks[stack]):
            yield first
            continue
        if call == FAILURE:
            size, call_stack = failures[end].size, failures[end].stack
        else:
            size, call_stack = recording.blocks.size[call], recording.blocks.stack[call]
        needed = recording.reserved_at(first - 1) + settings.segment_size(size)
        was_full = call == FAILURE or needed + settings.large_segment * settings.expandable > peak
        if was_full and (stack == call_stack or not stack):
            recording.flushes += 1
        elif not (settings.collect_above and stack == call_stack):
            yield first
