"""What a report says beside its findings: things that only look like a leak, and what the run did not check."""

import re

from trainkit.exhibits import Note
from trainkit.host_memory.diagnosis.from_outside import LEAST_GROWTH, LEAST_UNSEEN
from trainkit.host_memory.diagnosis.growth import LEAST_LEAK, LEAST_LEAK_PER_STEP, MANY_ITEMS, Process, Suspect
from trainkit.host_memory.diagnosis.verdict import Diagnosis
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import HeapRecording
from trainkit.run.history import Placed
from trainkit.run.samples import TreeSample
from trainkit.units import GiB, KiB, MiB, format_bytes

_NOTICEABLE = 32 * MiB
_SMALLEST_JOB = 64 * MiB  # of RSS. Importing torch takes more than this
_PINS_MEMORY = re.compile(r"pin_memory(\(|\s*=\s*True)")
_USES_A_GPU = re.compile(r"\b(cuda|gpu|Trainer|Accelerator)\b")


def why_not_checked(watched: Watched, diagnosis: Diagnosis) -> str:
    """Why a run that found no fault does not show that there is none. This is empty if it does."""
    recording = watched.recording
    is_complete = watched.succeeded or (recording.end and recording.end.reason == "epochs")
    if watched.observer_failed:
        return "trainkit could not measure inside the job"
    if recording.awaits_epochs and not is_complete:
        return "no leak so far, but the second epoch did not end"
    if watched.unchecked:
        return f"no leak so far, but {watched.unchecked} was not checked"
    sizes = (process.rss_bytes for sample in watched.samples for process in sample.processes)
    if diagnosis.no_holder and max(sizes, default=0) < _SMALLEST_JOB:
        return "no process was large enough to be training, so the job may be in a container or on another host"
    return ""


def left_out(watched: Watched, diagnosis: Diagnosis) -> list[str]:
    """What a passed check of this run says nothing about."""
    parts = _unseen_from_outside(watched) if diagnosis.no_holder else _unseen_from_inside(watched)
    if any(sample.method != "pss" for sample in watched.samples):
        parts.append("shared memory and heap fragmentation, which this system cannot measure")
    return [*parts, *watched.left_out, "short peaks between two samples"]


def _unseen_from_outside(watched: Watched) -> list[str]:
    parts = [f"leaks that added less than about {2 * LEAST_GROWTH // MiB} MiB during the watch"]
    if not watched.succeeded:
        parts.append("code that runs later")
    if watched.record and not watched.record.torch_version:
        parts.append("processes in a container or on another host")
    return parts


def _unseen_from_inside(watched: Watched) -> list[str]:
    recording = watched.recording
    parts = [f"leaks of less than {LEAST_LEAK_PER_STEP // KiB} KiB per step, or {LEAST_LEAK // MiB} MiB in this run"]
    if watched.program.loop or not watched.succeeded:
        parts.append(f"code that runs rarely, or only after step {recording.main.steps:,}")
    if watched.skip_after:
        parts.append("the batches that were skipped")
    children = (p for sample in watched.samples for p in sample.processes if p.parent in watched.recordings)
    if not recording.workers and any(p.pid not in watched.recordings and "helper" not in p.label for p in children):
        parts.append(f"leaks of less than {LEAST_UNSEEN // MiB} MiB in child processes")
    if all(gauge.cuda_total_bytes is None for gauge in recording.main.gauges):
        source = "\n".join(recording.sources.values())
        if any(loader.pins_memory for loader in recording.loaders) or _PINS_MEMORY.search(source):
            parts.append("pinned memory, because no GPU was used")
        if _USES_A_GPU.search(source):
            parts.append("cuDNN's caches, because no GPU was used")
    return parts


def of_samples(placed: list[Placed]) -> dict[str, Note]:
    samples = [sample for _, sample in placed if sample.method == "pss"]
    if not samples:
        return {}
    notes = {}
    peak = max(samples, key=lambda sample: sample.summed_rss_bytes)
    if len(peak.processes) > 1 and peak.summed_rss_bytes >= 1.5 * peak.total_bytes:
        text = (
            f"The memory that `top` shows for each process (RSS) adds up to {format_bytes(peak.summed_rss_bytes)}, but "
            f"the job uses only {format_bytes(peak.total_bytes)}. That sum counts shared memory once for each process."
        )
        notes["summed-rss"] = Note(text, "The sum in `top` is too high")
    if (mapped := max(map(_mapped, samples)) - _mapped(samples[0])) >= 2 * _NOTICEABLE:
        text = (
            f"RSS includes {format_bytes(mapped)} more of mapped files than at the start. Those pages are the "
            "disk cache. The system frees them when it needs the memory."
        )
        notes["mapped-files"] = Note(text, "Mapped files are not a leak")
    return notes


def of_recording(recording: HeapRecording, diagnosis: Diagnosis) -> dict[str, Note]:
    main = Process(recording.main, recording)
    notes: dict[str, Note] = {}
    if diagnosis.growth != "flat" or diagnosis.no_holder or not main.log.gauges:
        return notes
    if main.live.fall >= _NOTICEABLE:
        holder = max(diagnosis.harmless, key=lambda candidate: candidate.grown_bytes, default=None)
        where = f" in `{holder.holder.label}`" if holder and holder.grown_bytes >= main.live.fall / 2 else ""
        text = f"{format_bytes(main.live.fall)} builds up{where} and is then freed. The lowest points do not rise."
        notes["sawtooth"] = Note(text, "Memory that is freed again is not a leak")
    residents = [gauge.resident_bytes for gauge in main.log.gauges]
    if "sawtooth" not in notes and (gain := min(residents[len(residents) // 2 :]) - residents[0]) >= _NOTICEABLE:
        text = (
            f"The main process took {format_bytes(gain)} at the start, and then stopped growing. The optimizer's "
            "state, late imports and the allocator's pools all take their memory in the first steps."
        )
        notes["warm-up"] = Note(text, "Warm-up is not a leak")
    if slow := [s for s in diagnosis.harmless if s.course == "steady" and s.additions >= MANY_ITEMS and s.bytes_each]:
        notes["slow-growth"] = _slow_growth(max(slow, key=lambda candidate: candidate.bytes_per_step))
    return notes


def _slow_growth(candidate: Suspect) -> Note:
    rate = candidate.bytes_per_step
    text = (
        f"`{candidate.holder.label}` grows by {format_bytes(rate)} per step. "
        f"At that rate, it reaches 1 GiB after about {float(f'{GiB / rate:.2g}'):,.0f} steps."
    )
    return Note(text, "Too small to call a leak")


def _mapped(sample: TreeSample) -> int:
    return max((process.mapped_bytes or 0 for process in sample.processes), default=0)
