"""The user's step, or one made up from the model's signature and output."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from trainkit.errors import BadInput
from trainkit.observers import journal
from trainkit.observers.containers import tensors_in


def loss_of(step: Callable[[Any, Any], Any] | None, model: Any, batch: Any) -> torch.Tensor:
    if step is None:
        return made_up_loss(model, model.module, batch, _distances_from_targets)
    loss = step(model, batch)
    if not torch.is_tensor(loss) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise BadInput(f"step must return the loss as a tensor with one element, and not call backward. It gave {got}.")
    return loss


def is_lightning(module: nn.Module) -> bool:
    return hasattr(module, "training_step") and hasattr(module, "automatic_optimization")


def lightning_loss(module: Any, batch: Any) -> Any:
    if not module.automatic_optimization:
        raise BadInput("This LightningModule steps its own optimizers, so give trainkit the script that trains it")
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
    return output["loss"] if isinstance(output, dict) else output


def made_up_loss(
    model: Any, module: nn.Module, batch: Any, reduce: Callable[[list[torch.Tensor]], torch.Tensor]
) -> torch.Tensor:
    """The model's own loss, or else `reduce` of its outputs. `model` is `module`, or its wrapper."""
    args, kwargs, call = _call_for(module, batch)
    journal.note(f"No `step` was given, so the model was called as `model({call})`.")
    output = model(*args, **kwargs)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, torch.Tensor):
        return loss.mean()
    tensors = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    if not tensors:
        raise BadInput(
            f"The model returned {type(output).__name__}, with no floating-point tensor to make a loss from. "
            "Pass step(model, batch), which returns the loss."
        )
    if len(tensors) > 1:
        journal.note("The loss was made from every tensor in the output. Yours may use fewer.")
    return reduce(tensors)


def _distances_from_targets(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([_distance_from_a_target(tensor) for tensor in tensors]).sum()


def _distance_from_a_target(tensor: torch.Tensor) -> torch.Tensor:
    # A plain mean or square is constant after a softmax or a normalisation, and would leave no gradient.
    target = torch.arange(tensor.numel(), device=tensor.device).sin().view(tensor.shape)
    return (tensor.float().nan_to_num(0, 0, 0) - target).square().sum() / max(tensor.numel(), 1)


def _call_for(module: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], str]:
    """As much of the batch as `forward` takes. The rest is presumably the labels."""
    parameters = inspect.signature(module.forward).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    if isinstance(batch, Mapping):
        names = {parameter.name for parameter in parameters}
        taken = {k: v for k, v in batch.items() if k in names or inspect.Parameter.VAR_KEYWORD in kinds}
        if taken:
            return (), taken, "**batch" if len(taken) == len(batch) else ", ".join(f"{key}=..." for key in taken)
    elif isinstance(batch, tuple | list) and batch and not isinstance(batch, nn.utils.rnn.PackedSequence):
        count = sum(parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        if count >= len(batch) or inspect.Parameter.VAR_POSITIONAL in kinds:
            return tuple(batch), {}, "*batch"
        return tuple(batch[:count]), {}, ", ".join(f"batch[{index}]" for index in range(count))
    return (batch,), {}, "batch"
