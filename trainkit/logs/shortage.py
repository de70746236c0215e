"""Decides why GPU memory ran out. The same rule is used for an error message, a snapshot and an estimate."""

from dataclasses import dataclass, field
from typing import Literal

from trainkit.units import GiB, MiB

# A job's own CUDA context, kernels and NCCL buffers, when the message does not give them. The estimate is high, so that
# another process is never blamed for them.
OWN_OVERHEAD_BYTES, OWN_OVERHEAD_SHARE = 1.25 * GiB, 0.05
# Below these shares of the GPU, freeing the memory would only delay the failure.
OTHERS_SHARE, UNUSED_SHARE = 0.15, 0.07
OUTSIDE_SHARE = 0.3  # from this share of the GPU, memory outside the allocator is the first thing to report
USUALLY_UNUSED = 512 * MiB  # every job leaves about this much unused, which on a small GPU is over that share
SEGMENT_SLACK = 22 * MiB  # the allocator asks the driver for up to 20 MiB more than was requested

Cause = Literal["too-big", "full", "capped", "not-torch", "refused", "fragmentation", "other-process"]


@dataclass(frozen=True)
class Occupancy:
    """How the GPU's bytes were used when a request failed. `unattributed` bytes belong to no known process."""

    total: int
    requested: int
    allocated: int
    unused: int
    own_overhead: int
    free: int
    others: int = 0
    unattributed: int = 0
    allowed: int | None = None
    other_pids: list[int] = field(default_factory=list)

    @property
    def outside(self) -> int:
        """The bytes that are neither allocated, cached nor free."""
        return self.own_overhead + self.others + self.unattributed

    @property
    def has_much_outside(self) -> bool:
        return self.outside >= OUTSIDE_SHARE * self.total

    @property
    def foreign(self) -> int:
        """The least that other processes hold."""
        allowance = 0 if self.own_overhead else OWN_OVERHEAD_BYTES
        return self.others + max(0, round(self.unattributed - allowance - OWN_OVERHEAD_SHARE * self.total))


def cause_of(gpu: Occupancy) -> Cause:
    needed = gpu.allocated + gpu.requested
    if gpu.allowed is not None and needed + gpu.unused + SEGMENT_SLACK > gpu.allowed and gpu.free >= gpu.requested:
        return "fragmentation" if needed <= gpu.allowed and _is_much(gpu.unused, gpu.allowed) else "capped"
    if needed > gpu.total:
        return "too-big" if gpu.requested > gpu.total else "full"
    has_room = gpu.free >= gpu.requested + SEGMENT_SLACK
    crowded = gpu.foreign >= OTHERS_SHARE * gpu.total
    fragmented = _is_much(gpu.unused, gpu.total) and gpu.unused + gpu.free >= gpu.requested and not has_room
    if crowded and not (fragmented and gpu.unused > gpu.foreign):
        return "other-process"
    is_more_than_a_context = gpu.outside > OWN_OVERHEAD_BYTES + OWN_OVERHEAD_SHARE * gpu.total
    if gpu.has_much_outside and is_more_than_a_context and gpu.outside > gpu.unused and not has_room:
        return "not-torch" if 2 * gpu.own_overhead > gpu.outside else "other-process"
    if fragmented:
        return "fragmentation"
    if has_room:
        return "refused"
    return "not-torch" if gpu.own_overhead >= large_overhead(gpu.total) else "full"


def finding_id(cause: Cause | None) -> str:
    return f"cuda-oom-{cause if cause in ('fragmentation', 'other-process') else 'capacity'}"


def _is_much(unused: int, room: int) -> bool:
    return unused >= max(UNUSED_SHARE * room, min(USUALLY_UNUSED, room / 4))


def large_overhead(total: int) -> float:
    return OWN_OVERHEAD_BYTES + (OWN_OVERHEAD_SHARE + OTHERS_SHARE) * total
