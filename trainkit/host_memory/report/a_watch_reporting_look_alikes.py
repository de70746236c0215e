"""Things that look like a leak in `top` and are not one, explained when they were seen."""

from trainkit.exhibits import Note
from trainkit.host_memory.diagnosis.process import Process
from trainkit.host_memory.diagnosis.process_watch_diagnosis_cause import MANY_ITEMS
from trainkit.host_memory.diagnosis.suspects import Suspect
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
            f"Adding up RSS, as `top` invites, gives {format_bytes(peak.summed_rss_bytes)} for "
            f"{format_bytes(peak.total_bytes)} in use: it counts a shared page once for every process."
        )
        notes["summed-rss"] = Note(text, "Summed RSS is too high")
    if (mapped := max(map(_mapped, samples)) - _mapped(samples[0])) >= 2 * _NOTICEABLE:
        text = (
            f"RSS includes {format_bytes(mapped)} more of mapped files than at the start. Those pages are the "
            "disk cache, which the system takes back when it needs them."
        )
        notes["mapped-files"] = Note(text, "Mapped files are not a leak")
    return notes


def of_recording(recording: HeapRecording, diagnosis: Diagnosis) -> dict[str, Note]:
    main = Process(recording.main, recording)
    notes: dict[str, Note] = {}
    if diagnosis.growth != "flat" or diagnosis.no_holder or not main.log.gauges:
        return notes
    if main.live.fall >= _NOTICEABLE:
        holder = max(diagnosis.harmless, key=lambda suspect: suspect.grown_bytes, default=None)
        where = f" in `{holder.holder.label}`" if holder and holder.grown_bytes >= main.live.fall / 2 else ""
        text = f"{format_bytes(main.live.fall)} builds up{where} and is freed again. The low points do not rise."
        notes["sawtooth"] = Note(text, "A sawtooth is not a leak")
    residents = [gauge.resident_bytes for gauge in main.log.gauges]
    if "sawtooth" not in notes and (gain := min(residents[len(residents) // 2 :]) - residents[0]) >= _NOTICEABLE:
        text = (
            f"The main process took {format_bytes(gain)} early on and then no more to speak of. Optimizer state, "
            "lazy imports and the allocator's own pools all arrive in the first steps."
        )
        notes["warm-up"] = Note(text, "Warm-up is not a leak")
    if slow := [s for s in diagnosis.harmless if s.course == "steady" and s.added >= MANY_ITEMS and s.bytes_each]:
        notes["slow-growth"] = _slow_growth(max(slow, key=lambda suspect: suspect.rate * suspect.bytes_each))
    return notes


def _slow_growth(suspect: Suspect) -> Note:
    rate = suspect.rate * suspect.bytes_each
    text = (
        f"`{suspect.holder.label}` grows by {format_bytes(rate)} a step, which is "
        f"1 GiB after {float(f'{GiB / rate:.2g}'):,.0f} steps (modelled)."
    )
    return Note(text, "Too small to call a leak")


def _mapped(sample: TreeSample) -> int:
    return max((process.mapped_bytes or 0 for process in sample.processes), default=0)
