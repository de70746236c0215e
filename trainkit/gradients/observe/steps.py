"""Summarises a rank's gradients, weights and buffers just before its optimizer steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainkit.gradients.observe.sketches import fingerprint, sketch
from trainkit.gradients.observe.wrappers import Models
from trainkit.gradients.records import Step, Unregistered
from trainkit.inject import journal


def is_sharded(parameter: torch.Tensor) -> bool:
    return type(parameter).__name__ in ("DTensor", "FlatParameter") or hasattr(parameter, "_fsdp_flattened")


def describe(step: Step, stepped: list[Any], models: Models, name_of: Callable[[nn.Parameter], str] | None) -> None:
    """`name_of` is for parameters that are in no wrapper. Without it they are left out."""
    if any(map(is_sharded, stepped)) and not any(model.is_sharded for model in models):
        journal.tell("not_compared", "they are sharded by something other than FSDP2")
        return
    if not models:
        journal.tell("not_compared", "the script does not use DistributedDataParallel")
    names, step.unregistered = {}, unregistered(models)
    for model in models:
        for name, parameter in model.named(model.module.named_parameters()).items():
            names[id(parameter)], step.weights[name] = (
                name,
                fingerprint(_whole(parameter) if parameter.requires_grad else _sample(parameter)),
            )
            # One that was replaced after the optimizer was made is in no optimizer either.
            stepped += [parameter] if name in step.unregistered and step.unregistered[name].kind == "replaced" else []
        if not model.flags.sync_buffers:
            norms = (m for m in model.module.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
            statistics = {id(buffer) for norm in norms for buffer in norm.buffers()}
            buffers = model.named(model.module.named_buffers())
            step.buffers |= {name: fingerprint(b) for name, b in buffers.items() if id(b) not in statistics}
    known = {id(p) for model in models for p in (*model.module.parameters(), *model.parameters.values())}
    for index, parameter in enumerate(stepped):
        if isinstance(parameter, nn.Parameter) and id(parameter) not in known and parameter.grad is not None:
            if name_of is None:
                journal.note("Parameters outside the modules that the script calls were averaged, and not checked.")
                continue
            name = names[id(parameter)] = name_of(parameter) or f"the optimizer's parameter {index + 1}"
            step.weights[name] = fingerprint(parameter)
            step.unregistered[name] = Unregistered("outside", models.created_at.get(id(parameter)))
    step.gradients = {names[id(p)]: sketch(_whole(p.grad)) for p in stepped if id(p) in names and p.grad is not None}


def _whole(tensor: Any) -> torch.Tensor:
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _sample(frozen: Any) -> torch.Tensor:
    """A few of a frozen weight's values, so that the cost of a step follows the trainable weights."""
    if hasattr(frozen, "full_tensor") or not frozen.is_contiguous():
        return torch.zeros(0, device="cpu")
    return frozen.data.view(-1)[:: max(1, frozen.numel() // 61)]


def unregistered(models: Models) -> dict[str, Unregistered]:
    return {
        name: Unregistered(
            "unsharded" if model.is_sharded else "replaced" if name in model.parameters else "late",
            models.created_at.get(id(parameter)),
        )
        for model in models
        for name, parameter in model.named(model.module.named_parameters()).items()
        if parameter.grad is not None
        and (not is_sharded(parameter) if model.is_sharded else model.parameters.get(name) is not parameter)
    }
