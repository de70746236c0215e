"""Why GPU memory ran out: one rule for an error message, a snapshot and a prediction."""

from dataclasses import dataclass, field
from typing import Literal

from trainkit.units import GiB, MiB

# A job's own CUDA context, kernels and NCCL buffers, when the message does not give them: generous, so that
# another process is never blamed for them.
OWN_OVERHEAD_BYTES, OWN_OVERHEAD_SHARE = 1.25 * GiB, 0.05
# Below these shares of the card, winning the memory back would only put the failure off.
OTHERS_SHARE, UNUSED_SHARE = 0.15, 0.07
SLIVERS = 512 * MiB  # every job leaves about this much unused, which on a small card is over that share
SEGMENT_SLACK = 22 * MiB  # the allocator asks the driver for up to 20 MiB more than was requested

Cause = Literal["too-big", "full", "capped", "not-torch", "refused", "fragmentation", "other-process"]


@dataclass(frozen=True)
class Occupancy:
    """The card's bytes by holder when a request failed. What no process is known to hold is `unattributed`."""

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
    def foreign(self) -> int:
        """The least that other processes hold."""
        allowance = 0 if self.own_overhead else OWN_OVERHEAD_BYTES
        return self.others + max(0, round(self.unattributed - allowance - OWN_OVERHEAD_SHARE * self.total))


def cause_of(card: Occupancy) -> Cause:
    needed = card.allocated + card.requested
    if card.allowed is not None and needed + card.unused + SEGMENT_SLACK > card.allowed and card.free >= card.requested:
        return "fragmentation" if needed <= card.allowed and _is_much(card.unused, card.allowed) else "capped"
    if needed > card.total:
        return "too-big" if card.requested > card.total else "full"
    has_room = card.free >= card.requested + SEGMENT_SLACK
    crowded = card.foreign >= OTHERS_SHARE * card.total
    fragmented = _is_much(card.unused, card.total) and card.unused + card.free >= card.requested and not has_room
    if crowded and not (fragmented and card.unused > card.foreign):
        return "other-process"
    if fragmented:
        return "fragmentation"
    if has_room:
        return "refused"
    return "not-torch" if card.own_overhead >= large_overhead(card.total) else "full"


def finding_id(cause: Cause | None) -> str:
    return f"cuda-oom-{cause if cause in ('fragmentation', 'other-process') else 'capacity'}"


def _is_much(unused: int, room: int) -> bool:
    return unused >= max(UNUSED_SHARE * room, min(SLIVERS, room / 4))


def large_overhead(total: int) -> float:
    return OWN_OVERHEAD_BYTES + (OWN_OVERHEAD_SHARE + OTHERS_SHARE) * total
