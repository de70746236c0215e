"""What goes to `fit`'s child processes and what comes back."""

from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any, Literal

from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT, Gpu
from trainkit.inject.frames import Crash, Frame
from trainkit.inject.loop.options import TrainingOptions
from trainkit.inject.patches import Patcher
from trainkit.inject.tracing.records import Chip, Trace
from trainkit.report import Finding, Fix, Location
from trainkit.run.records import JobRecord

MODELLED_TORCH = "2.14"  # the release whose CUDA kernels the tracer follows
MOST_STEPS_TO_JUDGE = 48  # for telling a leak from a queue that is filling
FIGURES = ("peak_allocated_bytes", "peak_reserved_bytes", "safe_reserved_bytes", "largest_batch")


def file_and_line(frame: Frame) -> str:
    return f"{PureWindowsPath(frame.file).name}:{frame.line}"  # it takes either kind of slash


def location_of(frame: Frame, note: str = "") -> Location:
    return Location(frame.file, frame.line, frame.code, note)


@dataclass(frozen=True)
class Settings:
    """One way to run the job."""

    steps: int = 3
    cards: int = 1
    loop: TrainingOptions | None = None  # a script has a loop of its own
    batch_size: int | None = None
    batch_dim: int = 0
    conf: str = ""
    capacity: int | None = None
    context: int = ASSUMED_CONTEXT
    chip: Chip | None = None  # None where only the GPU's size is known

    @property
    def card(self) -> str:
        return str(Gpu(self.capacity or 0, self.context, self.chip))

    def with_loop(self, **changes: Any) -> "Settings":
        return replace(self, loop=self.loop and replace(self.loop, **changes))


@dataclass(frozen=True)
class FitPlan:
    """One run of the job. Its batches are scaled by `settings.batch_size` over `written_batch`."""

    settings: Settings
    # "values" also computes the forward passes on the CPU. "host" only runs the job there, to see whether it raises.
    method: Literal["shapes", "values", "cuda", "host"] = "shapes"
    written_batch: int = 0  # 0 means the size of the first batch
    has_loader: bool = True
    visits_every_epoch: bool = False  # for a job whose batches get larger from epoch to epoch
    knows_devices: bool = True  # false if the code holds tensors or devices that were made without a GPU

    @property
    def skips_ahead(self) -> bool:
        """Whether to cut the job's loops short, to reach its validation and its next epoch."""
        return self.settings.loop is None

    def observe(self, patcher: Patcher) -> None:
        from trainkit.gpu_memory.fit.observe.following import observe  # it imports torch, which the kernel should not

        observe(self, patcher)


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
class Device:
    chip: Chip
    total: int
    free: int
    context: int | None
    allocator: str = "native"  # or "cudaMallocAsync", which keeps no history to measure from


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
class ChildRun:
    """What one child process told its journal, by kind, and how it ended."""

    record: JobRecord
    told: dict[str, list[Any]] = field(default_factory=dict)

    def add(self, kind: str, payload: Any) -> None:
        entries = self.told.setdefault(kind, [])
        if kind == "trace":  # each is the one before, and more
            entries.clear()
        entries.append(payload)

    def latest(self, kind: str) -> Any:
        return self.told.get(kind, [None])[-1]

    @property
    def crash(self) -> Crash | None:
        """The first in any process of the job."""
        return self.told.get("crash", [self.record.ranks[0].crash])[0]


@dataclass
class Observations:
    """All that the jobs have found so far."""

    settings: Settings
    trace: Trace | None = None
    obstacle: Obstacle | None = None  # with a trace too, the forward passes were computed on the CPU
    tried_on_host: bool = False
    measurement: Measurement | None = None
    not_measured: str = ""
    cut_short: str = ""  # why a script's trace ends before it should
    failures: list[Finding] = field(default_factory=list)  # errors of the job's own that the trace met
    is_input_made_up: bool = False
    depends_on_values: bool = False  # the step reads values that come from its weights
    is_gpu_shared: bool = False  # the answer is about this machine's GPU, and other programs hold memory on it
    notes: list[str] = field(default_factory=list)
    largest: Largest | None = None
    remedies: list[Fix] = field(default_factory=list)  # each was traced, or replayed

    @property
    def is_context_measured(self) -> bool:
        return self.measurement is not None and self.measurement.context is not None
