"""A model of PyTorch's CUDA caching allocator that keeps the same books and holds no memory."""

import math
from bisect import bisect_left

from trainkit.errors import BadInput, require_count
from trainkit.gpu_memory.allocator_pool import Pool
from trainkit.gpu_memory.segments import Piece, Segment, lay_out
from trainkit.gpu_memory.settings import LARGEST_SMALL_BLOCK, parse_conf
from trainkit.units import MiB, format_bytes, parse_size, round_up

LARGEST_REQUEST = 1 << 60  # PyTorch's own limit

Claim = tuple[Pool, int, int]  # where a block is: its pool, address and size


class OutOfMemory(MemoryError):
    """No block was found, even after the cache was released."""

    def __init__(self, requested: int, allocated: int, reserved: int, limit: int) -> None:
        super().__init__(requested, allocated, reserved, limit)
        self.requested, self.allocated, self.reserved, self.limit = requested, allocated, reserved, limit

    def __str__(self) -> str:
        return (
            f"Out of memory (modelled). Tried to allocate {format_bytes(self.requested)}. Of the "
            f"{format_bytes(self.limit)} that PyTorch may take, {format_bytes(self.allocated)} is allocated and "
            f"{format_bytes(self.reserved - self.allocated)} is reserved but unallocated."
        )


class Block:
    """What `malloc` returns. `size` is the request after rounding, which is what counts as allocated."""

    __slots__ = ("label", "size")

    def __init__(self, size: int, label: str) -> None:
        self.size, self.label = size, label

    def __repr__(self) -> str:
        return f"<Block of {format_bytes(self.size)}>"


class Allocator:
    """PyTorch's allocator for one device, under the `PYTORCH_CUDA_ALLOC_CONF` options in `conf`.

    `capacity` is the size of the card, or None for no limit. `context` bytes of it are taken by others.
    `retries` counts the times that a full card made it release its whole cache.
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
        self._fussy = self._collects or self._settings.max_split < math.inf  # if not, any cached block will do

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
        if address is None or self._fussy:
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
        """Release one unsplittable segment that covers `size`, or several. Says whether that was enough."""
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
