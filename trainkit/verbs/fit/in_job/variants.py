"""Applying the options that change how a job trains: optimizer, checkpointing and sharding."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module, util
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainkit.errors import BadInput
from trainkit.observers.patches import Patcher
from trainkit.observers.tracing.one_rank import join_as_first_of
from trainkit.verbs.fit.records import Settings

_OPTIMIZER_VARIANTS: dict[str, dict[str, Any]] = {"": {}, "fused": {"fused": True}, "momentum": {"momentum": 0.9}}


def make_optimizer(settings: Settings, model: nn.Module) -> torch.optim.Optimizer:
    make = _named_optimizer(settings.optimizer) if isinstance(settings.optimizer, str) else settings.optimizer
    if settings.shard == "optimizer":
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        zero = import_module("torch.distributed.optim").ZeroRedundancyOptimizer
        return zero(trained, lambda groups, **_: make([p for group in groups for p in group["params"]]))
    optimizer = make(model.parameters())
    if not hasattr(optimizer, "step"):
        raise BadInput(f"optimizer(parameters) must return an optimizer, not {type(optimizer).__name__}")
    return optimizer


def _named_optimizer(choice: str) -> Callable[[Any], torch.optim.Optimizer]:
    name, _, variant = choice.lower().partition("-")
    if name.endswith("8bit") and not util.find_spec("bitsandbytes"):
        raise BadInput(f"optimizer={choice!r:.80} needs the bitsandbytes package, which is not installed")
    library = import_module("bitsandbytes.optim") if name.endswith("8bit") else torch.optim
    known = {key.lower(): item for key, item in vars(library).items() if isinstance(item, type)}
    if name not in known or name == "optimizer" or variant not in _OPTIMIZER_VARIANTS:
        examples = "'AdamW', 'AdamW-fused' or 'SGD-momentum'"
        raise BadInput(f"optimizer must name a class in torch.optim, as in {examples}, not {choice!r:.80}")
    if name == "lbfgs":
        raise BadInput("LBFGS calls the step itself, any number of times, so `fit` cannot account for it")

    def make(parameters: Any) -> torch.optim.Optimizer:
        try:
            return known[name](parameters, lr=1e-3, **_OPTIMIZER_VARIANTS[variant])
        except TypeError:
            raise BadInput(f"{known[name].__name__} has no {variant} option in torch {torch.__version__}") from None

    return make


@contextmanager
def on_card(model: nn.Module, settings: Settings) -> Iterator[None]:
    """Convert the model and move it, or this rank's shard of it."""
    if settings.weights:
        nn.Module.to(model, getattr(torch, settings.weights))
    with ExitStack() as stack:

        def join() -> None:
            if not torch.distributed.is_initialized():
                join_as_first_of(settings.cards)
                stack.callback(torch.distributed.destroy_process_group)

        def default_group(find: Callable[[], Any]) -> Any:
            join()  # for a step that calls a collective, as it may under `check`
            return find()

        stack.enter_context(Patcher()).wrap(torch.distributed.distributed_c10d, "_get_default_group", default_group)
        if settings.cards > 1:
            join()
        if settings.shard == "full":
            fsdp = import_module("torch.distributed.fsdp")
            if not hasattr(fsdp, "fully_shard"):
                raise BadInput(f'shard="full" needs torch 2.6 or later, and this is {torch.__version__}')
            mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (settings.cards,))
            # As is usual, weights are gathered in autocast's dtype, and gradients are summed in float32.
            dtypes = (getattr(torch, settings.autocast), torch.float32) if settings.autocast else ()
            for part in (*repeated_blocks(model), model):
                fsdp.fully_shard(part, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(*dtypes))
        nn.Module.to(model, "cuda")
        yield


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that are built of others and have a sibling of their own class, in a list."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    counts = Counter(type(child) for child in module.children())
    blocks = []
    for child in module.children():
        is_block = listed and counts[type(child)] > 1 and not isinstance(child, nn.ModuleList) and any(child.children())
        blocks += [child] if is_block else repeated_blocks(child)
    return blocks


@contextmanager
def checkpointed(model: Any) -> Iterator[bool]:
    """Checkpoint the model's blocks, and say whether it has any."""
    with ExitStack() as stack:
        if getattr(model, "supports_gradient_checkpointing", False):  # transformers, which also turns off its cache
            stack.callback(model.train, model.training)
            model.train()  # in eval mode it would not checkpoint
            if not model.is_gradient_checkpointing:
                model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
                stack.callback(model.gradient_checkpointing_disable)
            yield True
            return
        blocks = repeated_blocks(model)
        patcher = stack.enter_context(Patcher())
        for block in blocks:
            patcher.replace(block, "forward", partial(checkpoint, block.forward, use_reentrant=False))
        yield bool(blocks)
