"""What goes to `fit`'s child processes and what comes back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainkit.allocator.cards import ASSUMED_CONTEXT
from trainkit.errors import BadInput
from trainkit.runner.records import Frame

Kind = Literal["parameters", "gradients", "optimizer state", "activations", "temporaries"]
Stage = Literal["set-up", "forward", "backward", "optimizer"]
Caveat = Literal["to-cpu", "host-operands", "cudnn", "cudnn-rnn", "no-step", "eval-mode", "no-blocks", "sequence-first"]
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def dtype_name(option: str, value: object) -> str | None:
    """torch's name for a dtype, or None for "off". Autocast to float32 is no autocast."""
    name = str(value).lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name in ("off", "none", "false") or (name == "float32" and option != "weights"):
        return None
    if name not in _DTYPES.values():
        raise BadInput(f"{option} must be torch.bfloat16, torch.float16, torch.float32 or None, not {value!r:.80}")
    return name


@dataclass(frozen=True)
class Settings:
    """One way to run the job. Dtypes are named as torch names them."""

    steps: int = 3
    autocast: str | None = None
    weights: str | None = None
    optimizer: Any = "AdamW"  # a name, or a function of the parameters; None means the one that was shipped
    checkpoint: bool = False
    ddp: dict[str, Any] | None = None
    batch_size: int | None = None
    batch_dim: int = 0
    conf: str = ""
    capacity: int | None = None
    context: int = ASSUMED_CONTEXT
    switched_off: tuple[str, ...] = ()  # backends that the caller has disabled: cudnn, flash_sdp, mem_efficient_sdp
    from_source: tuple[str, ...] = ()  # the constants, such as AUTOCAST, that no option overrides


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


@dataclass(frozen=True)
class Obstacle:
    """A place where shapes alone cannot go on."""

    reader: str
    frames: list[Frame]  # innermost first
    host_bytes: int  # the least that computing the forward pass on the CPU would take


@dataclass(frozen=True)
class Largest:
    """The largest batch that fits, 0 if none does, or None and the reason."""

    size: int | None
    reason: str = ""


@dataclass(frozen=True)
class Remedy:
    """The outcome of tracing again with one change."""

    id: str
    fits: bool
    peak_allocated: int
    peak_reserved: int


@dataclass(frozen=True)
class Device:
    name: str
    total: int
    free: int


@dataclass
class Measurement:
    """The steps as they ran on a CUDA device. `error` is PyTorch's message if they ran out of memory."""

    device: str
    trace: Trace
    peak_allocated: int
    peak_reserved: int
    context: int | None  # None where NVML gives no figure for the process
    error: str = ""


@dataclass
class Evidence:
    """All that the jobs have found so far."""

    settings: Settings
    options: dict[str, Any] = field(default_factory=dict)  # autocast and ddp, once a source has had its say
    trace: Trace | None = None
    obstacle: Obstacle | None = None  # with a trace too, the forward passes were computed on the CPU
    tried_on_host: bool = False
    measurement: Measurement | None = None
    not_measured: str = ""
    largest: Largest | None = None
    remedies: list[Remedy] = field(default_factory=list)
