"""The free memory of one stream in one size class, and the search for a block in it."""

from bisect import bisect_left, insort

ADDRESS_BITS = 90
ADDRESS_MASK = (1 << ADDRESS_BITS) - 1


class Stretches:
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
    """Segments never touch one another, so free stretches merge only within a segment."""

    __slots__ = ("free", "page", "ranges", "segments", "small", "stream", "unmapped")

    def __init__(self, stream: int, small: bool, page: int) -> None:
        self.stream, self.small, self.page = stream, small, page
        self.free = Stretches()
        self.segments: dict[int, int] = {}  # sizes by address
        self.ranges: dict[int, int] = {}  # the same for the address ranges of expandable segments
        self.unmapped = Stretches()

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
        """The lowest address from which free and unmapped stretches together hold `size`."""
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
