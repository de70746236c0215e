"""The allocator's segments at one moment, as plain records and as a picture."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from trainkit.exhibits import Basis, Color, Lane, Lanes, Span
from trainkit.units import format_bytes, plural, round_up

# `cached` memory goes back to the driver on `empty_cache`. `stranded` memory is free too, but it shares
# a segment or a page with a block in use. `pending` blocks were freed while another stream still used them.
State = Literal["used", "pending", "cached", "stranded"]

MOST_LANES = 14
CELLS_PER_LANE = 250  # about the narrowest piece that a picture can show
_KINDS = {"used": "in use", "pending": "freed, still in use on a stream", "cached": "cached", "stranded": "stranded"}
_COLORS: dict[str, Color] = {"in use": "blue", _KINDS["pending"]: "purple", "stranded": "orange", "cached": "pale"}


@dataclass(frozen=True)
class Piece:
    """A part of a segment."""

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
    """`taken`, which is in address order, with the free ranges between. `page` is None unless expandable."""
    pieces: list[Piece] = []
    unit, position = page or size, address

    def free_until(end: int) -> Iterator[Piece]:
        first, last = address + round_up(position - address, unit), end - (end - address) % unit
        if first >= last:
            first = last = end
        parts: list[tuple[int, int, State]]
        parts = [(position, first, "stranded"), (first, last, "cached"), (last, end, "stranded")]
        return (Piece(start, stop - start, state) for start, stop, state in parts if stop > start)

    for piece in taken:
        if piece.address > position:
            pieces += free_until(piece.address)
        pieces.append(piece)
        position = piece.address + piece.size
    return (*pieces, *free_until(address + size))


def segment_map(
    segments: Sequence[Segment], title: str, basis: Basis, legend: Mapping[str, Color] | None = None
) -> Lanes:
    """One lane per segment, or several segments end to end when there are many.

    A block whose label is a key of `legend` takes that colour. Any other label is written on the block.
    """
    colors = {**(legend or {}), **_COLORS}
    rows = _rows(segments)
    cell = max((sum(segment.size for segment in row) for row in rows), default=0) / CELLS_PER_LANE
    streams = list(dict.fromkeys(sorted(segment.stream for segment in segments)))
    lanes = [Lane(_label(row, streams), list(_spans(row, colors, cell))) for row in rows]
    shown = {span.kind for lane in lanes for span in lane.spans}
    caption = (
        f"{format_bytes(sum(segment.size for segment in segments))} reserved in {plural(len(segments), 'segment')}. A "
        "segment is memory that PyTorch got from the driver in one piece. PyTorch releases cached memory when the "
        "GPU is full. Stranded memory is unused, but cannot be released, because another part of its segment or "
        "page is in use."
    )
    if len(rows) < len(segments):
        caption += " A row shows several segments, and very small pieces are grouped by colour."
    used_colors = {kind: color for kind, color in colors.items() if kind in shown}
    return Lanes(title, lanes, used_colors, basis, caption=caption if segments else "Nothing is reserved.")


def _rows(segments: Sequence[Segment]) -> list[list[Segment]]:
    if len(segments) <= MOST_LANES:
        return [[segment] for segment in segments]
    largest_first = sorted(segments, key=lambda segment: -segment.size)
    width = sum(segment.size for segment in segments) / MOST_LANES
    while True:
        rows: list[list[Segment]] = []
        room = 0.0
        for segment in largest_first:
            if segment.size > room:
                rows.append([])
                room = max(width, largest_first[0].size)
            rows[-1].append(segment)
            room -= segment.size
        if len(rows) <= MOST_LANES:
            return rows
        width *= 1.1


def _label(row: list[Segment], streams: list[int]) -> str:
    largest, smallest = format_bytes(row[0].size), format_bytes(row[-1].size)
    if len(row) > 1:
        return f"{len(row):,} × {largest}" if largest == smallest else f"{len(row):,} of {smallest} to {largest}"
    stream = f", stream {streams.index(row[0].stream)}" if len(streams) > 1 else ""
    return f"{largest}{' expandable' if row[0].expandable else ''}{stream}"


def _spans(row: list[Segment], colors: Mapping[str, Color], cell: float) -> Iterator[Span]:
    """Narrow pieces are gathered and redrawn by colour, so each colour keeps its exact area."""
    position = gathered = 0
    narrow: Counter[str] = Counter()

    def flush() -> Iterator[Span]:
        nonlocal position, gathered
        for kind, size in narrow.items():
            yield Span(position, size, kind)
            position += size
        narrow.clear()
        gathered = 0

    for segment in row:
        for piece in segment.pieces:
            kind = _kind(piece, colors)
            if piece.size >= cell:
                yield from flush()
                yield Span(position, piece.size, kind, "" if piece.label in colors else piece.label)
                position += piece.size
            else:
                narrow[kind] += piece.size
                gathered += piece.size
                if gathered >= 4 * cell:
                    yield from flush()
    yield from flush()


def _kind(piece: Piece, colors: Mapping[str, Color]) -> str:
    return piece.label if piece.state == "used" and piece.label in colors else _KINDS[piece.state]
