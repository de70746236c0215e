"""Notes on things that were seen in a run, and that look like a leak but are not one."""

from trainkit.exhibits import Note
from trainkit.host_memory.diagnosis.candidates import Suspect
from trainkit.host_memory.diagnosis.process import MANY_ITEMS, Process
from trainkit.host_memory.diagnosis.verdict import Diagnosis
from trainkit.host_memory.records import HeapRecording
from trainkit.run.history import Placed
from trainkit.run.samples import TreeSample
from trainkit.units import GiB, MiB, format_bytes

_NOTICEABLE = 32 * MiB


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
    if slow := [s for s in diagnosis.harmless if s.course == "steady" and s.added >= MANY_ITEMS and s.bytes_each]:
        notes["slow-growth"] = _slow_growth(max(slow, key=lambda candidate: candidate.rate * candidate.bytes_each))
    return notes


def _slow_growth(candidate: Suspect) -> Note:
    rate = candidate.rate * candidate.bytes_each
    text = (
        f"`{candidate.holder.label}` grows by {format_bytes(rate)} per step. "
        f"At that rate, it reaches 1 GiB after about {float(f'{GiB / rate:.2g}'):,.0f} steps."
    )
    return Note(text, "Too small to call a leak")


def _mapped(sample: TreeSample) -> int:
    return max((process.mapped_bytes or 0 for process in sample.processes), default=0)
