"""Builds one Recording for each GPU from the dicts that PyTorch 1.13 and later dump."""

from bisect import bisect_right
from collections import defaultdict
from typing import Any

from trainkit.errors import BadInput
from trainkit.gpu_memory.replay.recording import (
    BEFORE,
    NEVER,
    Extent,
    Failure,
    Recording,
    StackTable,
)
from trainkit.gpu_memory.replay.rewinding import complete, rewind
from trainkit.gpu_memory.settings import LARGEST_SMALL_BLOCK, SMALL_SEGMENT, join_conf, parse_conf, split_conf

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
        recording.extents, contradictions = rewind(final, self.changes)
        recording.contradictions += contradictions
        recording.conf = _conf(self.snapshot.get("allocator_settings") or {}, recording.extents)
        recording.stacks = self.stacks.stacks()
        recording.private_lanes = {lane for (_, pool), lane in self.lanes.items() if any(pool)}
        recording.optimizer_steps = _optimizer_steps(self.snapshot.get("external_annotations") or [], trace)
        complete(recording, len(trace), final_sizes, self.release_stacks)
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
