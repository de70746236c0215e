"""Who holds the card at an out-of-memory error, and which of them is to blame."""

from dataclasses import dataclass
from typing import Literal

from trainkit.messages.rules.oom_figures import OomFigures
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
class Card:
    """The card's bytes by holder. What the message does not attribute to any process is `unattributed`."""

    total: int
    requested: int
    allocated: int
    unused: int
    own_overhead: int
    others: int
    unattributed: int
    free: int
    allowed: int | None
    other_pids: list[int]

    @property
    def foreign(self) -> int:
        """The least that other processes hold."""
        allowance = 0 if self.own_overhead else OWN_OVERHEAD_BYTES
        return self.others + max(0, round(self.unattributed - allowance - OWN_OVERHEAD_SHARE * self.total))


def divide(figures: OomFigures) -> Card | None:
    """None if the message has too few figures."""
    total, requested, free = figures.total, figures.requested, figures.free
    own = figures.this_process
    allocated = figures.allocated
    if not total or requested is None or free is None or allocated is None:
        return None
    reserved = max(allocated, figures.reserved or 0)
    others = list(figures.processes)
    if own is None:
        # In a container NVML lists the job under its host pid: it is the smallest entry that can hold its memory.
        candidates = [process for process in others if process[1] >= reserved * 0.99]
        if candidates:
            others.remove(job := min(candidates, key=lambda process: process[1]))
            # If it is far larger than a job with these tensors, it may be someone else's after all.
            own = job[1] if job[1] - reserved < _large_overhead(total) else None
    free = free if free <= total else 0  # ROCm has printed a negative figure as a huge one
    outside = max(0, total - free - reserved)
    own_overhead = min(outside, max(0, (own or 0) - reserved))
    held = min(outside - own_overhead, sum(used for _, used in others))
    pids = [pid for pid, _ in sorted(others, key=lambda process: -process[1])]
    rest = outside - own_overhead - held
    return Card(
        total, requested, allocated, reserved - allocated, own_overhead, held, rest, free, figures.allowed, pids
    )


def is_crowded(figures: OomFigures) -> bool:
    """Whether the list of processes alone shows that others are to blame, in a message that is cut short."""
    total, held = figures.total, sorted(used for _, used in figures.processes)
    if not total or (figures.allocated or 0) + (figures.requested or 0) > total:
        return False
    # Unless the job is named apart, it may be the largest entry.
    return sum(held if figures.names_this_process else held[:-1]) >= OTHERS_SHARE * total


def cause_of(card: Card) -> Cause:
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
    return "not-torch" if card.own_overhead >= _large_overhead(card.total) else "full"


def _is_much(unused: int, room: int) -> bool:
    return unused >= max(UNUSED_SHARE * room, min(SLIVERS, room / 4))


def _large_overhead(total: int) -> float:
    return OWN_OVERHEAD_BYTES + (OWN_OVERHEAD_SHARE + OTHERS_SHARE) * total
