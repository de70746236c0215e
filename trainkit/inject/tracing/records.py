"""The tracer's input and output, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trainkit.inject.frames import Frame
from trainkit.units import KiB, MiB

Kind = Literal["parameters", "gradients", "optimizer state", "activations", "temporaries"]
Stage = Literal["set-up", "forward", "backward", "optimizer", "validation"]


def torchrun_variables(ranks_per_node: int, nodes: int = 1) -> dict[str, str]:
    """What the first rank finds in its environment. Nothing listens at the address."""
    zeros = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"), "0")
    sizes = {"WORLD_SIZE": str(ranks_per_node * nodes), "LOCAL_WORLD_SIZE": str(ranks_per_node)}
    return zeros | sizes | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "none"}


@dataclass(frozen=True)
class Chip:
    """What decides a GPU's kernels."""

    name: str = "A100"
    capability: tuple[int, int] = (8, 0)
    multiprocessors: int = 108

    @property
    def cublas_workspace(self) -> int:
        """PyTorch's default, for each thread and stream that multiplies."""
        return 32 * MiB if self.capability >= (9, 0) else (2 * 4096 + 8 * 16) * KiB


@dataclass(slots=True)
class Allocation:
    size: int
    module: str | None = None  # the path of the module that owns or was running; "" is the model itself
    site: Frame | None = None  # the innermost line outside torch
    kind: Kind | None = None  # None: its lifetime says whether it is an activation or a temporary
    stream: int = 0
    workspace: int = 0  # what cuDNN may take beside it, which is not among the events
    is_output: bool = False  # the model returned it, so a loop may well keep it
    is_attention: bool = False  # a fused attention kernel's result
    holder: Literal["", "validation", "checkpoint", "other ranks"] = ""  # keeps it, though training does not need it


class KeptEachEpoch(NamedTuple):
    size: int
    epochs: int  # of the whole run
    site: Frame | None


class WrongDevice(NamedTuple):
    """An operation that CUDA would refuse."""

    problem: str
    frames: list[Frame]  # innermost first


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
    batch_dim: int = 0  # the one that counts samples
    has_loader: bool = False
    trains_on_gpu: bool = False
    uses_trainer: bool = False  # transformers'
    caveats: set[str] = field(default_factory=set)  # the keys of the warnings in fit's report
    unmodelled: set[str] = field(default_factory=set)  # the operators and libraries whose own memory is not traced
    saw_every_batch: bool = False  # of the training epoch
    settings: dict[str, Any] = field(default_factory=dict)  # the model and how it was trained, for the report's facts
    # What memory would still gain after the trace: in loops that were cut short, and in queues that are filling.
    still_to_come: dict[str, int] = field(default_factory=dict)
    kept_each_epoch: KeptEachEpoch | None = None

    @property
    def shapes_change(self) -> bool:
        return len(set(self.shapes)) > 1

    def spans(self) -> list[tuple[Phase, range]]:
        """Each phase, with the positions of its events."""
        ends = [*(phase.start for phase in self.phases[1:]), len(self.events)]
        return [(phase, range(phase.start, end)) for phase, end in zip(self.phases, ends, strict=False)]

    def step_ends(self) -> list[int]:
        """The position of each optimizer step's last event."""
        return list({phase.step: span.stop - 1 for phase, span in self.spans() if phase.stage == "optimizer"}.values())
