"""Which lines of code hold a set of blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from trainkit.exhibits import Listing, Table
from trainkit.gpu_memory.replay.recording import BEFORE, Recording
from trainkit.gpu_memory.replay.recording_replay_snapshot_stacks import Stack, name_of, own_line, site
from trainkit.report import Location
from trainkit.units import format_bytes, plural

MOST_HOLDERS = 8
_MOST_FRAMES = 12
_MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")


@dataclass(frozen=True)
class AllocationSite:
    name: str
    size: int
    blocks: int
    stack: Stack  # of all the stacks through this line, the one that holds the most


def in_use_at(recording: Recording, event: int) -> list[int]:
    return [number for number in recording.blocks.held_at(event) if recording.blocks.freed[number] > event]


def holders(recording: Recording, numbers: Iterable[int]) -> list[AllocationSite]:
    """The blocks grouped by the line that allocated them, the largest group first."""
    blocks, names = recording.blocks, {}
    sizes: dict[str, Counter[int]] = defaultdict(Counter)
    counts: Counter[str] = Counter()
    for number in numbers:
        stack, earlier = key = blocks.stack[number], blocks.born[number] == BEFORE
        if key not in names:
            nameless = "(allocated before the trace)" if earlier and recording.events else "(no stack recorded)"
            frame = site(recording.stacks[stack])
            names[key] = name_of(frame) if frame else nameless
        sizes[names[key]][stack] += blocks.size[number]
        counts[names[key]] += 1
    found = (
        AllocationSite(name, by_stack.total(), counts[name], recording.stacks[by_stack.most_common(1)[0][0]])
        for name, by_stack in sizes.items()
    )
    return sorted(found, key=lambda holder: -holder.size)


def holder_table(found: list[AllocationSite], title: str, folded: bool = False) -> Table:
    total, rest = sum(holder.size for holder in found), found[MOST_HOLDERS:]
    rows = [(_described(holder), holder.size, holder.blocks) for holder in found[:MOST_HOLDERS]]
    if rest:
        rows.append((plural(len(rest), "other line"), sum(h.size for h in rest), sum(h.blocks for h in rest)))
    cells = [[name, format_bytes(size), f"{size / total:.0%}", f"{count:,}"] for name, size, count in rows]
    caption = ""
    if any(holder.name == "(no stack recorded)" for holder in found) and any(holder.stack for holder in found):
        caption = "The backward pass runs in a thread with no Python stack, so gradients often have none."
    return Table(title, ["Allocated at", "Size", "Share", "Blocks"], cells, "recorded", caption=caption, folded=folded)


def stack_listing(found: list[AllocationSite], title: str) -> Listing:
    paragraphs = []
    for holder in [holder for holder in found[:MOST_HOLDERS] if holder.stack]:
        frames = [f"  {name_of(frame)}" for frame in holder.stack if frame.function not in _MODULE_CALLS]
        if len(frames) > _MOST_FRAMES:
            frames[_MOST_FRAMES:] = [f"  and {len(frames) - _MOST_FRAMES} more"]
        paragraphs.append("\n".join([f"{format_bytes(holder.size)} at {holder.name}", *frames]))
    return Listing("\n\n".join(paragraphs), title, folded=True)


def locations(stack: Stack, note: str) -> list[Location]:
    frame = own_line(stack) or site(stack)
    return [Location(frame.file, frame.line, note=note)] if frame and frame.file else []


def _described(holder: AllocationSite) -> str:
    if not holder.stack:
        return holder.name
    caller = own_line(holder.stack)
    return f"`{holder.name}`" + (f", from `{name_of(caller)}`" if caller and name_of(caller) != holder.name else "")
