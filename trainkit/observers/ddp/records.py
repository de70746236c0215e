"""What a trial is asked to do, and what its ranks report, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trainkit.observers.frames import Frame

Checkpointing = Literal["as-written", "non-reentrant", "off"]
RegionKind = Literal["reentrant", "non-reentrant", "function"]


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks that torchrun started meet for one trial."""

    host: str
    port: int
    prefix: str
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


@dataclass(frozen=True)
class Plan:
    """One trial. A reference runs plain autograd on each rank's data, without DDP or checkpointing."""

    steps: int
    reference: bool = False
    checkpointing: Checkpointing = "as-written"
    ddp: tuple[tuple[str, bool], ...] = ()  # overrides of the user's keywords; see `Settings` for the names
    accumulate: bool = False  # two batches a step, the first under no_sync()
    observe: bool = False
    measure_activations: bool = False
    size_guard: bool = False  # give up on a large model, so that it can be weighed before it is built
    cuda_as_cpu: bool = False
    device: str = "auto"
    rendezvous: Rendezvous | None = None


@dataclass(frozen=True)
class Settings:
    """The DDP keywords that matter to a diagnosis."""

    find_unused_parameters: bool = False
    static_graph: bool = False
    sync_buffers: bool = True


@dataclass
class Setup:
    """The model as a rank built it."""

    settings: Settings
    trainable: list[str]
    buffers: dict[str, tuple[int, ...]]  # shapes
    parameter_count: int
    device: str
    backend: str
    buffer_keyword: str = "broadcast_buffers"  # what this torch calls the switch
    created_at: dict[str, Frame] = field(default_factory=dict)  # the user's line that made each trainable parameter


@dataclass
class Region:
    """One call of `checkpoint`, or of a hand-written autograd Function that uses parameters."""

    kind: RegionKind
    site: Frame | None = None  # the user's innermost line, or failing that the library's
    module: str = ""  # the path of the module that it runs, or is called from
    caller: str = ""  # the library that made the call; empty if the user's own line did
    statement: str = ""  # the whole statement at `site`
    function: str = ""  # the class of a hand-written Function
    implicit: bool = False  # use_reentrant was left out
    keywords: list[str] = field(default_factory=list)  # extra keywords for the checkpointed function
    parameters: list[str] = field(default_factory=list)
    cut: Literal["", "inputs", "outputs"] = ""  # why no gradient can enter it
    unrestored: str = ""  # a random generator that it draws from and that the recomputation does not rewind
    unstable: str = ""  # a module that gave another output for the same input when it was recomputed
    in_backward: bool = False  # it was nested in a region that was being recomputed


@dataclass(frozen=True)
class Use:
    """A line that reads a trainable parameter."""

    parameter: str
    site: Frame | None
    entry: Frame | None  # the user's outermost line, which is usually in `step`
    forward: int | None  # which call of DDP's forward it was in; None outside them
    region: int | None


class Firing(NamedTuple):
    """A parameter's gradient was accumulated, which is what DDP listens for."""

    parameter: str
    region: int | None  # the region whose inner backward did it; None for the main backward


@dataclass
class Trace:
    """What happened in one step on one rank."""

    regions: dict[int, Region] = field(default_factory=dict)
    uses: list[Use] = field(default_factory=list)
    firings: list[Firing] = field(default_factory=list)
    forwards: list[Frame | None] = field(default_factory=list)  # calls of DDP's forward
    synced_forwards: int = 0  # those with gradients on, outside no_sync()
    unreachable: list[str] = field(default_factory=list)  # parameters that the last one's output does not lead to
    output_type: str = ""
    output_searchable: bool = True  # find_unused_parameters can see tensors in the output
    output_flattens: bool = True  # static_graph can
    last_recomputed: int | None = None
    exposed_buffers: list[str] = field(default_factory=list)  # saved for backward when a broadcast came
    overwritten_buffers: list[str] = field(default_factory=list)  # those among them that it changes
    buffers_differ: bool = False  # between ranks
    low_precision: bool = False


class Sketch(NamedTuple):
    """A linear summary of a gradient that keeps lengths and distances, in about a hundred numbers."""

    size: int
    values: Sequence[float]


@dataclass
class Step:
    trace: Trace
    gradients: dict[str, Sketch] | None  # None if the step did not end
    seconds: float = 0.0


@dataclass(frozen=True)
class Stop:
    """Where a rank stood when the ranks turned out to want different things."""

    rank: int
    doing: str
    site: Frame | None


@dataclass
class RankLog:
    setup: Setup | None = None
    steps: list[Step] = field(default_factory=list)
    phase: Literal["building", "loading", "stepping", "done"] = "building"
    notes: list[str] = field(default_factory=list)
    standoff: list[Stop] = field(default_factory=list)
    too_big: Literal["", "perhaps", "meta"] = ""  # it was not built, or has no values to train
    activation_bytes: int | None = None

    def add(self, kind: str, payload: Any) -> None:
        """Take in one event that the rank emitted."""
        if kind == "step":
            self.steps.append(payload)
        elif kind == "note":
            if payload not in self.notes:
                self.notes.append(payload)
        elif kind in ("setup", "phase", "standoff", "too_big", "activation_bytes"):
            setattr(self, kind, payload)


@dataclass(frozen=True)
class Weight:
    """A model's size, found without building it, and what there is to hold it."""

    total_bytes: int
    trainable_bytes: int
    process_bytes: int  # a rank before it has built anything
    cards: int
    card_bytes: int | None
