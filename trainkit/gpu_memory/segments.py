"""The allocator's memory at one moment, as plain records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from trainkit.units import round_up

# `cached` memory goes back to the driver on `empty_cache`. `stranded` memory is free too, but it shares
# a segment or a page with a block in use. `pending` blocks were freed while another stream still used them.
State = Literal["used", "pending", "cached", "stranded"]


@dataclass(frozen=True)
class Piece:
    """A stretch of a segment."""

    address: int
    size: int
    state: State
    label: str = ""


@dataclass(frozen=True)
class Segment:
    """One allocation from the driver, or one run of mapped pages. Its pieces cover it in address order."""

    address: int
    size: int
    stream: int
    small: bool
    expandable: bool
    pieces: tuple[Piece, ...]


def bytes_in(segments: Iterable[Segment], state: State) -> int:
    return sum(piece.size for segment in segments for piece in segment.pieces if piece.state == state)


def lay_out(address: int, size: int, taken: Iterable[Piece], page: int | None) -> tuple[Piece, ...]:
    """`taken`, which is in address order, with the free stretches between. `page` is None unless expandable."""
    pieces: list[Piece] = []
    unit, position = page or size, address

    def free_until(end: int) -> Iterator[Piece]:
        first, last = address + round_up(position - address, unit), end - (end - address) % unit
        if first >= last:
            first = last = end
        stretches: list[tuple[int, int, State]]
        stretches = [(position, first, "stranded"), (first, last, "cached"), (last, end, "stranded")]
        return (Piece(start, stop - start, state) for start, stop, state in stretches if stop > start)

    for piece in taken:
        if piece.address > position:
            pieces += free_until(piece.address)
        pieces.append(piece)
        position = piece.address + piece.size
    return (*pieces, *free_until(address + size))
