"""What the tracer writes down."""

from dataclasses import dataclass, field
from typing import Literal

from trainkit.observers.frames import Frame

Kind = Literal["parameters", "gradients", "optimizer state", "activations", "temporaries"]
Stage = Literal["set-up", "forward", "backward", "optimizer"]
Caveat = Literal["to-cpu", "host-operands", "cudnn", "cudnn-rnn", "no-step", "eval-mode", "no-blocks", "sequence-first"]


@dataclass(slots=True)
class Allocation:
    size: int
    module: str | None = None  # the path of the module that owns or was running; "" is the model itself
    site: Frame | None = None  # the innermost line outside torch
    kind: Kind | None = None  # None: its lifetime says whether it is an activation or a temporary


@dataclass(frozen=True)
class Phase:
    start: int  # the index of its first event
    step: int
    stage: Stage


@dataclass
class Trace:
    """An event is the index of an allocation, its complement (`~`) for the free, or None for `empty_cache`."""

    allocations: list[Allocation] = field(default_factory=list)
    events: list[int | None] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    shapes: list[tuple[tuple[int, ...], ...]] = field(default_factory=list)  # of each step's batch
    batch_size: int | None = None
    caveats: set[Caveat] = field(default_factory=set)

    @property
    def shapes_change(self) -> bool:
        return len(set(self.shapes)) > 1
