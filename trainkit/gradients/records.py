"""What a trial is asked to do, and what its ranks report, as plain data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from trainkit.inject.exits import Position, Waiting
from trainkit.inject.frames import Crash, Frame
from trainkit.inject.patches import Patcher
from trainkit.inject.rendezvous import Rendezvous

Checkpointing = Literal["as-written", "non-reentrant", "off"]
RegionKind = Literal["reentrant", "non-reentrant", "function"]
# Who called DistributedDataParallel. The last three are check itself: for a script, a file or cell, and a call.
Wrapper = Literal["user", "library", "trainer", "accelerate", "lightning", "script", "source", "call"]


@dataclass(frozen=True)
class Changes:
    """How a trial differs from the job as it is written."""

    checkpointing: Checkpointing = "as-written"
    ddp: tuple[tuple[str, bool], ...] = ()  # overrides of the user's keywords; see `DdpFlags` for the names
    join: bool = False  # run each training epoch under DDP's Join
    exact_gathers: bool = False  # send gradients back through the collectives that drop them
    split_loader: Frame | None = None  # give the DataLoader that is made there a DistributedSampler
    accumulate: bool = False  # two batches a step, the first under no_sync()
    equal_start: bool = False  # give every rank the buffers of rank 0, once


@dataclass(frozen=True)
class Plan:
    """One trial. A reference averages plain autograd's gradients itself, without DDP's reducer or checkpointing."""

    steps: int  # that are compared
    changes: Changes = Changes()
    edits: tuple[tuple[str, str], ...] = ()  # edited sources, by name. They make `changes` without trainkit's patches
    is_reference: bool = False
    is_detailed: bool = False  # also record the lines that use each parameter, and the batches
    on_shapes: bool = False  # one rank, on tensors that hold no data
    traced_step: int | None = None  # follow every operation of this step, to find the first that is not finite
    follow_to_step: int = 102  # after the compared steps, if the model is small
    # What it takes to run this job on several ranks here. The first trial finds it, and the others keep it.
    device: str = "auto"
    skips_batches: bool = True  # in the middle of a long epoch
    claims_gpus: bool = False  # on the CPU, the job is told that it has GPUs
    wraps_models: bool = False  # put the models of a script that has no DDP into it
    wraps_untrained: bool = False  # also those that no optimizer holds
    offsets_gradients: bool = False  # add a number of the rank's own to each, since zeros would match anything
    rendezvous: Rendezvous | None = None
    # Only for the first trial.
    may_ask_for_ranks: bool = False  # if Lightning is about to start its ranks, trainkit starts them instead
    guards_size: bool = False  # give up on a large model, so that its size can be worked out before it is built

    def as_reference(self, **changes: Any) -> "Plan":
        return replace(self, is_reference=True, changes=Changes(**changes))

    def observe(self, patcher: Patcher) -> None:
        from trainkit.gradients.observe.rank import observe  # it imports torch, which the kernel should not

        observe(self, patcher)


@dataclass(frozen=True)
class DdpFlags:
    """The DDP keywords that matter to a diagnosis."""

    find_unused_parameters: bool = False
    static_graph: bool = False
    sync_buffers: bool = True


@dataclass
class Setup:
    """The models as a rank wrapped them. `flags` and `keywords` are those of the first."""

    flags: DdpFlags
    device: str
    backend: str
    buffer_keyword: str = "broadcast_buffers"  # what this torch calls the setting
    trainable: list[str] = field(default_factory=list)
    buffers: dict[str, tuple[int, ...]] = field(default_factory=dict)  # shapes
    parameter_count: int = 0
    created_at: dict[str, Frame] = field(default_factory=dict)  # the user's line that made each trainable parameter
    keywords: dict[str, Any] = field(default_factory=dict)  # as given, where they are plain values
    wrapper: Wrapper = "call"
    configured_by: list[str] = field(default_factory=list)  # the user's statements that decide the keywords
    package: str = ""  # of the library that wraps the model
    arguments: tuple[str, ...] = ()  # of the script
    trainer_options: tuple[str, ...] = ()  # the fields of this release's TrainingArguments

    @property
    def is_wrapped_by_check(self) -> bool:
        return self.wrapper in ("script", "source", "call")

    @property
    def is_built_in_script(self) -> bool:
        return self.wrapper in ("source", "call")


@dataclass
class Region:
    """One call of `checkpoint`, or of a hand-written autograd Function that uses parameters."""

    kind: RegionKind
    site: Frame | None = None  # the user's innermost line, or failing that the library's
    module: str = ""  # the path of the module that it runs, or is called from
    caller: str = ""  # the library that made the call; empty if the user's own line did
    function: str = ""  # the class of a hand-written Function
    implicit: bool = False  # use_reentrant was left out
    keywords: list[str] = field(default_factory=list)  # extra keywords for the checkpointed function
    parameters: list[str] = field(default_factory=list)
    cut: Literal["", "inputs", "outputs"] = ""  # why no gradient can enter it
    unrestored: str = ""  # a random generator that it draws from and that the recomputation does not rewind
    unstable: str = ""  # a module that gave another output for the same input when it was recomputed
    strayed: str = ""  # a parameter that the recomputation read, and the forward pass did not
    in_backward: bool = False  # it was nested in a region that was being recomputed


@dataclass(frozen=True)
class Use:
    """A line that reads a trainable parameter."""

    parameter: str
    site: Frame | None
    entry: Frame | None  # outside DDP's forward, the user's line that leads into the model
    forward: int | None  # which call of DDP's forward it was in; None outside them
    region: int | None


class HookCall(NamedTuple):
    """A parameter's gradient was accumulated, which is what DDP listens for."""

    parameter: str
    region: int | None  # the region whose inner backward did it; None for the main backward


class Unregistered(NamedTuple):
    """A parameter that is trained, and that DDP does not know."""

    kind: Literal["replaced", "late", "outside", "unsharded"]
    created_at: Frame | None


class Gather(NamedTuple):
    """A collective that was given a tensor with a graph."""

    name: str
    site: Frame | None
    function: str  # the hand-written Function around it, if there is one


@dataclass
class Round:
    """The forward passes and the backward pass that follows them, on one rank. Variables call it `trace`."""

    number: int = 0
    regions: dict[int, Region] = field(default_factory=dict)
    uses: list[Use] = field(default_factory=list)
    buffer_uses: dict[str, list[Frame]] = field(default_factory=dict)  # of those that DDP leaves to each rank
    hook_calls: list[HookCall] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # parameters that got a gradient; a hook also fires for none
    forwards: list[Frame | None] = field(default_factory=list)  # calls of DDP's forward
    unsynced_forward: bool = False  # one was under no_sync() or no_grad()
    backwards: list[Frame | None] = field(default_factory=list)
    expected: list[str] = field(default_factory=list)  # the parameters that DDP was listening for
    flags: DdpFlags | None = None  # of the model that was listening
    unregistered: dict[str, Unregistered] = field(default_factory=dict)  # in the models, if DDP is `unfinished`
    unfinished: bool = False  # DDP still waits for some of them
    unreachable: list[str] = field(default_factory=list)  # parameters that the last output does not lead to
    output_type: str = ""
    output_searchable: bool = True  # find_unused_parameters can see tensors in the output
    output_flattens: bool = True  # static_graph can
    last_recomputed: int = -1  # a key of `regions`, once backward has run one again
    exposed_buffers: list[str] = field(default_factory=list)  # saved for backward when a broadcast came
    overwritten_buffers: list[str] = field(default_factory=list)  # those among them that it changes
    buffers_differ: bool = False  # between ranks
    low_precision: bool = False
    gathers: list[Gather] = field(default_factory=list)

    def hook_call_counts(self) -> Counter[str]:
        """For each parameter, in the order of their first calls."""
        return Counter(call.parameter for call in self.hook_calls)


class Sketch(NamedTuple):
    """A linear summary of a gradient that keeps lengths and distances, in about a hundred numbers."""

    size: int
    values: Sequence[float]


class Fingerprint(NamedTuple):
    """Enough of a tensor to tell that two ranks hold different ones."""

    shape: tuple[int, ...]
    projection: float
    length: float


@dataclass
class Step:
    """One call of an optimizer's `step`, and the rounds that led to it."""

    trace: Round
    gradients: dict[str, Sketch] | None  # None if the step did not end
    seconds: float = 0.0
    earlier: list[Round] = field(default_factory=list)
    site: Frame | None = None
    exchanges: int = 0  # backward passes so far that were averaged
    weights: dict[str, Fingerprint] = field(default_factory=dict)
    buffers: dict[str, Fingerprint] = field(default_factory=dict)  # those that DDP leaves to each rank
    unregistered: dict[str, Unregistered] = field(default_factory=dict)
    inputs: list[Fingerprint] = field(default_factory=list)
    batches: list[Fingerprint] = field(default_factory=list)

    @property
    def rounds(self) -> list[Round]:
        return [*self.earlier, self.trace]


@dataclass(frozen=True)
class Loader:
    """A DataLoader that feeds training."""

    length: int | None
    created_at: Frame | None
    site: Frame | None
    ends_the_epoch: bool  # a plain `for` loop runs over it, and no generator starts it again
    without_sampler: bool = False  # the user's line could pass it a sampler, and does not
    is_stream: bool = False
    dataset: str = ""  # its class and length
    is_split: bool = False  # a sampler gives each rank its own part of the samples


@dataclass(frozen=True)
class Mistake:
    """Something wrong with the training loop, as a rank saw it."""

    id: str
    step: int
    sites: tuple[tuple[Frame | None, str], ...]  # each with what happens there
    names: tuple[str, ...] = ()
    what: str = ""  # for `not-finite`: the loss, or a gradient


@dataclass(frozen=True)
class WorkerDraw:
    """A random generator that a DataLoader worker used for its first batch. The states are checksums."""

    parent: int
    dataset: str
    generator: str
    worker: int
    time: float
    before: int
    after: int
    continues: bool  # it went on from its first state, and was not seeded again
    site: Frame | None


@dataclass(frozen=True)
class Stop:
    """Where a rank stood when the ranks turned out to want different things."""

    rank: int
    doing: str
    site: Frame | None
    position: Position = Position()


@dataclass
class RankLog:
    setup: Setup | None = None
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what the job does, and a trial cannot judge
    rank: tuple[int, int] | None = None  # and the size of its group
    loaded: bool = False  # a model has been called, so an error is no longer one of start-up
    done: bool = False
    alone: bool = False  # it reached backward with no other rank
    stop: Stop | None = None
    waiting: Waiting | None = None
    exited_at: Position | None = None
    crash: Crash | None = None
    raised: Crash | None = None  # in forward or backward; the script may have caught it
    loader: Loader | None = None
    epoch_ended: bool = False
    fast_forwarded: bool = False
    asked_for_cuda: bool = False  # and got the CPU
    stream_ended_early: bool = False
    out_of_step: bool = False  # the ranks are in different epochs, or their loaders differ in length
    ahead: Stop | None = None  # where it was when the ranks first differed on a counted loop's pass
    joined: bool = False  # the ranks ran out of batches at different steps, under Join
    same_order: Frame | None = None  # a loop that ran twice without `set_epoch`
    not_compared: str = ""  # why its gradients have no reference
    too_big: Literal["", "perhaps", "meta"] = ""  # it was not built, or has no values to train
    size: "ModelSize | None" = None
    activation_bytes: int | None = None
    claimed_gpus: bool = False
    blind: str = ""
    mistakes: list[Mistake] = field(default_factory=list)
    draws: list[WorkerDraw] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # of the user's files and cells that a fix may edit
    origin: tuple[Frame | None, str] | None = None  # of the first value that is not finite
    is_untrained: bool = False  # no optimizer holds the parameters of its first backward pass
    wants_ranks: int = 0
    cut_off: str = ""  # why it was ended before the end of its epoch
    deepspeed: bool = False

    def add(self, kind: str, payload: Any) -> None:
        """Take in one entry of the rank's journal. A kind that is the name of a field sets that field."""
        if kind == "trace":
            self._add_trace(payload)
        elif kind == "step":
            self._close_step(payload)
        elif kind in ("mistakes", "draws", "left_out"):
            getattr(self, kind).append(payload)
        elif kind == "sources":
            self.sources |= payload
        elif kind == "note":
            self.notes.append(payload)
        elif kind in self.__dataclass_fields__:
            setattr(self, kind, payload)

    def take_over(self, other: "RankLog") -> None:
        """Add what another process, such as a launcher or a loader's worker, knows about the whole job."""
        self.notes += [note for note in other.notes if note not in self.notes]
        self.draws += other.draws
        self.claimed_gpus |= other.claimed_gpus
        self.asked_for_cuda |= other.asked_for_cuda
        self.deepspeed |= other.deepspeed
        self.wants_ranks, self.blind = self.wants_ranks or other.wants_ranks, self.blind or other.blind

    def traces(self) -> Iterator[Round]:
        return (trace for step in self.steps for trace in step.rounds)

    def _add_trace(self, trace: Round) -> None:
        if not self.steps or self.steps[-1].gradients is not None:
            self.steps.append(Step(trace, None))
        step = self.steps[-1]
        if step.trace.number != trace.number:
            step.earlier.append(step.trace)
        step.trace = trace

    def _close_step(self, step: Step) -> None:
        rounds = self.steps.pop().rounds if self.steps and self.steps[-1].gradients is None else []
        # Several optimizers may follow one backward.
        rounds = [trace for trace in rounds if trace.backwards] or [last.trace for last in self.steps[-1:]]
        *step.earlier, step.trace = rounds or [step.trace]
        self.steps.append(step)
        self.raised = None


@dataclass(frozen=True)
class ModelSize:
    """A model's size, found without building it, and what there is to hold it."""

    total_bytes: int
    trainable_bytes: int
    gpus: int
    gpu_bytes: int | None
