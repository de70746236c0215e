"""The tables and pictures of a recording and its replays."""

from trainkit.exhibits import Curves, Exhibit, Mark, Note, Table, Tone
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT
from trainkit.gpu_memory.replay.growth_replay_diagnosis_holders import holder_table, holders, in_use_at
from trainkit.gpu_memory.replay.layout import segments_at
from trainkit.gpu_memory.replay.recording import Recording
from trainkit.gpu_memory.replay.replays import Alternative, Replays
from trainkit.gpu_memory.replay.replays_replay_diagnosis_replayer import ReplayResult
from trainkit.gpu_memory.segments_segment_map import segment_map
from trainkit.run.history import memory_lines
from trainkit.units import format_bytes, plural

WORTH_SAVING = 0.05  # of reserved memory


def timeline(recording: Recording, marks: list[Mark]) -> Curves:
    lines = memory_lines(recording.allocated, recording.reserved, float)
    return Curves(f"GPU memory on device {recording.device}", lines, "recorded", "allocator events", marks=marks)


def moment(recording: Recording, event: int) -> list[Exhibit]:
    """The segment map just after `event`, and the lines that hold its blocks."""
    allocated, reserved = format_bytes(recording.allocated_at(event)), format_bytes(recording.reserved_at(event))
    when = f"After event {event + 1:,}" if recording.events else "When the snapshot was taken"
    title = f"{when}: {allocated} allocated, {reserved} reserved"
    exhibits: list[Exhibit] = [segment_map(segments_at(recording, event), title, "recorded")]
    if found := holders(recording, in_use_at(recording, event)):
        exhibits.append(holder_table(found, "What is in use"))
    return exhibits


def match_note(replays: Replays) -> Note:
    outcome, peak = replays.unchanged, replays.recording.peak_reserved
    allocations = plural(outcome.allocations, "allocation")
    if outcome.exact:
        text = f"Replayed unchanged, the model matched the recording byte for byte over {allocations}."
    else:
        text = (
            f"Replayed unchanged, the model matched the recording at {outcome.agreeing:,} of {allocations}. "
            f"It peaked at {format_bytes(outcome.peak_reserved)} reserved, against {format_bytes(peak)} recorded, "
            "so read the table below as an estimate. Options that the snapshot does not record, another process on "
            "the card, and CUDA graphs can all cause this."
        )
    return Note(text, "How closely the replay matches")


def alternatives_table(replays: Replays, alternatives: list[Alternative], gpu: int | None) -> Table:
    recording, baseline = replays.recording, alternatives[0].unlimited.peak_reserved
    columns = ["Options", "Reserved with no limit", "Saves", "Smallest card"]
    if replays.failure:
        columns.append("The failed request")
    if gpu:
        columns.append(f"On {format_bytes(gpu)}")
    rows: list[list[str]] = []
    tones: list[Tone] = []
    for other in alternatives:
        saved = baseline - other.unlimited.peak_reserved
        name = f"`{other.conf}`" if other.conf else "defaults"
        row = [
            name if rows else f"{name} (the job's)",
            format_bytes(other.unlimited.peak_reserved),
            (format_bytes(saved) if saved > 0 else f"costs {format_bytes(-saved)}" if saved else "nothing")
            if rows
            else "",
            f"{other.smallest_card >> 30} GiB" if other.smallest_card else "none of them",
        ]
        if replays.failure:
            row.append("succeeds" if other.gets_past_failure else "fails")
        if other.on_gpu:
            row.append(_on_card(other.on_gpu))
        rows.append(row)
        tones.append("good" if saved > WORTH_SAVING * baseline else "")
    caption = (
        "A full card makes the allocator release its cache and retry, so a job can run on less than it would "
        f"reserve. Cards are common sizes, less an assumed {format_bytes(ASSUMED_CONTEXT)} of CUDA context."
    )
    if recording.starts_mid_run:
        caption += (
            " The trace starts mid-run, so every row starts from the tensors that were in use then, packed into an "
            "empty cache. Compare the rows with each other, not with the recording."
        )
    if replays.skipped:
        caption += " The trace is long, so some options and smaller cards were not tried: use `conf` and `gpu`."
    return Table("The same trace under other options", columns, rows, "modelled", tones, caption)


def device_table(recordings: list[Recording], shown: Recording) -> Table:
    rows = [
        [
            f"{recording.device}{' (shown here)' if recording is shown else ''}",
            format_bytes(recording.peak_allocated),
            format_bytes(recording.peak_reserved),
            f"{recording.events:,}",
            f"{len(recording.failures):,}",
        ]
        for recording in recordings
    ]
    columns = ["Device", "Peak allocated", "Peak reserved", "Events", "Failed requests"]
    return Table("Devices", columns, rows, "recorded", caption="Choose another with `device`.")


def _on_card(outcome: ReplayResult) -> str:
    if outcome.error:
        return "out of memory"
    return f"fits, after {plural(outcome.flushes, 'retry', 'retries')}" if outcome.flushes else "fits"
