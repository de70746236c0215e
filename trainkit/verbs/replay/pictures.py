"""A recording as exhibits: its timeline, and its state at one event."""

from trainkit.allocator.segment_map import segment_map
from trainkit.report.exhibits import Curves, Exhibit, Line, Mark
from trainkit.units import format_bytes
from trainkit.verbs.replay.holders import holder_table, holders, in_use_at
from trainkit.verbs.replay.layout import segments_at
from trainkit.verbs.replay.recording import Recording

MOST_POINTS = 400


def timeline(recording: Recording, marks: list[Mark]) -> Curves:
    """A long trace is drawn as the highs and lows of equal stretches, so that no peak is lost."""
    width = -(-len(recording.reserved) // MOST_POINTS)
    starts = range(0, len(recording.reserved), width)
    x = [float(start) for start in starts]
    lines = [
        Line("reserved", x, [max(recording.reserved[start : start + width]) for start in starts], "orange"),
        Line("allocated", x, [max(recording.allocated[start : start + width]) for start in starts], "blue"),
    ]
    caption = ""
    if width >= 20:
        lows: list[float | None] = [min(recording.allocated[start : start + width]) for start in starts]
        lines.append(Line("allocated, lowest", x, lows, "teal", dashed=True))
        caption = f"Each point stands for {width:,} events."
    title = f"GPU memory on device {recording.device}"
    return Curves(title, lines, "recorded", x_label="allocator events", marks=marks, caption=caption)


def moment(recording: Recording, event: int) -> list[Exhibit]:
    """The segment map just after `event`, and the lines that hold its blocks."""
    allocated, reserved = format_bytes(recording.allocated_at(event)), format_bytes(recording.reserved_at(event))
    when = f"After event {event + 1:,}" if recording.events else "When the snapshot was taken"
    title = f"{when}: {allocated} allocated, {reserved} reserved"
    exhibits: list[Exhibit] = [segment_map(segments_at(recording, event), title, "recorded")]
    if found := holders(recording, in_use_at(recording, event)):
        exhibits.append(holder_table(found, "What is in use"))
    return exhibits
