"""The replays and the devices of a snapshot, in words and tables."""

from trainkit.allocator.cards import ASSUMED_CONTEXT
from trainkit.report.exhibits import Note, Table, Tone
from trainkit.units import format_bytes, plural
from trainkit.verbs.replay.recording import Recording
from trainkit.verbs.replay.replaying import Outcome
from trainkit.verbs.replay.trials import Alternative, Trials


def match_note(trials: Trials) -> Note:
    outcome, peak = trials.unchanged, trials.recording.peak_reserved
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


def alternatives_table(trials: Trials, alternatives: list[Alternative], gpu: int | None) -> Table:
    recording, baseline = trials.recording, alternatives[0].unlimited.peak_reserved
    columns = ["Options", "Reserved with no limit", "Saves", "Smallest card"]
    columns += ["The failed request"] * bool(trials.failure) + [f"On {format_bytes(gpu)}"] * bool(gpu)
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
        if trials.failure:
            row.append("succeeds" if other.gets_past_failure else "fails")
        if other.on_gpu:
            row.append(_on_card(other.on_gpu))
        rows.append(row)
        tones.append("good" if saved > baseline / 20 else "")
    caption = (
        "A full card makes the allocator release its cache and retry, so a job can run on less than it would "
        f"reserve. Cards are common sizes, less an assumed {format_bytes(ASSUMED_CONTEXT)} of CUDA context."
    )
    if recording.starts_mid_run:
        caption += (
            " The trace starts mid-run, so every row starts from the tensors that were in use then, packed into an "
            "empty cache. Compare the rows with each other, not with the recording."
        )
    if trials.skipped:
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


def _on_card(outcome: Outcome) -> str:
    if outcome.error:
        return "out of memory"
    return f"fits, after {plural(outcome.flushes, 'retry', 'retries')}" if outcome.flushes else "fits"
