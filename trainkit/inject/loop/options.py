"""How the built-in script is to run. The kernel imports this file, so it does not import torch."""

from dataclasses import dataclass
from typing import Any, Literal

PASSES_THAT_DIFFER = 3  # of those that accumulate: the first has no gradients yet, and the last synchronises
SHARDINGS = {"optimizer": "ZeroRedundancyOptimizer", "full": "FSDP2"}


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
    switched_off: tuple[str, ...] = ()  # backends that the caller has disabled: cudnn, flash_sdp, mem_efficient_sdp


@dataclass(frozen=True)
class LoadingOptions:
    """For `make_loader` and `step`."""

    after_epoch: str = ""  # a statement to run at the end of each epoch


LoopOptions = TrainingOptions | LoadingOptions
