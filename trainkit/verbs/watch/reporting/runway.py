"""How long a growing job has until something runs out."""

from dataclasses import dataclass

from trainkit.meters.samples import HostLimits
from trainkit.units import format_seconds


@dataclass(frozen=True)
class Rates:
    """Growth per second."""

    memory_bytes: float = 0
    shared_bytes: float = 0
    descriptors: float = 0
    gpu_bytes: float = 0


@dataclass(frozen=True)
class Runway:
    resource: str  # machine, cgroup, shared-memory, descriptors or gpu
    seconds: float

    def __str__(self) -> str:
        what = {
            "machine": "this machine's memory runs out",
            "cgroup": "the cgroup's memory limit is reached",
            "shared-memory": "shared memory (/dev/shm) runs out",
            "descriptors": "the limit on open files is reached",
            "gpu": "the GPU's memory runs out",
        }
        return f"At this rate {what[self.resource]} in {format_seconds(self.seconds)} (modelled)."


def runway(limits: HostLimits, rates: Rates, taken: Rates, gpu_total_bytes: int | None = None) -> Runway | None:
    """What runs out first. `taken` holds amounts, not rates: what is in use that `limits` does not reflect."""
    memory = "machine" if limits.usable_bytes == limits.available_bytes else "cgroup"
    budgets = (
        (memory, limits.usable_bytes, taken.memory_bytes, rates.memory_bytes),
        ("shared-memory", limits.shm_available_bytes, taken.shared_bytes, rates.shared_bytes),
        ("descriptors", limits.descriptor_limit, taken.descriptors, rates.descriptors),
        ("gpu", gpu_total_bytes, taken.gpu_bytes, rates.gpu_bytes),
    )
    ends = [
        Runway(resource, max(0, room - used) / rate)
        for resource, room, used, rate in budgets
        if room is not None and room >= 0 and rate > 0
    ]
    return min(ends, key=lambda end: end.seconds, default=None)
