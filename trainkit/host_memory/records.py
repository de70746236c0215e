"""The plan that a watched job receives, and the records that it writes. All are plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from trainkit.inject.patches import Patcher
from trainkit.run.samples import HostLimits, TreeSample

Kind = Literal["sequence", "mapping", "queue", "lru_cache", "cycle", "array", "graph", "thread"]
Trait = Literal[
    "array", "numpy", "slice", "graph", "shared", "pinned", "cuda", "hook", "figure", "handler", "iterator", "file",
    "opaque",
]  # fmt: skip
EndReason = Literal["epochs", "steps", "asked"]

SHORT_PERIOD = 4  # in steps. A trial with `runs_rare_code` runs periodic code this often
BYTES_PER_PYTHON_BLOCK = 56  # Python counts its small objects but does not add up their sizes


@dataclass(frozen=True)
class Cap:
    """A lower size limit for a pool that has already been created."""

    holder: str
    limit: str  # the variable that holds the limit. A deque needs none
    old: int
    new: int


@dataclass(frozen=True)
class WatchPlan:
    """What the observers do in one run."""

    is_real: bool = False  # the user's real job, in which measuring may take only a little time
    epochs: int | None = None
    steps: int | None = None
    loader_change: str | None = None
    traced: bool = False  # follow a few steps line by line
    cap: Cap | None = None
    skip_after: int | None = None  # skip the middle of each epoch after this many batches
    runs_rare_code: bool = False  # end streams early, and make Trainer and Lightning validate often
    compiles: bool = False  # leave `torch.compile` on, as in a real job and the trials that repeat it
    to_the_end: bool = False  # measure nothing, and shorten the loops so that the script ends

    def observe(self, patcher: Patcher) -> None:
        from trainkit.host_memory.observe.steps import observe  # imports torch, which the kernel should not

        observe(self, patcher)


@dataclass(frozen=True)
class Gauge:
    """One process's cheap counters after `step` batches. In a worker, a step is a batch that it fetched."""

    step: int
    time: float
    resident_bytes: int  # anonymous memory, or all of RSS if the platform does not separate it
    heap_bytes: int | None = None  # allocated with malloc and not yet freed
    heap_total_bytes: int | None = None  # the whole heap, including its free gaps
    python_blocks: int = 0
    descriptors: int | None = None
    cuda_allocated_bytes: int | None = None
    cuda_reserved_bytes: int | None = None
    cuda_total_bytes: int | None = None
    pinned_bytes: int | None = None

    @property
    def live_bytes(self) -> int:
        """Memory that something still refers to. Unlike RSS it falls at once when an object is freed."""
        host = self.resident_bytes
        if self.heap_bytes is not None:
            host = self.heap_bytes + BYTES_PER_PYTHON_BLOCK * self.python_blocks
        return host + (self.cuda_allocated_bytes or 0)


@dataclass(frozen=True)
class Holder:
    """An object that can be reached from the user's variables, and that can keep memory alive."""

    path: str  # loader.dataset.transform.patches
    label: str  # Occlude.patches
    name: str  # patches: the identifier to look for in the source
    kind: Kind
    items: int  # for a graph, the number of steps that it spans
    bytes: int = 0
    visible_bytes: int = 0  # less than `bytes` when the items are views of something larger
    object_bytes: int = 0  # the size of its Python objects, which a forked worker copies by reading them
    heaviest_item_bytes: int = 0  # among the items that were sampled
    traits: frozenset[Trait] = frozenset()
    cap: int | None = None
    largest_index: int | None = None  # of a mapping whose keys are all whole numbers
    float_keys: bool = False
    line: tuple[str, int] | None = None  # where a thread is waiting
    aliases: tuple[str, ...] = ()  # its names in the functions that it was passed to
    local_to: str = ""  # the running function whose variable it is
    in_dataset: bool = False
    metric: str = ""  # the name of the object that owns it, if that has `update` and `reset`
    holds_scalars: bool = False  # its items are plain tensors with no dimensions

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases


@dataclass(frozen=True)
class Scan:
    """The holders that were found in one process at one step."""

    step: int
    holders: dict[str, Holder]
    gauge: Gauge
    ends_epoch: bool = False
    private_bytes: int | None = None  # anonymous memory shared with no other process; workers only
    numbers: dict[str, int] = field(default_factory=dict)  # the user's whole-number settings, by label
    tree: TreeSample | None = None  # main process only
    validation_steps: int = 0  # how many of the steps so far were validation
    batches_left: int | None = None  # in the current pass over a DataLoader
    first_update: int = 0  # the step in which an optimizer first updated the weights, and so created its state


@dataclass(frozen=True)
class LoaderSettings:
    """The settings of a DataLoader that was iterated."""

    workers: int
    persistent: bool
    forks: bool
    prefetch: int | None
    batches: int | None
    samples: int | None
    pins_memory: bool = False


@dataclass(frozen=True)
class WorkerStart:
    """A worker's first record. `generation` counts the sets of workers that the job has started."""

    generation: int
    loader: LoaderSettings
    parent: int  # the id of the process that draws its batches


@dataclass(frozen=True)
class Rank:
    """This process trains, or is about to. The number is None outside a distributed job."""

    number: int | None


@dataclass(frozen=True)
class Start:
    """A main process is about to take its first step."""

    epoch_steps: int | None  # None for a stream
    epochs: int | None = None
    limits: HostLimits | None = None


@dataclass(frozen=True)
class EpochEnd:
    step: int
    time: float
    number: int = 0  # a long run does not record every epoch


@dataclass(frozen=True)
class SourceFile:
    name: str
    text: str


@dataclass(frozen=True)
class TracedLine:
    file: str
    line: int
    function: str
    kept_bytes_per_step: float  # allocated by this line, and not stored in any variable
    touched_bytes_per_step: float  # made resident by this line
    shapes: int  # different tensor shapes that it produced


@dataclass(frozen=True)
class Pause:
    """A main process waits after a scan, until the kernel has decided whether it should skip ahead or end."""

    answer: str  # the kernel creates a file with this name in the job's folder
    earlier_seconds: float  # the total length of its earlier pauses


@dataclass(frozen=True)
class End:
    reason: EndReason
    collected_bytes: int  # what the garbage collector freed after the last measurement


Entry = Gauge | Scan | LoaderSettings | WorkerStart | Rank | Start | EpochEnd | SourceFile | TracedLine | End


@dataclass
class ProcessLog:
    """The records of one process. `worker` is None for the main one."""

    worker: WorkerStart | None = None
    gauges: list[Gauge] = field(default_factory=list)
    scans: list[Scan] = field(default_factory=list)
    lines: list[TracedLine] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return self.gauges[-1].step if self.gauges else 0


@dataclass
class HeapRecording:
    """The records of one main process and its workers."""

    pid: int = 0
    rank: int | None = None
    main: ProcessLog = field(default_factory=ProcessLog)
    workers: list[ProcessLog] = field(default_factory=list)
    loaders: list[LoaderSettings] = field(default_factory=list)
    epochs: list[EpochEnd] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    start: Start | None = None
    paused_seconds: float = 0.0
    end: End | None = None

    @property
    def has_epochs(self) -> bool:
        return bool(self.epochs or (self.start and self.start.epoch_steps))

    @property
    def awaits_epochs(self) -> bool:
        """Whether the job has epochs, and too few have ended to show what happens between them."""
        return self.has_epochs and len(self.epochs) < 2

    def add(self, log: ProcessLog, entry: Entry) -> None:
        match entry:
            case Gauge():
                log.gauges.append(entry)
            case Scan():
                log.scans.append(entry)
                log.gauges.append(entry.gauge)
            case TracedLine():
                log.lines.append(entry)
            case WorkerStart():
                log.worker = entry
                self.workers.append(log)
            case LoaderSettings():
                self.loaders.append(entry)
            case Start():
                self.start = entry
            case Rank():
                self.rank = entry.number
            case EpochEnd() if log is self.main:
                self.epochs.append(entry)
            case SourceFile():
                self.sources[entry.name] = entry.text
            case End():
                self.end = entry


@dataclass(frozen=True)
class LoaderChange:
    label: str
    settings: dict[str, Any]
    changes: Callable[[LoaderSettings], bool]  # whether these settings would change that loader


LOADER_CHANGES = {
    "no-workers": LoaderChange(
        "num_workers=0",
        {
            "multiprocessing_context": None,
            "num_workers": 0,
            "persistent_workers": False,
            "prefetch_factor": None,
            "timeout": 0,
        },
        lambda loader: True,
    ),
    "persistent-on": LoaderChange(
        "persistent_workers=True", {"persistent_workers": True}, lambda loader: not loader.persistent
    ),
    "persistent-off": LoaderChange(
        "persistent_workers=False", {"persistent_workers": False}, lambda loader: loader.persistent
    ),
    "spawn": LoaderChange(
        'multiprocessing_context="spawn"', {"multiprocessing_context": "spawn"}, lambda loader: loader.forks
    ),
    "smaller-prefetch": LoaderChange("prefetch_factor=1", {"prefetch_factor": 1}, lambda loader: loader.prefetch != 1),
}
