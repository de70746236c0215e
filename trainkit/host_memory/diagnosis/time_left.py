"""Estimates how long a growing job can run before a resource runs out."""

from dataclasses import dataclass

from trainkit.host_memory.diagnosis.from_outside import LEAST_DESCRIPTORS
from trainkit.host_memory.diagnosis.process import processes, trend
from trainkit.host_memory.diagnosis.verdict import Diagnosis
from trainkit.run.history import Placed
from trainkit.run.samples import HostLimits
from trainkit.units import MiB, format_seconds


@dataclass(frozen=True)
class Rates:
    """Growth per second."""

    memory_bytes: float = 0
    shared_bytes: float = 0
    descriptors: float = 0
    gpu_bytes: float = 0


@dataclass(frozen=True)
class TimeLeft:
    resource: str  # machine, cgroup, shared-memory, descriptors or gpu
    seconds: float

    def __str__(self) -> str:
        what = {
            "machine": "this machine's memory runs out",
            "cgroup": "the job's memory limit (its cgroup) is reached",
            "shared-memory": "shared memory (/dev/shm) runs out",
            "descriptors": "the limit on open files is reached",
            "gpu": "the GPU's memory runs out",
        }
        return f"At this rate, {what[self.resource]} in about {format_seconds(self.seconds)}."


def time_left_of(
    diagnosis: Diagnosis, placed: list[Placed], seconds: float, limits: HostLimits, ranks: int
) -> TimeLeft | None:
    """`placed` spans `seconds`, and `limits` were read at its start."""
    if not (diagnosis.causes and placed and seconds):
        return None
    first, peak = placed[0][1], max((sample for _, sample in placed), key=lambda sample: sample.total_bytes)
    recording, gpu_rate, gauge = diagnosis.recording, 0.0, None
    if diagnosis.no_holder:
        speed = 1.0
        file_rate = trend(((x, sample.most_descriptors) for x, sample in placed), LEAST_DESCRIPTORS).steady_rate
    else:  # the observers' readings are closer together
        speed, gauge = recording.main.steps / seconds, recording.main.gauges[-1]
        file_rate = max(process.descriptors.steady_rate / process.copies for process in processes(recording))
        gpu_rate = trend(((each.step, each.cuda_allocated_bytes) for each in recording.main.gauges), MiB).steady_rate
    rates = Rates(
        max(0, diagnosis.bytes_per_second(seconds) - gpu_rate * speed * len(diagnosis.causes[0].ranks)) * ranks,
        trend(((x, sample.shared_bytes) for x, sample in placed), MiB).steady_rate * speed * ranks,
        file_rate * speed,
        gpu_rate * speed,
    )
    taken = Rates(
        peak.total_bytes * ranks - first.total_bytes,
        (peak.shared_bytes or 0) * ranks - (first.shared_bytes or 0),
        max(sample.most_descriptors or 0 for _, sample in placed),
        (gauge and gauge.cuda_allocated_bytes) or 0,
    )
    return first_to_run_out(limits, rates, taken, gauge.cuda_total_bytes if gauge else None)


def first_to_run_out(
    limits: HostLimits, rates: Rates, taken: Rates, gpu_total_bytes: int | None = None
) -> TimeLeft | None:
    """`taken` holds amounts, not rates. It is what the job has used since `limits` were read."""
    memory = "machine" if limits.usable_bytes == limits.available_bytes else "cgroup"
    budgets = (
        (memory, limits.usable_bytes, taken.memory_bytes, rates.memory_bytes),
        ("shared-memory", limits.shm_available_bytes, taken.shared_bytes, rates.shared_bytes),
        ("descriptors", limits.descriptor_limit, taken.descriptors, rates.descriptors),
        ("gpu", gpu_total_bytes, taken.gpu_bytes, rates.gpu_bytes),
    )
    ends = [
        TimeLeft(resource, max(0, room - used) / rate)
        for resource, room, used, rate in budgets
        if room is not None and room >= 0 and rate > 0
    ]
    return min(ends, key=lambda end: end.seconds, default=None)
