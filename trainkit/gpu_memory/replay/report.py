"""Builds the report of `replay`: its summary, facts, tables and pictures."""

from trainkit.exhibits import Curves, Exhibit, Mark, Note, Table, Tone
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT
from trainkit.gpu_memory.growth import FEWEST_STEPS
from trainkit.gpu_memory.replay.findings import (
    MOST_HOLDERS,
    find_steps,
    growth_finding,
    holder_table,
    holders,
    in_use_at,
    modelled_failure,
    recorded_failure,
    stack_listing,
    step_table,
)
from trainkit.gpu_memory.replay.layout import segments_at
from trainkit.gpu_memory.replay.recording import BEFORE, NEVER, Recording
from trainkit.gpu_memory.replay.replays import Alternative, ReplayResult, Replays
from trainkit.gpu_memory.segments import bytes_in, segment_map
from trainkit.report import Question, Report
from trainkit.run.history import memory_lines
from trainkit.units import format_bytes, plural

_WORTH_SAVING = 0.05  # of reserved memory

_RECORD_HISTORY = "Call `torch.cuda.memory._record_memory_history()` before the work that you want to see."


def report_on(recordings: list[Recording], shown: Recording, conf: str | None, gpu: int | None) -> Report:
    report = Report("replay", "healthy", "", basis="recorded")
    allocated, reserved = shown.peak_allocated, shown.peak_reserved
    report.facts = {
        "peak_allocated_bytes": allocated,
        "peak_reserved_bytes": reserved,
        "recorded_peak_allocated_bytes": allocated,
        "recorded_peak_reserved_bytes": reserved,
        "device": shown.device,
        "devices": [
            {"device": r.device, "peak_allocated_bytes": r.peak_allocated, "peak_reserved_bytes": r.peak_reserved}
            for r in recordings
        ],
        "events": shown.events,
        "starts_mid_run": shown.starts_mid_run,
        "recorded_conf": shown.conf,
        "failed_requests": len(shown.failures),
    }
    if len(recordings) > 1:
        report.exhibits.append(_device_table(recordings, shown))
    if shown.calls:
        _describe_trace(report, shown)
        _add_peak(report, shown)
        _add_growth(report, shown)
        _add_replays(report, shown, conf, gpu)
        if report.verdict == "healthy":
            covered = plural(shown.events, "recorded event")
            report.questions = [Question("GPU memory", "passed", covered, _left_out(report, shown, gpu))]
    else:
        _describe_moment(report, shown)
        _add_peak(report, shown)
    return report


def _left_out(report: Report, recording: Recording, gpu: int | None) -> list[str]:
    convolves = any("conv" in frame.function.lower() for stack in recording.stacks for frame in stack)
    is_inexact = report.facts["replay_match"] < 1
    applies = {
        f"the job {'before and ' * recording.starts_mid_run}after the recorded part": True,
        f"growth, which takes {FEWEST_STEPS} steps to see": report.facts["growth_bytes_per_step"] is None,
        "other programs on that GPU": gpu,
        "the workspaces that cuDNN would choose there": gpu and convolves,
        "the allocator's exact choices, because the replay differs from the recording": gpu and is_inexact,
    }
    return [part for part, does in applies.items() if does]


def _describe_moment(report: Report, recording: Recording) -> None:
    report.verdict = "inconclusive"
    report.summary = (
        f"The snapshot has no trace, so it shows one moment: {format_bytes(recording.allocated[-1])} allocated and "
        f"{format_bytes(recording.reserved[-1])} reserved. The job's peak may have been higher. {_RECORD_HISTORY}"
    )
    for key in ("replay_match", "growth_bytes_per_step", "alternatives", "fits"):
        report.facts[key], report.unknown[key] = None, "the snapshot has no trace"


def _describe_trace(report: Report, recording: Recording) -> None:
    blocks, when = recording.blocks, " from the middle of a run" if recording.starts_mid_run else ""
    report.summary = (
        f"In {plural(recording.events, 'recorded event')}{when}, tensors "
        f"peaked at {format_bytes(recording.peak_allocated)} and PyTorch reserved up to "
        f"{format_bytes(recording.peak_reserved)}."
    )
    if recording.flushes and not recording.failures:
        times = "once" if recording.flushes == 1 else f"{recording.flushes:,} times"
        report.summary += f" The GPU was probably full {times}, and PyTorch released its cache to continue."
    marks = [Mark(recording.peak_event + 1, "peak")]
    if recording.failures:
        marks = [Mark(recording.failures[-1].event + 1, "out of memory")]
    report.exhibits.append(timeline(recording, marks))
    if not any(born != BEFORE and freed != NEVER for born, freed in zip(blocks.born, blocks.freed, strict=True)):
        report.verdict = "inconclusive"
        report.summary += (
            f" No tensor is both allocated and freed in the trace, so it has no training step. {_RECORD_HISTORY}"
        )
    if recording.contradictions:
        report.verdict = "inconclusive"
        report.summary += (
            f" The trace is incomplete, so these figures may be wrong. In {plural(recording.contradictions, 'place')}, "
            "it disagrees with itself or with the final segments. Recording with `skip_actions` causes this."
        )


def _add_peak(report: Report, recording: Recording) -> None:
    when = "at the peak of allocated memory" if recording.calls else "when the snapshot was taken"
    event = recording.peak_event
    segments, found = segments_at(recording, event), holders(recording, in_use_at(recording, event))
    report.facts["cached_at_peak_bytes"] = bytes_in(segments, "cached")
    report.facts["stranded_at_peak_bytes"] = bytes_in(segments, "stranded")
    report.exhibits.append(segment_map(segments, f"Segments {when}", "recorded"))
    report.exhibits[-1].folded = bool(recording.failures)
    if any(holder.stack for holder in found):
        report.facts["holders"] = [{"name": holder.name, "bytes": holder.size} for holder in found[:MOST_HOLDERS]]
        report.exhibits += [holder_table(found, f"What was in use {when}"), stack_listing(found, "Their stacks")]
    else:
        report.facts["holders"], report.unknown["holders"] = None, "the snapshot has no stacks for those blocks"
    if recording.calls:
        hint = "In a notebook, `tk.scrubber(path)` shows the memory in use after any event."
        report.exhibits.append(Note(hint))


def _add_growth(report: Report, recording: Recording) -> None:
    steps = find_steps(recording)
    report.facts["steps"] = len(steps.ends) if steps else None
    report.facts["growth_bytes_per_step"] = steps.per_step if steps else None
    if steps is None:
        report.unknown["steps"] = report.unknown["growth_bytes_per_step"] = "the trace has no repeating step"
        return
    report.exhibits.append(step_table(recording, steps))
    if steps.per_step is None:
        report.unknown["growth_bytes_per_step"] = f"growth cannot be judged over {plural(len(steps.ends), steps.noun)}"
    elif steps.kept:
        report.findings.append(growth_finding(recording, steps))
        report.verdict = "faulty" if steps.by_optimizer and not recording.contradictions else "inconclusive"


def _add_replays(report: Report, recording: Recording, conf: str | None, gpu: int | None) -> None:
    replays = Replays(recording)
    alternatives = replays.alternatives(conf, gpu)
    report.exhibits += [_match_note(replays), _alternatives_table(replays, alternatives, gpu)]
    unchanged = replays.unchanged
    modelled = {
        "replay_match": unchanged.agreeing / unchanged.allocations if unchanged.allocations else 1.0,
        "replay_peak_reserved_bytes": unchanged.peak_reserved,
        "alternatives": [_alternative_facts(other) for other in alternatives],
    }
    if replays.failure:
        # A leak that shows step after step is why the GPU became full. A repeat that may be a layer is not.
        position = len(report.findings) if report.verdict == "faulty" else 0
        report.findings.insert(position, recorded_failure(recording, replays.failure, alternatives))
        report.verdict = "faulty"
        report.summary = f"An allocation failed. {report.summary}"

    baseline = alternatives[0].unlimited.peak_reserved
    best = min(alternatives, key=lambda other: other.unlimited.peak_reserved)
    if conf is not None or gpu is not None:
        asked = next(other for other in alternatives if other.conf == (recording.conf if conf is None else conf))
        error = asked.on_gpu.error if asked.on_gpu else None
        outcome = asked.on_gpu if asked.on_gpu and not error else asked.unlimited
        modelled |= {"peak_allocated_bytes": outcome.peak_allocated, "peak_reserved_bytes": outcome.peak_reserved}
        result = "runs out of memory" if error else f"reserves up to {format_bytes(outcome.peak_reserved)}"
        where = f" on a GPU of {format_bytes(gpu)}" if gpu else ""
        report.summary += f" Replayed with {_named(asked.conf)}{where}, it {result} (modelled)."
        if gpu:
            modelled["fits"] = error is None
        if gpu and error:
            report.findings.append(modelled_failure(error, gpu, outcome.peak_allocated, alternatives))
            report.verdict = "faulty"
    elif not report.findings and (saved := baseline - best.unlimited.peak_reserved) > _WORTH_SAVING * baseline:
        report.summary += (
            f" With enough GPU memory, the job's own options reserve {format_bytes(baseline)}, and {_named(best.conf)} "
            f"would reserve {format_bytes(saved)} less (modelled)."
        )
    report.facts |= modelled
    report.basis_of |= dict.fromkeys([*modelled, "modelled_requested_bytes", "modelled_room_bytes"], "modelled")


def _named(conf: str) -> str:
    return f"`{conf}`" if conf else "the default options"


def _alternative_facts(other: Alternative) -> dict[str, object]:
    return {
        "conf": other.conf,
        "peak_reserved_bytes": other.unlimited.peak_reserved,
        "smallest_card_bytes": other.smallest_gpu,
        "gets_past_failure": other.gets_past_failure,
        "fits": other.on_gpu and other.on_gpu.error is None,
    }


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


def _match_note(replays: Replays) -> Note:
    outcome, peak = replays.unchanged, replays.recording.peak_reserved
    allocations = plural(outcome.allocations, "allocation")
    if outcome.exact:
        text = (
            "With the job's own options, the model of the allocator matches the recording byte for byte over "
            f"{allocations}."
        )
    else:
        text = (
            f"With the job's own options, the model of the allocator matches the recording in {outcome.agreeing:,} of "
            f"{allocations}. It reserves up to {format_bytes(outcome.peak_reserved)}, and the recording shows "
            f"{format_bytes(peak)}. So the modelled figures are only estimates. Possible causes are options that the "
            "snapshot does not record, another process on the GPU, and CUDA graphs."
        )
    return Note(text, "How closely the replay matches")


def _alternatives_table(replays: Replays, alternatives: list[Alternative], gpu: int | None) -> Table:
    recording, baseline = replays.recording, alternatives[0].unlimited.peak_reserved
    columns = ["Options", "Reserved if the GPU never fills", "Saves", "Smallest GPU"]
    if replays.failure:
        columns.append("The failed request")
    if gpu:
        columns.append(f"On {format_bytes(gpu)}")
    rows: list[list[str]] = []
    tones: list[Tone] = []
    for other in alternatives:
        saved = baseline - other.unlimited.peak_reserved
        name = f"`{other.conf}`" if other.conf else "defaults"
        saves = format_bytes(saved) if saved > 0 else f"costs {format_bytes(-saved)}" if saved else "nothing"
        row = [name if rows else f"{name} (the job's)", format_bytes(other.unlimited.peak_reserved)]
        row += [saves if rows else "", f"{other.smallest_gpu >> 30} GiB" if other.smallest_gpu else "none of them"]
        if replays.failure:
            row.append("succeeds" if other.gets_past_failure else "fails")
        if other.on_gpu:
            row.append(_on_gpu(other.on_gpu))
        rows.append(row)
        tones.append("good" if saved > _WORTH_SAVING * baseline else "")
    caption = (
        "When the GPU is full, PyTorch releases its cache and tries again, so a job can run with less memory than it "
        f"would reserve. The smallest GPU is chosen from common sizes, with {format_bytes(ASSUMED_CONTEXT)} assumed "
        "for the CUDA context."
    )
    if recording.starts_mid_run:
        caption += (
            " The trace starts in the middle of a run. Each row starts with an empty cache and the tensors that were "
            "in use at that time. Compare the rows with each other, not with the recording."
        )
    if replays.skipped:
        caption += (
            " The trace is long, so some options and smaller GPUs were not tried. Use `conf` and `gpu` to try them."
        )
    return Table("The same trace under other options", columns, rows, "modelled", tones, caption)


def _device_table(recordings: list[Recording], shown: Recording) -> Table:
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


def _on_gpu(outcome: ReplayResult) -> str:
    if outcome.error:
        return "out of memory"
    return f"fits, after {plural(outcome.flushes, 'retry', 'retries')}" if outcome.flushes else "fits"
