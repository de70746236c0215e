"""How the built-in script is to run. The kernel imports this file, so it does not import torch."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

PASSES_THAT_DIFFER = 3  # of those that accumulate: the first has no gradients yet, and the last synchronises
SHARDINGS = {"optimizer": "ZeroRedundancyOptimizer", "full": "FSDP2"}


@dataclass(frozen=True)
class MadeUpTensor:
    shape: tuple[int, ...]
    dtype: str = "float32"
    bounds: tuple[int, int] | None = None  # the least and the greatest of whole numbers. Without them, from 0 to 1


class ModelCall(NamedTuple):
    """A batch that holds exactly the arguments of `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class ChosenModel:
    """The model that trainkit picked, and the input that it worked out."""

    number: int  # among the candidates
    made_by: str  # such as "Net(classes=10)"
    has_guessed_arguments: bool
    batch: Any  # with a `MadeUpTensor` for each tensor
    input: str  # in words
    sample_shapes: str  # as `input_shape` takes them
    maybe_used: tuple[str, ...]  # parameters that another call or other settings could use
    lines_to_add: str  # with which the user can give the real model and input


@dataclass(frozen=True)
class ModelAlone:
    """For a model that came with no data and no loop. Until `chosen` is set, the built-in script looks for it."""

    sample_shapes: tuple[tuple[int, ...], ...] = ()  # if the user has given them
    on_shapes: bool = False  # the model is too large to build with real weights
    chosen: ChosenModel | None = None


@dataclass(frozen=True)
class TrainingOptions:
    """For `make_model`, `make_batch` and `step`. Dtypes have torch's names."""

    steps: int | None = None  # None: until the trial is ended
    # `check` needs the same weights in every trial, and a gradient for each of them. `fit` needs a real optimizer.
    compares_gradients: bool = False
    optimizer: Any = "AdamW"  # a name, or a function of the parameters. None means the one among the functions
    autocast: str | None = None  # None means the source's AUTOCAST, and "off" overrides that
    weights: str | None = None
    checkpoint: bool = False
    ddp: dict[str, Any] | Literal[False] | None = None  # None means the source's DDP
    shard: str | None = None  # one of SHARDINGS
    accumulate: int = 1
    alone: ModelAlone | None = None
    switched_off: tuple[str, ...] = ()  # backends that the caller has disabled: cudnn, flash_sdp, mem_efficient_sdp


@dataclass(frozen=True)
class LoadingOptions:
    """For `make_loader` and `step`."""

    after_epoch: str = ""  # a statement to run at the end of each epoch


LoopOptions = TrainingOptions | LoadingOptions
