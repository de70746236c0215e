"""The loss of a batch: from the user's `step`, from a LightningModule, or made up from the model's output."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import nn

from trainkit.errors import BadInput, require_callable
from trainkit.inject import journal
from trainkit.inject.loop.options import ModelCall
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import tensors_in


class LossFunction:
    def __init__(self, step: Any, model: Any, module: nn.Module, compares_gradients: bool) -> None:
        """`model` is `module`, or its DDP wrapper."""
        if step is not None:
            require_callable("step", step)
        self._step, self._model, self._module = step, model, module
        self._compares_gradients = compares_gradients
        self._reduce = _distances_from_targets if compares_gradients else _sum_of_means
        self._is_lightning = hasattr(module, "training_step") and hasattr(module, "automatic_optimization")
        if self._is_lightning and model is not module:
            _route_training_step(model)
        asks_for_wrapper = inspect.isfunction(step) and "module" in step.__code__.co_names
        if not compares_gradients and (model is not module or (asks_for_wrapper and not hasattr(module, "module"))):
            self._model = _ModelOrWrapper(model, module)

    def __call__(self, batch: Any) -> torch.Tensor:
        roots = []

        def noting(backward: Callable[..., None], root: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            roots.append(root.grad_fn)
            backward(root, *args, **kwargs)

        with Patcher() as patcher:
            patcher.wrap(torch.Tensor, "backward", noting)
            loss = self._step(self._model, batch) if self._step else self._own_loss(batch)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            got = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise BadInput(
                f"step must return the loss as a tensor with one element, and not call backward. It gave {got}."
            )
        if roots and (loss.grad_fn is None or loss.grad_fn in roots):
            raise BadInput(
                "step calls backward itself. Return the loss and leave backward to trainkit, or give the script."
            )
        if not (loss.requires_grad or self._compares_gradients):  # `check` looks for the cause
            raise BadInput("step returned a loss that does not require a gradient. Do not detach it.")
        return loss

    def _own_loss(self, batch: Any) -> Any:
        if isinstance(batch, ModelCall):
            args, kwargs = batch
        elif self._is_lightning:
            return lightning_loss(self._module, batch)
        else:
            args, kwargs, call = _call_for(self._module, batch)
            journal.note(f"No `step` was given, so the model was called as `model({call})`.")
        output = self._model(*args, **kwargs)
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
        return self._reduce(tensors)


class _ModelOrWrapper:
    """For `fit`, whose step may have been written for the bare model or for its DDP wrapper."""

    def __init__(self, model: Any, module: nn.Module) -> None:
        self._model, self.module = model, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def lightning_loss(module: Any, batch: Any) -> Any:
    if not module.automatic_optimization:
        raise BadInput("This LightningModule steps its own optimizers, so give trainkit the script that trains it")
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
    return output["loss"] if isinstance(output, dict) else output


def _route_training_step(model: Any) -> None:
    """Lightning calls `training_step` from inside DDP's forward, and so does this."""
    module, training_step = model.module, model.module.training_step

    def in_forward(*args: Any) -> Any:
        del module.forward
        return training_step(*args)

    @wraps(training_step)
    def through_wrapper(*args: Any) -> Any:
        journal.note("`training_step` was called through the DDP wrapper, as Lightning calls it.")
        module.forward = in_forward
        return model(*args)

    module.training_step = through_wrapper


def _sum_of_means(outputs: list[torch.Tensor]) -> torch.Tensor:
    """It takes almost no memory."""
    first, *others = [output.mean() for output in outputs]
    return sum(others, first)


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
