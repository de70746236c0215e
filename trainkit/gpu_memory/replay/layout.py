"""The segments of a recording at any one event."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from trainkit.gpu_memory.replay.recording import BEFORE, Extent, Recording, site
from trainkit.gpu_memory.replay.snapshot import read_snapshot
from trainkit.gpu_memory.segments import Piece, Segment, lay_out
from trainkit.gpu_memory.settings import parse_conf


def read_segments(segments: list[dict[str, Any]]) -> list[Segment]:
    """What `torch.cuda.memory_snapshot()` returns, as plain records."""
    return [segment for recording in read_snapshot(segments) for segment in segments_at(recording, BEFORE)]


def segments_at(recording: Recording, event: int) -> list[Segment]:
    """The segments just after `event`. Each block is labelled with the line that allocated it."""
    blocks, settings = recording.blocks, parse_conf(recording.conf)
    held = sorted(blocks.held_at(event), key=blocks.address.__getitem__)
    addresses = [blocks.address[number] for number in held]
    sites = {stack: site(recording.stacks[stack]) for stack in {blocks.stack[number] for number in held}}
    labels = {stack: f"{at.file.rpartition('/')[2]}:{at.line}" for stack, at in sites.items() if at and at.file}
    segments = []
    for extent in _runs_at(recording, event):
        taken, position = [], extent.address
        for number in held[bisect_left(addresses, extent.address) : bisect_left(addresses, extent.end)]:
            address, size = blocks.address[number], blocks.size[number]
            if position <= address <= extent.end - size:  # false only where the trace contradicts itself
                pending = blocks.freed[number] <= event
                taken.append(
                    Piece(address, size, "pending" if pending else "used", labels.get(blocks.stack[number], ""))
                )
                position = address + size
        page = settings.page_size(extent.small) if extent.expandable else None
        pieces = lay_out(extent.address, extent.size, taken, page)
        segments.append(Segment(extent.address, extent.size, extent.lane, extent.small, extent.expandable, pieces))
    return segments


def _runs_at(recording: Recording, event: int) -> list[Extent]:
    runs: list[Extent] = []
    present = (extent for extent in recording.extents if extent.born <= event < extent.released)
    for extent in sorted(present, key=lambda extent: extent.address):
        last = runs[-1] if runs else None
        if last and last.expandable and extent.expandable and (last.end, last.lane) == (extent.address, extent.lane):
            runs[-1] = replace(last, size=last.size + extent.size)
        else:
            runs.append(extent)
    return runs
