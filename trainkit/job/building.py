"""Builds the user's model the same way in every trial."""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel

from trainkit.errors import BadInput
from trainkit.job.seeds import seed_everything
from trainkit.observers import journal
from trainkit.units import MiB

_SURELY_FITS = 128 * MiB


class Large(BaseException):
    """The model is worth weighing before it is built ("perhaps"), or has no values ("meta")."""


def bare_model(given: Any) -> nn.Module:
    """From a module, or a function that makes one."""
    model = given if isinstance(given, nn.Module) else given()
    if not isinstance(model, nn.Module):
        raise BadInput(f"make_model must return a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        raise BadInput("make_model must return the bare model: trainkit wraps it. Pass DDP's keywords as `ddp`.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput("The model has no parameter that requires a gradient, so there is nothing to train.")
    return model


def build(given: Any) -> nn.Module:
    seed_everything("model")
    model = bare_model(given)
    if any(
        getattr(module, "gradient_checkpointing", None) is True and not module.training for module in model.modules()
    ):
        journal.note("The model was in eval mode, where it skips its checkpoints, so `train()` was called.")
        model.train()
    elif not model.training:
        journal.note("The model is in eval mode, and was checked that way.")
    return model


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
