"""The optimizer of the built-in script."""

from collections.abc import Callable
from importlib import import_module, util
from typing import Any

import torch
from torch import nn

from trainkit.errors import BadInput
from trainkit.inject.loop.options import TrainingOptions

_VARIANTS: dict[str, dict[str, Any]] = {"": {}, "fused": {"fused": True}, "momentum": {"momentum": 0.9}}


def make_optimizer(model: nn.Module, options: TrainingOptions, shipped: Any) -> torch.optim.Optimizer:
    """`shipped` is the function that came with the job, if the options name no optimizer."""
    if options.compares_gradients:
        return _IgnoresGradients(model)
    make = _named(options.optimizer) if isinstance(options.optimizer, str) else options.optimizer or shipped
    if options.shard == "optimizer":
        from torch.distributed.optim import ZeroRedundancyOptimizer  # it is slow to import

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        local: Any = lambda groups, **_: make([p for group in groups for p in group["params"]])  # noqa: E731
        return ZeroRedundancyOptimizer(trained, local)
    optimizer = make(model.parameters())
    if not hasattr(optimizer, "step"):
        raise BadInput(f"optimizer(parameters) must return an optimizer, not {type(optimizer).__name__}")
    return optimizer


def _named(choice: str) -> Callable[[Any], torch.optim.Optimizer]:
    name, _, variant = choice.lower().partition("-")
    if name.endswith("8bit") and not util.find_spec("bitsandbytes"):
        raise BadInput(f"optimizer={choice!r:.80} needs the bitsandbytes package, which is not installed")
    library = import_module("bitsandbytes.optim") if name.endswith("8bit") else torch.optim
    known = {key.lower(): item for key, item in vars(library).items() if isinstance(item, type)}
    if name not in known or name == "optimizer" or variant not in _VARIANTS:
        examples = "'AdamW', 'AdamW-fused' or 'SGD-momentum'"
        raise BadInput(f"optimizer must name a class in torch.optim, as in {examples}, not {choice!r:.80}")
    if name == "lbfgs":
        raise BadInput("LBFGS calls the step itself, any number of times, so `fit` cannot account for it")

    def make(parameters: Any) -> torch.optim.Optimizer:
        try:
            return known[name](parameters, lr=1e-3, **_VARIANTS[variant])
        except TypeError:
            raise BadInput(f"{known[name].__name__} has no {variant} option in torch {torch.__version__}") from None

    return make


class _IgnoresGradients(torch.optim.Optimizer):
    """Changes the weights in a fixed way, so that every trial has exactly the same ones.

    Weights that start at zero, such as LoRA's B, must leave it: until then the ones before them get no gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters(), {})
        self._model, self._is_first = model, True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        generator = torch.Generator().manual_seed(0)
        for parameter in self._model.parameters():
            parameter.grad = None
            if parameter.requires_grad and not parameter.is_meta:
                parameter.mul_(0.995)
                if self._is_first and not parameter.any():
                    start = torch.rand(parameter.shape, generator=generator, device="cpu")
                    parameter.add_(start.to(parameter), alpha=0.02)
        self._is_first = False
