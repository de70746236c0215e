"""Builds the model of `make_model`, with the options that change it: dtype, checkpointing, sharding and DDP."""

import inspect
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from trainkit.errors import BadInput
from trainkit.inject import journal
from trainkit.inject.loop.options import TrainingOptions

DDP_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
DDP_KEYWORDS = list(DDP_SIGNATURE.parameters)[2:]


def build(given: Any, options: TrainingOptions, device: torch.device, autocast: str | None) -> nn.Module:
    """From a module, or a function that makes one."""
    model = bare_model(given)
    if any(getattr(part, "gradient_checkpointing", None) is True and not part.training for part in model.modules()):
        journal.note("The model was in eval mode, where it skips its checkpoints, so `train()` was called.")
        model.train()
    if options.checkpoint:
        _checkpoint_blocks(model)
    if not model.training:
        journal.note("The model is in eval mode, so dropout is off. Return `model.train()` to include it.")
    if options.weights:
        nn.Module.to(model, getattr(torch, options.weights))
    if options.shard == "full":
        _shard(model, autocast)
    nn.Module.to(model, device).zero_grad()  # a quantised model's own `to` refuses
    return model


def bare_model(given: Any) -> nn.Module:
    model = given if isinstance(given, nn.Module) else given()
    if not isinstance(model, nn.Module):
        raise BadInput(f"make_model must return a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        raise BadInput("make_model must return the bare model: trainkit wraps it. Pass DDP's keywords as `ddp`.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput("The model has no parameter that requires a gradient, so there is nothing to train.")
    return model


def ddp_keywords_in(namespace: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """What a file or a cell has under the name `DDP`, or else `ddp`."""
    found = next((namespace[name] for name in ("DDP", "ddp") if isinstance(namespace.get(name), Mapping)), None)
    if found is None and (other := namespace.get("DDP")) not in (None, DistributedDataParallel):  # the usual alias
        raise BadInput(f"DDP must be a dict of DistributedDataParallel's keywords, not {type(other).__name__}")
    return found


def ddp_keywords_for(device: torch.device, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """For a model that trainkit wraps. The device is the rank's own, whatever the user's keywords say."""
    if unknown := [name for name in given or () if name not in DDP_KEYWORDS]:
        raise BadInput(f"DistributedDataParallel has no keyword {unknown[0]!r}. It takes {', '.join(DDP_KEYWORDS)}.")
    return {**(given or {}), "device_ids": [device] if device.type == "cuda" else None, "output_device": None}


def _shard(model: nn.Module, autocast: str | None) -> None:
    from torch.distributed import fsdp  # it is slow to import

    if not hasattr(fsdp, "fully_shard"):
        raise BadInput(f'shard="full" needs torch 2.6 or later, and this is {torch.__version__}')
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    # As is usual, weights are gathered in autocast's dtype, and gradients are summed in float32.
    dtypes = (getattr(torch, autocast), torch.float32) if autocast else ()
    for part in (*_repeated_blocks(model), model):
        fsdp.fully_shard(part, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(*dtypes))


def _checkpoint_blocks(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers, which also turns off its cache
        model.train()  # in eval mode it would not checkpoint
        if not model.is_gradient_checkpointing:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    elif blocks := _repeated_blocks(model):
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    else:
        journal.note("`checkpoint` changed nothing: the model has no repeated blocks in a ModuleList or Sequential.")


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that are built of others and have a sibling of their own class, in a list."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    counts = Counter(type(child) for child in module.children())
    blocks = []
    for child in module.children():
        is_block = listed and counts[type(child)] > 1 and not isinstance(child, nn.ModuleList) and any(child.children())
        blocks += [child] if is_block else _repeated_blocks(child)
    return blocks
