"""The built-in script, which trains a job that was given as three functions. It is traced or measured."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainkit.errors import BadInput
from trainkit.job import losses
from trainkit.observers import inside
from trainkit.observers.containers import map_tensors, tensors_in
from trainkit.observers.patches import Patcher
from trainkit.observers.tracing.loops import PASSES_THAT_DIFFER
from trainkit.observers.tracing.one_rank import Buckets
from trainkit.observers.tracing.records import Kind, Stage, Trace
from trainkit.verbs.fit.in_job.batches import shapes_of, size_of
from trainkit.verbs.fit.in_job.recorder import following_modules
from trainkit.verbs.fit.in_job.variants import checkpointed, make_optimizer, on_card
from trainkit.verbs.fit.records import Settings


class DeviceRecorder(Protocol):
    """Whatever is recording the device's memory."""

    trace: Trace

    def upload(self, tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
    def begin(self, step: int, stage: Stage) -> None: ...
    def running(self, module: str | None) -> None: ...
    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None: ...
    def returned(self, tensors: Iterable[Tensor]) -> None: ...


def dtype_for(tensor: Tensor, weights: str | None) -> torch.dtype:
    """Converting the weights also converts the batch, as the model would otherwise refuse it."""
    return getattr(torch, weights) if weights and tensor.is_floating_point() else tensor.dtype


def train(
    model: nn.Module, batches: Callable[[int], Any], step: Any, settings: Settings, recorder: DeviceRecorder
) -> None:
    """Move the model to the device, and run the steps."""
    trace, dtype = recorder.trace, settings.autocast and getattr(torch, settings.autocast)
    trace.settings = describe(model) | {"autocast": settings.autocast, "ddp": settings.ddp is not None}
    trace.caveats |= _caveats(model, step, settings)
    paths = {id(module): path for path, module in model.named_modules()}
    wrapping = checkpointed(model) if settings.checkpoint else nullcontext(True)
    with (
        wrapping as has_blocks,
        on_card(model, settings),
        following_modules(paths, recorder.running, lambda *_: None, lambda out: recorder.returned(tensors_in(out))),
    ):
        trace.caveats |= {
            name for name, holds in (("eval-mode", not model.training), ("no-blocks", not has_blocks)) if holds
        }
        owners = owners_in(model)
        optimizer = make_optimizer(settings, model)
        trace.settings["optimizer"] = (
            settings.optimizer
            if isinstance(settings.optimizer, str)
            else type(getattr(optimizer, "optim", optimizer)).__name__
        )
        buckets = None
        if settings.ddp is not None and settings.shard != "full":
            buckets = Buckets(model, settings.ddp, lambda bucket: recorder.label([(bucket, None)], "gradients"))
        passes = min(settings.accumulate, PASSES_THAT_DIFFER)
        for number in range(settings.steps):
            inside.progress(number, settings.steps)
            for part in range(passes):
                recorder.begin(number, "forward")
                batch = batches(number * passes + part)
                trace.shapes.append(shapes_of(batch))
                trace.batch_size = trace.batch_size or size_of(batch, settings.batch_dim)
                batch = map_tensors(batch, lambda tensor: recorder.upload(tensor, dtype_for(tensor, settings.weights)))
                if buckets:
                    buckets.rebuild()
                with torch.autocast("cuda", dtype=dtype) if dtype else nullcontext():
                    loss = loss_of(model, batch, step)

                recorder.begin(number, "backward")
                loss.backward()
                recorder.label(gradients_of(owners), "gradients")
                if part == passes - 1:
                    recorder.begin(number, "optimizer")
                    optimizer.step()
                    optimizer.zero_grad()
                del batch, loss
            recorder.label(state_of(optimizer, owners), "optimizer state")
            recorder.label(weights_of(model), "parameters")  # lazy modules have theirs only now
    inside.progress(settings.steps, settings.steps)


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


def _caveats(model: nn.Module, step: Any, settings: Settings) -> set[str]:
    has_step = step is not None or losses.is_lightning(model)
    holding = {"no-step": not has_step, "nccl": settings.ddp is not None or settings.shard is not None}
    return caveats_of(model, settings) | {name for name, holds in holding.items() if holds}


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


def loss_of(model: nn.Module, batch: Any, step: Any) -> Tensor:
    roots = []

    def noting(backward: Callable[..., None], root: Tensor, *args: Any, **kwargs: Any) -> None:
        roots.append(root.grad_fn)
        backward(root, *args, **kwargs)

    with Patcher() as patcher:
        patcher.wrap(Tensor, "backward", noting)
        loss = losses.loss_of(step or _default_step, _as_step_expects(model, step), batch)
    if roots and (loss.grad_fn is None or loss.grad_fn in roots):
        raise BadInput("step calls backward itself. Return the loss and leave backward to fit, or give fit the script.")
    if not loss.requires_grad:
        raise BadInput("step returned a loss that does not require a gradient. Do not detach it.")
    return loss


def _default_step(model: nn.Module, batch: Any) -> Tensor:
    if losses.is_lightning(model):
        return losses.lightning_loss(model, batch)
    return losses.made_up_loss(model, model, batch, _sum_of_means)


def _sum_of_means(outputs: list[Tensor]) -> Tensor:
    """It takes next to no memory."""
    first, *others = [output.mean() for output in outputs]
    return sum(others, first)


class _Wrapper:
    """For a step that was written for `check`, and looks inside the DDP wrapper."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def _as_step_expects(model: nn.Module, step: Any) -> Any:
    unwraps = inspect.isfunction(step) and "module" in step.__code__.co_names and not hasattr(model, "module")
    return _Wrapper(model) if unwraps else model
