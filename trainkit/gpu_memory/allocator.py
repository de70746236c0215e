"""A model of PyTorch's CUDA caching allocator. It tracks the same blocks and segments, but uses no GPU memory."""

import math
from bisect import bisect_left, insort

from trainkit.errors import BadInput, require_count
from trainkit.gpu_memory.segments import Piece, Segment, lay_out
from trainkit.gpu_memory.settings import LARGEST_SMALL_BLOCK, parse_conf
from trainkit.logs.shortage import Cause, Occupancy, cause_of
from trainkit.units import MiB, format_bytes, parse_size, round_up

ADDRESS_BITS = 90
ADDRESS_MASK = (1 << ADDRESS_BITS) - 1

LARGEST_REQUEST = 1 << 60  # PyTorch's own limit


class OutOfMemory(MemoryError):
    """No block was found, even after the cache was released."""

    def __init__(self, requested: int, allocated: int, reserved: int, limit: int) -> None:
        super().__init__(requested, allocated, reserved, limit)
        self.requested, self.allocated, self.reserved, self.limit = requested, allocated, reserved, limit

    def __str__(self) -> str:
        return (
            f"Out of memory (modelled). Tried to allocate {format_bytes(self.requested)}. Of the "
            f"{format_bytes(self.limit)} that PyTorch may use, {format_bytes(self.allocated)} is allocated and "
            f"{format_bytes(self.reserved - self.allocated)} is reserved but unallocated."
        )


class Block:
    """What `malloc` returns. `size` is the request after rounding, which is what counts as allocated."""

    __slots__ = ("label", "size")

    def __init__(self, size: int, label: str) -> None:
        self.size, self.label = size, label

    def __repr__(self) -> str:
        return f"<Block of {format_bytes(self.size)}>"


class AddressRanges:
    """Address ranges that merge when they touch."""

    __slots__ = ("by_size", "sizes", "starts")

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}  # by first address
        self.starts: dict[int, int] = {}  # by end address
        self.by_size: list[int] = []  # size and address packed in one integer, which sorts faster than a pair

    def add(self, address: int, size: int) -> int:
        """Returns where the merged range starts."""
        sizes, starts, by_size = self.sizes, self.starts, self.by_size
        end = address + size
        if end in sizes:
            size = sizes.pop(end)
            del by_size[bisect_left(by_size, size << ADDRESS_BITS | end)]
            end += size
        if address in starts:
            address = starts.pop(address)
            del by_size[bisect_left(by_size, sizes[address] << ADDRESS_BITS | address)]
        sizes[address] = size = end - address
        starts[end] = address
        insort(by_size, size << ADDRESS_BITS | address)
        return address

    def cut(self, address: int, size: int) -> None:
        """Remove the first `size` bytes of the range that starts at `address`."""
        by_size, whole = self.by_size, self.sizes.pop(address)
        del by_size[bisect_left(by_size, whole << ADDRESS_BITS | address)]
        if whole == size:
            del self.starts[address + size]
        else:
            self.starts[address + whole] = rest = address + size
            self.sizes[rest] = whole - size
            insort(by_size, (whole - size) << ADDRESS_BITS | rest)

    def remove(self, address: int) -> int:
        """Returns the size of the range that started at `address`."""
        self.cut(address, size := self.sizes[address])
        return size

    def smallest_first(self) -> list[tuple[int, int]]:
        """Addresses and sizes."""
        return [(key & ADDRESS_MASK, key >> ADDRESS_BITS) for key in self.by_size]


class Pool:
    """The memory of one stream in one size class. Segments never touch, so free ranges merge only within one."""

    __slots__ = ("free", "page", "ranges", "segments", "small", "stream", "unmapped")

    def __init__(self, stream: int, small: bool, page: int) -> None:
        self.stream, self.small, self.page = stream, small, page
        self.free = AddressRanges()
        self.segments: dict[int, int] = {}  # sizes by address
        self.ranges: dict[int, int] = {}  # the same for the address ranges of expandable segments
        self.unmapped = AddressRanges()

    def best_fit(self, size: int) -> int | None:
        """The address of the smallest free block that holds `size`, the lowest among equals."""
        keys = self.free.by_size
        index = bisect_left(keys, size << ADDRESS_BITS)
        if index == len(keys):
            return None
        address = keys[index] & ADDRESS_MASK
        # A block that can grow into unmapped pages counts at its grown size, so a larger one may fit better.
        while self.ranges and address + (keys[index] >> ADDRESS_BITS) in self.unmapped.sizes and index + 1 < len(keys):
            index += 1
            following = keys[index] & ADDRESS_MASK
            if self._grown_size(following) >= self._grown_size(address):
                break
            address = following
        return address

    def _grown_size(self, address: int) -> int:
        size = self.free.sizes[address]
        return size + self.unmapped.sizes.get(address + size, 0)

    def room_to_expand(self, size: int) -> int | None:
        """The lowest address from which free and unmapped ranges together hold `size`."""
        for hole in sorted(self.unmapped.sizes):
            start = end = self.free.starts.get(hole, hole)
            while step := self.free.sizes.get(end) or self.unmapped.sizes.get(end):
                end += step
                if end - start >= size:
                    return start
        return None

    def idle_segments(self) -> list[int]:
        """The addresses of the segments with no block in use."""
        return [address for address, size in self.free.sizes.items() if self.segments.get(address) == size]

    def range_start(self, address: int) -> int:
        return next(start for start, size in self.ranges.items() if start <= address < start + size)

    def mapped_runs(self) -> list[tuple[int, int]]:
        """The address and size of each run of mapped pages."""
        runs = []
        for start, size in self.ranges.items():
            end = start + size
            for hole in [*sorted(hole for hole in self.unmapped.sizes if start <= hole < end), end]:
                if hole > start:
                    runs.append((start, hole - start))
                start = hole + self.unmapped.sizes.get(hole, 0)
        return runs


Claim = tuple[Pool, int, int]  # where a block is: its pool, address and size


class Allocator:
    """PyTorch's allocator for one device, under the `PYTORCH_CUDA_ALLOC_CONF` options in `conf`.

    `capacity` is the size of the GPU, or None for no limit. `context` bytes of it are taken by others.
    `retries` counts the times that a full GPU made it release its whole cache.
    """

    def __init__(self, conf: str = "", capacity: int | str | None = None, *, context: int | str = 0) -> None:
        self._settings = parse_conf(conf)
        self.conf = conf
        self.capacity = None if capacity is None else parse_size(capacity, "capacity")
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = self.retries = 0

        outside = parse_size(context, "context") if context != 0 else 0
        self._room = math.inf if self.capacity is None else max(self.capacity - outside, 0)
        self._allowed = math.inf
        if self.capacity is not None and self._settings.fraction < 1:
            self._allowed = int(self._settings.fraction * self.capacity)
        self._collects = self._allowed < math.inf and self._settings.collect_above > 0
        self._has_block_rules = self._collects or self._settings.max_split < math.inf  # else any cached block fits

        self._pools: dict[tuple[int, bool], Pool] = {}
        self._live: dict[Block, Claim | None] = {}  # an empty block claims nothing
        self._next_address = 0
        self._large_searches = 0  # the clock by which garbage collection ages a segment
        self._freed_at: dict[int, int] = {}

    def __repr__(self) -> str:
        return (
            f"<Allocator (modelled): {format_bytes(self.allocated)} allocated, {format_bytes(self.reserved)} reserved>"
        )

    def malloc(self, nbytes: int | str, *, stream: int = 0, label: str = "") -> Block:
        """A block of at least `nbytes`. Streams do not share cached memory. `label` shows in `segments()`."""
        request = parse_size(nbytes, "nbytes") if isinstance(nbytes, str) else nbytes
        if type(request) is not int or not 0 <= request <= LARGEST_REQUEST:
            request = require_count("nbytes", request, least=0, most=LARGEST_REQUEST)
        claim = self._claim(self._settings.block_size(request), stream) if request else None
        block = Block(claim[2] if claim else 0, label)
        self._live[block] = claim
        return block

    def free(self, block: Block) -> None:
        """Return a block to the cache. `reserved` does not change."""
        try:
            claim = self._live.pop(block)
        except (KeyError, TypeError):
            raise BadInput(f"{block!r:.80} was already freed, or is not a block from this allocator") from None
        if claim:
            self._give_back(claim)

    def empty_cache(self) -> None:
        """Give the driver every segment and page that holds no block."""
        for pool in self._pools.values():
            self._release_cache(pool)

    def segments(self) -> list[Segment]:
        """The memory that is reserved now, oldest segment first."""
        used = {claim[1]: Piece(*claim[1:], "used", block.label) for block, claim in self._live.items() if claim}
        addresses = sorted(used)
        segments = []
        for pool in self._pools.values():
            for address, size in [*pool.segments.items(), *pool.mapped_runs()]:
                inside = addresses[bisect_left(addresses, address) : bisect_left(addresses, address + size)]
                page = None if address in pool.segments else pool.page
                pieces = lay_out(address, size, map(used.__getitem__, inside), page)
                segments.append(Segment(address, size, pool.stream, pool.small, page is not None, pieces))
        return sorted(segments, key=lambda segment: segment.address)

    def _claim(self, size: int, stream: int) -> Claim:
        small = size <= LARGEST_SMALL_BLOCK
        pool = self._pools.get((stream, small)) or self._open_pool(stream, small)
        address = pool.best_fit(size)
        if address is None or self._has_block_rules:
            address = self._find(pool, size, address)
        if not small and not pool.ranges:
            whole = pool.free.sizes[address]
            if whole - size <= MiB or size >= self._settings.max_split:
                size = whole
        pool.free.cut(address, size)
        self.allocated += size
        if self.allocated > self.peak_allocated:
            self.peak_allocated = self.allocated
        return pool, address, size

    def _give_back(self, claim: Claim) -> None:
        pool, address, size = claim
        self.allocated -= size
        address = pool.free.add(address, size)
        if self._collects:
            self._freed_at[address] = self._large_searches

    def _open_pool(self, stream: int, small: bool) -> Pool:
        pool = self._pools[stream, small] = Pool(stream, small, self._settings.page_size(small))
        return pool

    def _find(self, pool: Pool, size: int, address: int | None) -> int:
        """`address`, which is the cache's best fit, if the options allow it, and otherwise a new block's."""
        self._large_searches += not pool.small
        max_split = self._settings.max_split
        if address is not None:
            # Blocks of `max_split` and over are kept whole, for requests of about their own size.
            too_large = max_split if size < max_split else size + self._settings.max_rounding
            if pool.free.sizes[address] < too_large:
                return address
        if self._collects:
            self._collect_garbage()
        address = self._grow(pool, size)
        if address is None and self._release_oversize(pool, size):
            address = self._grow(pool, size)
        if address is None:
            self.retries += 1
            self.empty_cache()
            address = self._grow(pool, size)
        if address is None:
            limit = int(min(self._room, self._allowed))
            raise OutOfMemory(self._settings.segment_size(size), self.allocated, self.reserved, limit)
        return address

    def _grow(self, pool: Pool, size: int) -> int | None:
        segment_size = self._settings.segment_size(size)
        if self.reserved + segment_size > self._allowed:
            return None
        if self._settings.expandable:
            return self._expand(pool, size)
        if not self._reserve(segment_size):
            return None
        address = self._place(segment_size)
        pool.segments[address] = segment_size
        return pool.free.add(address, segment_size)

    def _expand(self, pool: Pool, size: int) -> int | None:
        start = pool.room_to_expand(size)
        if start is None:
            extent = self._range_size(pool)
            start = self._place(extent)
            pool.ranges[start] = extent
            pool.unmapped.add(start, extent)
        # Pages that were mapped before a failure stay mapped, as they do in PyTorch.
        while (have := pool.free.sizes.get(start, 0)) < size:
            hole = start + have
            pages = min(round_up(size - have, pool.page), pool.unmapped.sizes[hole])
            if not self._reserve(pages):
                return None
            pool.unmapped.cut(hole, pages)
            pool.free.add(hole, pages)
        return start

    def _range_size(self, pool: Pool) -> int:
        return round_up(LARGEST_REQUEST if self.capacity is None else self.capacity + self.capacity // 8, pool.page)

    def _reserve(self, size: int) -> bool:
        if self.reserved + size > self._room:
            return False
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return True

    def _place(self, size: int) -> int:
        """Rising addresses make the oldest segment win among equal blocks. The gap keeps segments apart."""
        address = self._next_address
        self._next_address += size + 2 * MiB
        return address

    def _release(self, pool: Pool, address: int) -> int:
        size = pool.free.remove(address)
        del pool.segments[address]
        self._freed_at.pop(address, None)
        self.reserved -= size
        return size

    def _release_cache(self, pool: Pool) -> None:
        for address in pool.idle_segments():
            self._release(pool, address)
        if not pool.ranges:
            return
        for address, size in pool.free.smallest_first():
            start, end = pool.range_start(address), address + size
            first, last = start + round_up(address - start, pool.page), end - (end - start) % pool.page
            if first < last:
                pool.free.remove(address)
                for edge, edge_size in ((address, first - address), (last, end - last)):
                    if edge_size:
                        pool.free.add(edge, edge_size)
                pool.unmapped.add(first, last - first)
                self.reserved -= last - first
        for start, size in list(pool.ranges.items()):
            if pool.unmapped.sizes.get(start) == size:
                pool.unmapped.remove(start)
                del pool.ranges[start]

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """Release one unsplittable segment that covers `size`, or several. Returns whether that was enough."""
        max_split = self._settings.max_split
        if max_split == math.inf:
            return False
        oversize = [(pool.segments[address], address) for address in pool.idle_segments()]
        oversize = sorted(segment for segment in oversize if segment[0] >= max_split)
        wanted = max(size, max_split)
        for _, address in [segment for segment in oversize if segment[0] >= wanted] or reversed(oversize):
            wanted -= self._release(pool, address)
            if wanted <= 0:
                return True
        return False

    def _collect_garbage(self) -> None:
        """Release idle large segments of above-average age, until `reserved` is under the threshold."""
        threshold = int(self._settings.collect_above * self._allowed)
        if self.reserved <= threshold:
            return
        large = [pool for pool in self._pools.values() if not pool.small]
        idle = [(pool, address) for pool in large for address in pool.idle_segments()]
        ages = {(pool, address): self._large_searches - self._freed_at.get(address, 0) for pool, address in idle}
        while ages and self.reserved > threshold:
            average = sum(ages.values()) / len(ages)
            for (pool, address), age in list(ages.items()):
                if age >= average:
                    self._release(pool, address)
                    del ages[pool, address]


def cause_alone(failure: OutOfMemory, context: int, most_allocated: int = 0) -> Cause:
    """For a job that is alone on its GPU. `most_allocated` is its peak, if its later steps are known."""
    unused, free = failure.reserved - failure.allocated, max(0, failure.limit - failure.reserved)
    cause = cause_of(Occupancy(failure.limit + context, failure.requested, failure.allocated, unused, context, free))
    return "full" if cause == "fragmentation" and most_allocated > failure.limit else cause
