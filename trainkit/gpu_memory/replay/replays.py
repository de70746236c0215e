"""Runs a recording's allocations through the model of the allocator.

`Replays` first replays it unchanged, which shows how closely the model matches. Then it tries other options and GPUs.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from trainkit.gpu_memory.allocator import Allocator, Claim, OutOfMemory, Pool
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT, CARD_SIZES
from trainkit.gpu_memory.replay.layout import segments_at
from trainkit.gpu_memory.replay.recording import BEFORE, EMPTY_CACHE, Extent, Failure, Recording
from trainkit.gpu_memory.segments import Segment
from trainkit.gpu_memory.settings import join_conf, parse_conf, split_conf
from trainkit.units import GiB, MiB, round_up

# Which of two equal free blocks is taken. Recent releases take the older segment, earlier ones the lower address.
# A snapshot does not give the age of segments from before its trace, but drivers hand out addresses in one direction.
Ties = Literal["address", "age", "age, falling addresses"]

# The budget of allocator calls for optional replays. A long trace gets fewer of them, the most promising first.
OPTIONAL_CALLS = 1_900_000
CHANGES = ("expandable_segments:True", "max_split_size_mb:128", "roundup_power2_divisions:4", "max_split_size_mb:512")
_CONTINUED_AFTER = 100  # allocations; handling the error and dumping the snapshot may take a few
_DRIVER_SLACK = 64 * MiB  # a driver can refuse a request that is a little under what it calls free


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


@dataclass(frozen=True)
class Alternative:
    """The trace under one conf. What does not apply is None."""

    conf: str
    unlimited: ReplayResult
    on_gpu: ReplayResult | None = None
    gets_past_failure: bool | None = None
    smallest_gpu: int | None = None


class Replays:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.failure = recording.failures[-1] if recording.failures else None
        self.skipped = False
        self._demanded = None if self.failure is None or job_continued(recording, self.failure) else self.failure
        self._outcomes: dict[tuple[str, int | None], ReplayResult] = {}
        self._spent = 0
        self._ties, self.unchanged = self._match()

    def run(self, conf: str, capacity: int | None = None) -> ReplayResult:
        """The trace from an empty cache, on a GPU of `capacity` bytes or without a limit."""
        if (conf, capacity) not in self._outcomes:
            unlimited = self.run(conf) if capacity and parse_conf(conf).fraction == 1 else None
            if capacity and unlimited and unlimited.peak_reserved + ASSUMED_CONTEXT <= capacity:
                return unlimited
            replayer = Replayer(self.recording, conf, capacity, self._ties)
            self._outcomes[conf, capacity] = self._charge(replayer.from_empty_cache(self._demanded))
        return self._outcomes[conf, capacity]

    def alternatives(self, asked: str | None, gpu: int | None) -> list[Alternative]:
        """The recorded conf, then the one asked for, then the usual fixes."""
        recorded = self.recording.conf
        required = list(dict.fromkeys([recorded, recorded if asked is None else asked]))
        fixes = [join_conf({**split_conf(recorded), **split_conf(change)}) for change in CHANGES] + [""]
        rows, seen = [], set()
        for conf in dict.fromkeys([*required, *fixes]):
            settings = parse_conf(conf)
            if conf not in required and (settings in seen or (settings.expandable and "max_split" in conf)):
                continue
            # The first fix is the one that usually works, so it is tried however long the trace is.
            if conf in required or conf == fixes[0] or self._affordable():
                seen.add(settings)
                on_gpu = self.run(conf, gpu) if gpu else None
                rows.append((conf, self.run(conf), on_gpu, self._gets_past_failure(conf)))
        return [Alternative(*row, smallest_gpu=self._smallest_gpu(row[0])) for row in rows]

    def _match(self) -> tuple[Ties, ReplayResult]:
        recording, attempts = self.recording, {}
        capacity = None
        if recording.flushes or self.failure:
            room = room_at(recording, self.failure) if self.failure else 0
            capacity = max(room, recording.peak_reserved) + ASSUMED_CONTEXT
        conf = _without_fraction(recording.conf)
        for ties in get_args(Ties):
            attempts[ties] = outcome = self._charge(Replayer(recording, conf, capacity, ties).as_recorded(give_up=True))
            if outcome.exact:
                break
        else:
            ties = max(attempts, key=lambda ties: attempts[ties].agreeing)
            outcome = self._charge(Replayer(recording, conf, capacity, ties).as_recorded(give_up=False))
            if outcome.error:  # the GPU's size was only inferred, and the job itself got past this point
                outcome = self._charge(Replayer(recording, conf, None, ties).as_recorded(give_up=False))
        if capacity is None and not recording.starts_mid_run:
            self._outcomes[recording.conf, None] = outcome
        return ties, outcome

    def _gets_past_failure(self, conf: str) -> bool | None:
        if self.failure is None:
            return None
        room = room_at(self.recording, self.failure)
        if self._demanded and self.run(conf).peak_reserved <= room:
            return True
        if conf == self.recording.conf and self.unchanged.exact and not self.recording.starts_mid_run:
            return False
        replayer = Replayer(self.recording, _without_fraction(conf), room + ASSUMED_CONTEXT, self._ties)
        return self._charge(replayer.from_empty_cache(self.failure, stop_there=True)).error is None

    def _smallest_gpu(self, conf: str) -> int | None:
        unlimited = self.run(conf)
        for capacity in (capacity for capacity in CARD_SIZES if capacity >= self._least_possible + ASSUMED_CONTEXT):
            certain = unlimited.peak_reserved + ASSUMED_CONTEXT <= capacity and parse_conf(conf).fraction == 1
            if (certain or self._affordable()) and self.run(conf, capacity).error is None:
                return capacity
        return None

    @cached_property
    def _least_possible(self) -> int:
        blocks = self.recording.blocks
        return sum(blocks.requested[number] for number in blocks.held_at(self.recording.peak_event))

    def _affordable(self) -> bool:
        affordable = self._spent + len(self.recording.calls) <= OPTIONAL_CALLS
        self.skipped |= not affordable
        return affordable

    def _charge(self, outcome: ReplayResult) -> ReplayResult:
        self._spent += 2 * outcome.allocations
        return outcome


class Replayer(Allocator):
    """An allocator that replays one recording, once."""

    def __init__(self, recording: Recording, conf: str, capacity: int | None, ties: Ties) -> None:
        super().__init__(conf, capacity, context=ASSUMED_CONTEXT)
        self._recording, self._ties = recording, ties
        self._held: dict[int, Claim] = {}
        self._rounded = {size: self._settings.block_size(size) for size in set(recording.blocks.requested)}
        # Each recorded segment gets a slot of its own, in the order that settles ties as they were settled then.
        extents = sorted((extent for extent in recording.extents if not extent.expandable), key=self._tie_order)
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

    def from_empty_cache(self, demanded: Failure | None, stop_there: bool = False) -> ReplayResult:
        """Start with an empty cache. Of the requests that failed in the recording, only `demanded` must be met."""
        blocks = self._recording.blocks
        try:
            for number in sorted(blocks.held_at(BEFORE), key=blocks.address.__getitem__):
                self._held[number] = self._claim(self._rounded[blocks.requested[number]], blocks.lane[number])
        except OutOfMemory as error:
            return ReplayResult(self.peak_allocated, self.peak_reserved, self.retries, 0, 0, error)
        return self._run(demanded, stop_there=stop_there)

    def _run(self, demanded: Failure | None, give_up: bool = False, stop_there: bool = False) -> ReplayResult:
        recording, held, rounded = self._recording, self._held, self._rounded
        claim, give_back = self._claim, self._give_back  # local names are faster, over a million calls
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

    def _tie_order(self, extent: Extent) -> tuple[int, int]:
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


def capped(recording: Recording, failure: Failure) -> bool:
    """Whether a request failed although the GPU had free memory, as happens under a per-process limit."""
    needed = parse_conf(recording.conf).segment_size(failure.size)
    return failure.device_free is not None and failure.device_free >= needed + _DRIVER_SLACK


def room_at(recording: Recording, failure: Failure) -> int:
    """How much PyTorch could have reserved when a request failed. Under a limit, the most that it did reserve."""
    reserved, needed = recording.reserved_at(failure.event), parse_conf(recording.conf).segment_size(failure.size)
    if failure.device_free is None or capped(recording, failure):
        return max(size for size in recording.reserved if size < reserved + needed)
    return reserved + min(failure.device_free, needed - 1)


def job_continued(recording: Recording, failure: Failure) -> bool:
    return sum(born > failure.event for born in recording.blocks.born) > _CONTINUED_AFTER


def _without_fraction(conf: str) -> str:
    """For replays in the room that PyTorch was seen to have, which the fraction has already reduced."""
    return join_conf({name: value for name, value in split_conf(conf).items() if name != "per_process_memory_fraction"})
