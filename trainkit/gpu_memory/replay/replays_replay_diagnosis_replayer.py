"""Run a recording's allocations through the model of the allocator."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from trainkit.gpu_memory.allocator import Allocator, Claim, OutOfMemory
from trainkit.gpu_memory.allocator_pool import Pool
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT
from trainkit.gpu_memory.replay.layout import segments_at
from trainkit.gpu_memory.replay.recording import BEFORE, EMPTY_CACHE, Extent, Failure, Recording
from trainkit.gpu_memory.segments import Segment
from trainkit.gpu_memory.settings import parse_conf
from trainkit.units import GiB, round_up

# Which of two equal free blocks is taken. Recent releases take the older segment, earlier ones the lower address.
# A snapshot does not give the age of segments from before its trace, but drivers hand out addresses in one direction.
Ties = Literal["address", "age", "age, falling addresses"]


@dataclass(frozen=True)
class ReplayResult:
    """One replay. If `error` is set, the replay ended there."""

    peak_allocated: int
    peak_reserved: int
    flushes: int
    allocations: int
    agreeing: int  # allocations after which the block's size and `reserved` were as recorded
    error: OutOfMemory | None = None

    @property
    def exact(self) -> bool:
        return self.agreeing == self.allocations and self.error is None


class Replayer(Allocator):
    """An allocator that replays one recording, once."""

    def __init__(self, recording: Recording, conf: str, card: int | None, ties: Ties) -> None:
        super().__init__(conf, card, context=ASSUMED_CONTEXT)
        self._recording, self._ties = recording, ties
        self._held: dict[int, Claim] = {}
        self._rounded = {size: self._settings.block_size(size) for size in set(recording.blocks.requested)}
        # Each recorded segment gets a slot of its own, in the order that settles ties as they were settled then.
        extents = sorted((extent for extent in recording.extents if not extent.expandable), key=self._seniority)
        stride = 2 * recording.peak_reserved + GiB
        self._initial_slots = {e.address: slot * stride for slot, e in enumerate(extents) if e.born == BEFORE}
        self._slots: dict[int, list[int]] = defaultdict(list)
        same_segments = replace(self._settings, fraction=1) == replace(parse_conf(recording.conf), fraction=1)
        if ties == "address" and same_segments:
            for slot, extent in sorted(enumerate(extents), key=lambda pair: -pair[1].born):
                if extent.born != BEFORE:
                    self._slots[extent.size].append(slot * stride)
        self._next_address = len(extents) * stride

    def as_recorded(self, give_up: bool) -> ReplayResult:
        """Start from the recorded segments. With `give_up`, stop at the first disagreement."""
        self._adopt(segments_at(self._recording, BEFORE))
        return self._run(demanded=None, give_up=give_up)

    def afresh(self, demanded: Failure | None, stop_there: bool = False) -> ReplayResult:
        """Start with an empty cache. Of the requests that failed in the recording, only `demanded` must be met."""
        blocks = self._recording.blocks
        try:
            for number in sorted(blocks.held_at(BEFORE), key=blocks.address.__getitem__):
                self._held[number] = self._claim(self._rounded[blocks.requested[number]], blocks.lane[number])
        except OutOfMemory as error:
            return ReplayResult(self.peak_allocated, self.peak_reserved, self.retries, 0, 0, error)
        return self._run(demanded, stop_there=stop_there)

    def _run(self, demanded: Failure | None, give_up: bool = False, stop_there: bool = False) -> ReplayResult:
        recording, held, rounded, claim, give_back = (
            self._recording,
            self._held,
            self._rounded,
            self._claim,
            self._give_back,
        )
        blocks, reserved, failures = recording.blocks, recording.reserved, iter(recording.failures)
        requested, lanes, sizes, born = blocks.requested, blocks.lane, blocks.size, blocks.born
        allocations = agreeing = 0
        error = None
        try:
            for call in recording.calls:
                if call < 0:
                    if block := held.pop(~call, None):
                        give_back(block)
                elif call < EMPTY_CACHE:
                    allocations += 1
                    block = held[call] = claim(rounded[requested[call]], lanes[call])
                    if block[2] == sizes[call] and self.reserved == reserved[born[call] + 1]:
                        agreeing += 1
                    elif give_up:
                        break
                elif call != EMPTY_CACHE and next(failures) is demanded and demanded:
                    self.free(self.malloc(demanded.size, stream=demanded.lane))
                    if stop_there:
                        break
                else:
                    self.empty_cache()  # which is also all that a failed request leaves behind
        except OutOfMemory as raised:
            error = raised.with_traceback(None)
        return ReplayResult(self.peak_allocated, self.peak_reserved, self.retries, allocations, agreeing, error)

    def _seniority(self, extent: Extent) -> tuple[int, int]:
        if self._ties == "address":
            return extent.address, extent.born
        return extent.born, extent.address if self._ties == "age" else -extent.address

    def _place(self, size: int) -> int:
        slots = self._slots.get(size)
        return slots.pop() if slots else super()._place(size)

    def _release_cache(self, pool: Pool) -> None:
        if pool.stream not in self._recording.private_lanes:
            super()._release_cache(pool)

    def _adopt(self, segments: list[Segment]) -> None:
        blocks = self._recording.blocks
        numbers = {blocks.address[number]: number for number in blocks.held_at(BEFORE)}
        shifts: dict[Pool, int] = {}
        for segment in segments:
            key = segment.stream, segment.small
            pool = self._pools.get(key) or self._open_pool(*key)
            if segment.expandable:
                if pool not in shifts:
                    shifts[pool] = self._adopt_range(pool, segments)
                shift = shifts[pool]
            else:
                shift = self._initial_slots[segment.address] - segment.address
                pool.segments[segment.address + shift] = segment.size
            for piece in segment.pieces:
                if piece.state in ("used", "pending"):
                    self._held[numbers[piece.address]] = pool, piece.address + shift, piece.size
                    self.allocated += piece.size
                else:
                    pool.free.add(piece.address + shift, piece.size)
            self.reserved += segment.size
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _adopt_range(self, pool: Pool, segments: list[Segment]) -> int:
        """Open the address range that holds a pool's mapped pages. Returns how far its addresses moved."""
        kind = True, pool.stream, pool.small
        ever = [extent for extent in self._recording.extents if (extent.expandable, extent.lane, extent.small) == kind]
        position = min(extent.address for extent in ever)
        size = max(self._range_size(pool), round_up(max(extent.end for extent in ever) - position, pool.page))
        start = self._place(size)
        pool.ranges[start], shift, end = size, start - position, position + size
        runs = [(s.address, s.size) for s in segments if (s.expandable, s.stream, s.small) == kind]
        for address, run_size in [*runs, (end, 0)]:
            if address > position:
                pool.unmapped.add(position + shift, address - position)
            position = address + run_size
        return shift
