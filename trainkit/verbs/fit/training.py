"""The training loop whose memory is accounted for. It is the same whether traced or measured."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainkit.errors import BadInput
from trainkit.observers import inside
from trainkit.observers.tracing.records import Kind, Stage, Trace
from trainkit.verbs.fit.batches import map_tensors, shapes_of, size_of
from trainkit.verbs.fit.records import Settings
from trainkit.verbs.fit.variants import Buckets, checkpointed, make_optimizer
from trainkit.verbs.fit.whereabouts import following_modules


class Books(Protocol):
    """Whatever is recording the device's memory."""

    trace: Trace

    def upload(self, tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
    def begin(self, step: int, stage: Stage) -> None: ...
    def running(self, module: str | None) -> None: ...
    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None: ...


def batch_of(shipped: dict[str, Any]) -> Any:
    given = shipped["make_batch"]
    return given() if callable(given) else given


def model_of(shipped: dict[str, Any], call: Callable[[Any], Any]) -> nn.Module:
    given = shipped["make_model"]
    made = given if isinstance(given, nn.Module) else call(given)
    if not isinstance(made, nn.Module):
        raise BadInput(f"make_model must return a torch.nn.Module, not {type(made).__name__}")
    return made


def dtype_for(tensor: Tensor, weights: str | None) -> torch.dtype:
    """Converting the weights also converts the batch, as the model would otherwise refuse it."""
    return getattr(torch, weights) if weights and tensor.is_floating_point() else tensor.dtype


def train(model: nn.Module, batches: Callable[[int], Any], step: Any, settings: Settings, books: Books) -> None:
    """Run the steps on a model that is already on the device."""
    trace = books.trace
    owners = {parameter: name.rpartition(".")[0] for name, parameter in model.named_parameters()}
    optimizer = make_optimizer(settings.optimizer, model)
    buckets = None
    if settings.ddp is not None:
        buckets = Buckets(model, settings.ddp, lambda bucket: books.label([(bucket, None)], "gradients"))
    if step is None:
        trace.caveats.add("no-step")
    if settings.batch_dim == 0 and any(getattr(module, "batch_first", None) is False for module in model.modules()):
        trace.caveats.add("sequence-first")
    if torch.backends.cudnn.enabled and any(isinstance(module, nn.RNNBase) for module in model.modules()):
        trace.caveats.add("cudnn-rnn")

    wrapping = checkpointed(model) if settings.checkpoint else nullcontext(True)
    with wrapping as has_blocks, following_modules(model, books.running):
        if not model.training:
            trace.caveats.add("eval-mode")
        if not has_blocks:
            trace.caveats.add("no-blocks")
        for number in range(settings.steps):
            inside.progress(number, settings.steps)
            books.begin(number, "forward")
            batch = batches(number)
            trace.shapes.append(shapes_of(batch))
            trace.batch_size = trace.batch_size or size_of(batch, settings.batch_dim)
            batch = map_tensors(batch, lambda tensor: books.upload(tensor, dtype_for(tensor, settings.weights)))
            if buckets and number == 1:
                buckets.rebuild()
            dtype = settings.autocast and getattr(torch, settings.autocast)
            with torch.autocast("cuda", dtype=dtype) if dtype else nullcontext():
                loss = loss_of(model, batch, step)

            books.begin(number, "backward")
            loss.backward()
            books.label(((p.grad, owner) for p, owner in owners.items() if p.grad is not None), "gradients")

            books.begin(number, "optimizer")
            optimizer.step()
            optimizer.zero_grad()
            del batch, loss
            books.label(_state_of(optimizer, owners), "optimizer state")
            books.label(_weights_of(model, owners), "parameters")  # lazy modules have theirs only now
    inside.progress(settings.steps, settings.steps)


def _weights_of(model: nn.Module, owners: dict[nn.Parameter, str]) -> Iterable[tuple[Tensor, str]]:
    return [*owners.items(), *((buffer, name.rpartition(".")[0]) for name, buffer in model.named_buffers())]


def _state_of(optimizer: Any, owners: dict[nn.Parameter, str]) -> Iterable[tuple[Tensor, str | None]]:
    for parameter, state in getattr(optimizer, "state", {}).items():
        yield from ((item, owners.get(parameter)) for item in state.values() if isinstance(item, Tensor))


def loss_of(model: nn.Module, batch: Any, step: Any) -> Tensor:
    loss = (step or _default_step)(model, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise BadInput(f"step must return the loss as a tensor with one element, and not call backward. It gave {got}.")
    if not loss.requires_grad:
        raise BadInput("step returned a loss that does not require a gradient. Do not detach it.")
    return loss


def _default_step(model: nn.Module, batch: Any) -> Tensor:
    """Give the model as much of the batch as it takes, and use its own loss or else the mean of its outputs."""
    parameters = inspect.signature(model.forward).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if isinstance(batch, Mapping) and (inspect.Parameter.VAR_KEYWORD in kinds or batch.keys() & parameters.keys()):
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        output = model(**{key: item for key, item in batch.items() if takes_any or key in parameters})
    elif type(batch) in (list, tuple):
        most = len(batch) if inspect.Parameter.VAR_POSITIONAL in kinds else kinds.count(kinds[0])
        output = model(*batch[:most])
    else:
        output = model(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss.mean()
    means: list[Tensor] = []

    def average(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            means.append(tensor.mean())
        return tensor

    map_tensors(output, average)
    if not means:
        raise BadInput("The model's output has no tensor to make a loss from. Pass step(model, batch).")
    return sum(means[1:], means[0])
