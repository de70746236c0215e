"""Decides whether GPU memory grows from step to step. The same rule is used for a snapshot and for a traced job."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from trainkit.units import MiB

FEWEST_STEPS = 7  # two that build state, four to compare, and a last one whose tensors may still be in use
_LEAST_SHARE_OF_A_THIRD = 0.1
_SHARE_OF_PEAK_THAT_MATTERS = 0.01


@dataclass(frozen=True)
class Growth:
    per_step: int
    kept: list[int] = field(default_factory=list)  # the blocks that accumulate, if some do


def growth_over(
    ends: Sequence[int], alive: Iterable[tuple[int, int, int]], allocated_at: Callable[[int], int], peak: int
) -> Growth | None:
    """None if there are too few steps to decide.

    `ends` has each step's last event. `alive` has the number, first event and size of each block held at the end.
    """
    if len(ends) < FEWEST_STEPS:
        return None
    judged, kept, kept_by_third = len(ends) - 3, [], [0, 0, 0]
    for number, born, size in alive:
        if ends[1] < born <= ends[-2]:
            kept.append(number)
            kept_by_third[(bisect_left(ends, born) - 2) * 3 // judged] += size
    total, rise = sum(kept_by_third), allocated_at(ends[-2]) - allocated_at(ends[1])
    # Larger batches raise the level and keep nothing; a full queue keeps recent blocks and has freed early ones.
    steady = min(kept_by_third) > _LEAST_SHARE_OF_A_THIRD * total and 2 * rise > total
    matters = total >= min(judged * MiB, _SHARE_OF_PEAK_THAT_MATTERS * peak)
    return Growth(total // judged, kept) if steady and matters else Growth(rise // judged)
