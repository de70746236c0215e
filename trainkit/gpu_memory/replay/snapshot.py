"""Builds one Recording for each GPU from the dicts that PyTorch 1.13 and later dump.

A trace may start in the middle of a run, so `_rewind` finds each segment's lifetime from the final ones.
`_complete` then adds what a trace omits: each block's real size, the running totals, and the calls to `empty_cache`.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from trainkit.errors import BadInput
from trainkit.gpu_memory.replay.recording import (
    BEFORE,
    EMPTY_CACHE,
    FAILURE,
    NEVER,
    Extent,
    Failure,
    Recording,
    StackTable,
    column,
    empties_cache,
)
from trainkit.gpu_memory.settings import LARGEST_SMALL_BLOCK, SMALL_SEGMENT, Conf, join_conf, parse_conf, split_conf
from trainkit.units import MiB

MOST_EVENTS = 20_000_000
MOST_DEVICES = 128
_LARGEST_SIZE = 1 << 48
_GROWTH = ("segment_alloc", "segment_map")
_RELEASES = ("segment_free", "segment_unmap")

Raw = dict[str, Any]


def read_snapshot(snapshot: Any) -> list[Recording]:
    """A recording of each device that was used."""
    if isinstance(snapshot, list) and all(isinstance(item, dict) and "blocks" in item for item in snapshot):
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or not isinstance(snapshot.get("segments"), list):
        raise BadInput(f"is not a memory snapshot: it holds a {type(snapshot).__name__} with no list of segments")
    try:
        traces = snapshot.get("device_traces") or []
        if (events := sum(map(len, traces))) > MOST_EVENTS:
            raise BadInput(f"has {events:,} events, and the limit is {MOST_EVENTS:,}. Record with fewer max_entries")
        segments = defaultdict(list)
        for segment in snapshot["segments"]:
            segments[int(segment.get("device", 0))].append(segment)
        devices = sorted({*segments, *(device for device, trace in enumerate(traces) if trace)})
        if len(devices) > MOST_DEVICES:
            raise BadInput(f"has {len(devices):,} devices, and the limit is {MOST_DEVICES}")
        by_device = dict(enumerate(traces))
        return [_Reader(snapshot, device).read(segments[device], by_device.get(device, [])) for device in devices]
    except BadInput:
        raise
    except KeyError as error:
        raise BadInput(f"is a damaged snapshot: an entry has no {error!s:.40}") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise BadInput(f"is a damaged snapshot: a field has the wrong type or range ({error!s:.100})") from None


class _Reader:
    def __init__(self, snapshot: Raw, device: int) -> None:
        self.snapshot = snapshot
        self.recording = Recording(device, conf="")
        self.stacks = StackTable()
        self.lanes: dict[tuple[int, tuple[int, ...]], int] = {(0, (0, 0)): 0}
        self.live: dict[int, int] = {}  # block numbers by address
        self.changes: list[Extent] = []
        self.release_stacks: dict[int, int] = {}

    def read(self, segments: list[Raw], trace: list[Raw]) -> Recording:
        recording = self.recording
        final = [self._final_extent(segment) for segment in segments]
        self._follow(trace)
        final_sizes = self._read_final_blocks(segments)
        requests = recording.blocks.requested
        if requests and not 0 < min(requests) <= max(requests) <= _LARGEST_SIZE:
            raise ValueError("a block's size")
        recording.extents, contradictions = _rewind(final, self.changes)
        recording.contradictions += contradictions
        recording.conf = _conf(self.snapshot.get("allocator_settings") or {}, recording.extents)
        recording.stacks = self.stacks.stacks()
        recording.private_lanes = {lane for (_, pool), lane in self.lanes.items() if any(pool)}
        recording.optimizer_steps = _optimizer_steps(self.snapshot.get("external_annotations") or [], trace)
        _complete(recording, len(trace), final_sizes, self.release_stacks)
        return recording

    def _lane(self, raw: Raw) -> int:
        pool = raw.get("segment_pool_id") or raw.get("pool_id") or (0, 0)
        return self.lanes.setdefault((int(raw.get("stream", 0)), tuple(map(int, pool))), len(self.lanes))

    def _final_extent(self, segment: Raw) -> Extent:
        size = _size(segment["total_size"])
        small = segment.get("segment_type", "small" if size == SMALL_SEGMENT else "large") == "small"
        return Extent(int(segment["address"]), size, self._lane(segment), small, bool(segment.get("is_expandable")))

    def _follow(self, trace: list[Raw]) -> None:
        blocks, live, stack_number = self.recording.blocks, self.live, self.stacks.number
        freed, reusable = blocks.freed, blocks.reusable
        for event, entry in enumerate(trace):
            action = entry["action"]
            if action == "alloc":
                address = entry["addr"]
                if address in live:  # its free was left out of the trace
                    earlier = live[address]
                    self.recording.contradictions += freed[earlier] == NEVER
                    freed[earlier], reusable[earlier] = min(freed[earlier], event), event
                live[address] = blocks.add(address, entry["size"], stack_number(entry.get("frames")), event)
            elif action == "free_requested":
                address = entry["addr"]
                if address not in live:
                    live[address] = blocks.add(address, entry["size"], 0, BEFORE)
                freed[live[address]] = event
            elif action in ("free_completed", "free"):
                number = live.pop(entry["addr"], None)
                if number is None:
                    number = blocks.add(entry["addr"], entry["size"], 0, BEFORE)
                reusable[number] = event
                if freed[number] == NEVER:
                    freed[number] = event
            else:
                self._follow_driver(event, action, entry)

    def _follow_driver(self, event: int, action: str, entry: Raw) -> None:
        if action == "oom":
            free = None if entry.get("device_free") is None else max(int(entry["device_free"]), 0)
            size, stack = _size(entry["size"], most=1 << 60), self.stacks.number(entry.get("frames"))
            self.recording.failures.append(Failure(event, size, free, self._lane(entry), stack))
        elif action in _GROWTH or action in _RELEASES:
            size, expandable = _size(entry["size"]), action.endswith("map")
            # Pages carry no size class. A guess from the size is corrected once a block is seen in them.
            small = size % (20 * LARGEST_SMALL_BLOCK) > 0 if expandable else size == SMALL_SEGMENT
            born, released = (event, NEVER) if action in _GROWTH else (BEFORE, event)
            self.changes.append(Extent(int(entry["addr"]), size, self._lane(entry), small, expandable, born, released))
            if action in _RELEASES:
                self.release_stacks[event] = self.stacks.number(entry.get("frames"))

    def _read_final_blocks(self, segments: list[Raw]) -> dict[int, int]:
        """Add the blocks that outlived the whole trace. Returns the exact size of each block still held."""
        blocks, sizes = self.recording.blocks, {}
        for segment in segments:
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] != "inactive":
                    history = (block.get("history") or [{}])[0]  # where releases before 2.1 keep the stack
                    number = self.live.get(address)
                    if number is None:
                        requested = block.get("requested_size") or history.get("real_size") or block["size"]
                        number = blocks.add(address, requested, 0, BEFORE)
                        if block["state"] != "active_allocated":
                            blocks.freed[number] = BEFORE
                    if not blocks.stack[number]:
                        blocks.stack[number] = self.stacks.number(block.get("frames") or history.get("frames"))
                    sizes[number] = block["size"]
                address += _size(block["size"])
        unaccounted = (number for number in self.live.values() if number not in sizes)
        self.recording.contradictions += sum(blocks.freed[number] == NEVER for number in unaccounted)
        return sizes


def _size(value: Any, most: int = _LARGEST_SIZE) -> int:
    if not isinstance(value, int) or not 0 < value <= most:
        raise ValueError("a size")
    return value


def _conf(settings: Raw, extents: list[Extent]) -> str:
    """The recorded options that the model knows. Windows ignores `expandable_segments`, so the segments decide it."""
    try:
        options = split_conf(settings.get("PYTORCH_CUDA_ALLOC_CONF") or settings.get("PYTORCH_ALLOC_CONF") or "")
    except BadInput:
        options = {}
    options.pop("expandable_segments", None)
    if 2 * sum(extent.size for extent in extents if extent.expandable) > sum(extent.size for extent in extents):
        options["expandable_segments"] = "True"
    known: dict[str, str] = {}
    for name, value in options.items():
        try:
            if parse_conf(join_conf({**known, name: value})) != parse_conf(join_conf(known)):
                known[name] = value
        except BadInput:
            continue
    return join_conf(known)


def _optimizer_steps(annotations: list[Raw], trace: list[Raw]) -> list[int]:
    ends = defaultdict(list)
    for annotation in annotations:
        if annotation.get("stage") == "END" and str(annotation.get("name")).startswith("Optimizer.step#"):
            ends[annotation["name"]].append(annotation["time_us"])
    if not ends or not trace or "time_us" not in trace[0]:
        return []
    events = (bisect_right(trace, time, key=lambda entry: entry["time_us"]) for time in max(ends.values(), key=len))
    return sorted({event - 1 for event in events if event})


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


def _rewind(final: list[Extent], changes: list[Extent]) -> tuple[list[Extent], int]:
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


def _complete(recording: Recording, events: int, final_sizes: dict[int, int], release_stacks: dict[int, int]) -> None:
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
