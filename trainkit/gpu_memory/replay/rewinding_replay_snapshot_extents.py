"""When each segment existed. A trace may start mid-run, so this works backwards from the final segments."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from dataclasses import replace

from trainkit.gpu_memory.replay.recording import NEVER, Extent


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
