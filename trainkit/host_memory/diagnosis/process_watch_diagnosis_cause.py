"""One reason why memory grows, before it is put into words."""

from dataclasses import dataclass, field
from typing import Literal

from trainkit.host_memory.records import Holder
from trainkit.report import Location
from trainkit.units import KiB, MiB

Growth = Literal["leak", "bounded", "flat", "undecided"]
Where = Literal["main", "workers"]
Phase = Literal["training", "validation"]

# Below these, growth is real but harmless, as a list of losses is.
LEAST_LEAK = 4 * MiB
LEAST_LEAK_PER_STEP = 1 * KiB
LEAST_BOUNDED = 8 * MiB
MANY_ITEMS = 20  # a holder that gained fewer may only be warming up


@dataclass
class Cause:
    """Sizes are for one process. A worker's rate per batch fetched is also all workers' rate per step."""

    mechanism: str  # a finding id
    growth: Growth
    where: Where
    reason: str  # why it stops, why it does not, or why that is not known: a clause
    held_bytes: float | None = None
    bytes_per_step: float | None = None
    ceiling_bytes: float | None = None
    projected: bool = False  # the ceiling was not reached in this run
    processes: int = 1
    holder: Holder | None = None
    names: list[str] = field(default_factory=list)
    locations: list[Location] = field(default_factory=list)
    evidence: str = ""
    wants_closer_look: bool = False  # no object accounts for it, so a second pass may say more
    cap: int | None = None  # the items at which the user's code stops it
    numbers: dict[str, int] = field(default_factory=dict)  # the user's whole-number settings
    bytes_per_second: float | None = None  # of a job that was seen only from outside, and has no steps
    items_swell: bool = False  # it is the holder's items that grow, and not their number
    phase: Phase | None = None  # in a job that has both
    ranks: list[int | None] = field(default_factory=lambda: [None])  # where it was found alike

    @property
    def is_on_gpu(self) -> bool:
        return self.mechanism == "gpu-cache-growth" or bool(self.holder and "cuda" in self.holder.traits)

    @property
    def total_ceiling_bytes(self) -> float | None:
        return None if self.ceiling_bytes is None else self.ceiling_bytes * self.processes
