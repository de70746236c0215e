"""Builds the user's model the same way in every trial, adapted to what this machine can run."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._device import _device_constructors
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.errors import BadInput
from trainkit.job.batches import seed_everything
from trainkit.observers.ddp.meetings import Meetings
from trainkit.observers.ddp.records import Setup
from trainkit.observers.ddp.sites import user_site
from trainkit.observers.ddp.wrappers import BUFFER_KEYWORD, ignored_by_ddp, settings_of
from trainkit.observers.inside import emit
from trainkit.units import MiB

_SURELY_FITS = 128 * MiB
_created_at = WeakIdKeyDictionary()


class Large(BaseException):
    """The model is worth weighing before it is built ("perhaps"), or has no values ("meta")."""


def build(given: Any) -> nn.Module:
    seed_everything("model")
    with register_module_parameter_registration_hook(_remember_line):
        model = given if isinstance(given, nn.Module) else given()
    if not isinstance(model, nn.Module):
        raise BadInput(f"make_model must return a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        raise BadInput("make_model must return the bare model: check wraps it. Pass DDP's keywords as `ddp`.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput("The model has no parameter that requires a gradient, so there is nothing to check.")
    if any(
        getattr(module, "gradient_checkpointing", None) is True and not module.training for module in model.modules()
    ):
        emit("note", "The model was in eval mode, where it skips its checkpoints, so `train()` was called.")
        model.train()
    elif not model.training:
        emit("note", "The model is in eval mode, and was checked that way.")
    if any(hasattr(module, "_orig_mod") for module in model.modules()):
        emit("note", "`torch.compile` was switched off, so this says nothing about the compiled graph.")
    return model


def _remember_line(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
    if parameter not in _created_at and (site := user_site()):
        _created_at[parameter] = site


def build_if_small(given: Any) -> nn.Module:
    """Raises `Large` as soon as the parameters outgrow what any machine holds, before most are initialised."""
    total = 0

    def count(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        nonlocal total
        total += 0 if nn.parameter.is_lazy(parameter) else parameter.numel() * parameter.element_size()
        if total > _SURELY_FITS:
            raise Large("perhaps")

    try:
        with register_module_parameter_registration_hook(count):
            return build(given)
    except RuntimeError as error:
        if "allocate memory" in str(error):
            raise Large("perhaps") from None
        raise


def describe(model: nn.Module, keywords: dict[str, Any], device: torch.device, backend: str) -> Setup:
    ignored = ignored_by_ddp(model)
    return Setup(
        settings_of(keywords),
        trainable=[name for name, p in model.named_parameters() if p.requires_grad and name not in ignored],
        buffers={name: tuple(buffer.shape) for name, buffer in model.named_buffers() if name not in ignored},
        parameter_count=sum(parameter.numel() for parameter in model.parameters()),
        device=device.type,
        backend=backend,
        buffer_keyword=BUFFER_KEYWORD,
        created_at={
            name: _created_at[p] for name, p in model.named_parameters() if p.requires_grad and p in _created_at
        },
    )


def replace_sync_batchnorm(model: nn.Module, meetings: Meetings | None) -> None:
    """SyncBatchNorm needs GPUs. Its replacement uses each rank's own statistics, and still needs every rank there."""

    class LocalBatchNorm(nn.modules.batchnorm._BatchNorm):
        def _check_input_dim(self, input: torch.Tensor) -> None:
            if self.training and meetings:
                meetings.meet("runs a `SyncBatchNorm` layer")

    for module in model.modules():
        if type(module) is nn.SyncBatchNorm:
            emit("note", "`SyncBatchNorm` needs GPUs, so it ran as plain BatchNorm.")
            module.__class__ = LocalBatchNorm  # type: ignore[assignment]


def redirect_cuda_to_cpu() -> None:
    """Lets code with a hard-coded `.cuda()` or `device="cuda"` run where there is no GPU."""

    def on_cpu(value: Any) -> Any:
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    def redirected(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if type(kwargs.get("device")) is int:
                kwargs["device"] = "cpu"
            return function(*map(on_cpu, args), **{name: on_cpu(value) for name, value in kwargs.items()})

        return call

    emit("note", "The code asks for CUDA, which is not available here, so its tensors were kept on the CPU.")
    factories = {function.__name__ for function in _device_constructors()}
    for name in factories | {f"{kind}_like" for kind in ("empty", "full", "ones", "rand", "randn", "zeros")}:
        if hasattr(torch, name):
            setattr(torch, name, redirected(getattr(torch, name)))
    tensor: Any = torch.Tensor
    tensor.to = redirected(tensor.to)
    tensor.cuda = lambda self, *_, **__: self
    for name in ("set_device", "synchronize"):
        setattr(torch.cuda, name, lambda *_, **__: None)
