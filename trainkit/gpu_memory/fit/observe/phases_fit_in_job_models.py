"""What a trace says of a model: its size, its tensors by their kind, and what makes its figures less sure."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.gpu_memory.fit.records import Settings


def describe(model: nn.Module) -> dict[str, object]:
    counts = [(_weights_in(p), p.requires_grad) for p in model.parameters() if not nn.parameter.is_lazy(p)]
    return {
        "model": type(getattr(model, "_orig_mod", model)).__name__,
        "parameters": sum(count for count, _ in counts),
        "trainable_parameters": sum(count for count, trains in counts if trains),
    }


def _weights_in(parameter: Any) -> int:
    """bitsandbytes packs two into each byte."""
    return parameter.quant_state.shape.numel() if getattr(parameter, "quant_state", None) else parameter.numel()


def caveats_of(model: nn.Module, settings: Settings) -> set[str]:
    modules = list(model.modules())
    holding = {
        "sequence-first": settings.batch_dim == 0 and any(getattr(m, "batch_first", None) is False for m in modules),
        "cudnn-rnn": torch.backends.cudnn.enabled and any(isinstance(module, nn.RNNBase) for module in modules),
        "compile": any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules),
    }
    return {name for name, holds in holding.items() if holds}


def owners_in(model: nn.Module) -> dict[Tensor, str]:
    return {parameter: name.rpartition(".")[0] for name, parameter in model.named_parameters()}


def weights_of(model: nn.Module) -> Iterable[tuple[Tensor, str]]:
    return [(tensor, name.rpartition(".")[0]) for name, tensor in (*model.named_parameters(), *model.named_buffers())]


def gradients_of(owners: dict[Tensor, str]) -> Iterable[tuple[Tensor, str]]:
    return [(parameter.grad, owner) for parameter, owner in owners.items() if parameter.grad is not None]


def state_of(optimizer: Any, owners: dict[Tensor, str]) -> Iterable[tuple[Tensor, str | None]]:
    local = getattr(optimizer, "optim", optimizer)  # a ZeroRedundancyOptimizer's part for this rank
    for parameter, state in getattr(local, "state", {}).items():
        yield from ((item, owners.get(parameter)) for item in state.values() if isinstance(item, Tensor))
