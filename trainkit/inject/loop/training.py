"""The training loop and the optimizer around `make_model`, `make_batch` and `step`."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import import_module, util
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.errors import BadInput, require_dtype
from trainkit.inject import inside
from trainkit.inject.clock import AnyLoader
from trainkit.inject.loop import models
from trainkit.inject.loop.batches import Batches, own_copy
from trainkit.inject.loop.losses import LossFunction
from trainkit.inject.loop.options import PASSES_THAT_DIFFER, TrainingOptions

_VARIANTS: dict[str, dict[str, Any]] = {"": {}, "fused": {"fused": True}, "momentum": {"momentum": 0.9}}


def make_optimizer(model: nn.Module, options: TrainingOptions, shipped: Any) -> torch.optim.Optimizer:
    """`shipped` is the function that came with the job, if the options name no optimizer."""
    if options.compares_gradients:
        return _IgnoresGradients(model)
    make = _named(options.optimizer) if isinstance(options.optimizer, str) else options.optimizer or shipped
    if options.shard == "optimizer":
        from torch.distributed.optim import ZeroRedundancyOptimizer  # it is slow to import

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        local: Any = lambda groups, **_: make([p for group in groups for p in group["params"]])  # noqa: E731
        return ZeroRedundancyOptimizer(trained, local)
    optimizer = make(model.parameters())
    if not hasattr(optimizer, "step"):
        raise BadInput(f"optimizer(parameters) must return an optimizer, not {type(optimizer).__name__}")
    return optimizer


def _named(choice: str) -> Callable[[Any], torch.optim.Optimizer]:
    name, _, variant = choice.lower().partition("-")
    if name.endswith("8bit") and not util.find_spec("bitsandbytes"):
        raise BadInput(f"optimizer={choice!r:.80} needs the bitsandbytes package, which is not installed")
    library = import_module("bitsandbytes.optim") if name.endswith("8bit") else torch.optim
    known = {key.lower(): item for key, item in vars(library).items() if isinstance(item, type)}
    if name not in known or name == "optimizer" or variant not in _VARIANTS:
        examples = "'AdamW', 'AdamW-fused' or 'SGD-momentum'"
        raise BadInput(f"optimizer must name a class in torch.optim, as in {examples}, not {choice!r:.80}")
    if name == "lbfgs":
        raise BadInput("LBFGS calls the step itself, any number of times, so `fit` cannot account for it")

    def make(parameters: Any) -> torch.optim.Optimizer:
        try:
            return known[name](parameters, lr=1e-3, **_VARIANTS[variant])
        except TypeError:
            raise BadInput(f"{known[name].__name__} has no {variant} option in torch {torch.__version__}") from None

    return make


class _IgnoresGradients(torch.optim.Optimizer):
    """Changes the weights in a fixed way, so that every trial has exactly the same ones.

    Weights that start at zero, such as LoRA's B, must leave it: until then the ones before them get no gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters(), {})
        self._model, self._is_first = model, True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        generator = torch.Generator().manual_seed(0)
        for parameter in self._model.parameters():
            parameter.grad = None
            if parameter.requires_grad and not parameter.is_meta:
                parameter.mul_(0.995)
                if self._is_first and not parameter.any():
                    start = torch.rand(parameter.shape, generator=generator, device="cpu")
                    parameter.add_(start.to(parameter), alpha=0.02)
        self._is_first = False


class Training:
    def __init__(self, job: Mapping[str, Any], options: TrainingOptions) -> None:
        """`job` holds the functions, or is the globals of the source that defines them."""
        self._options, self._device = options, inside.device()
        _switch_off(options.switched_off)
        if not dist.is_initialized():  # the step may call a collective
            dist.init_process_group("nccl", rank=0, world_size=int(os.environ.get("WORLD_SIZE", 1)))
        self._autocast = require_dtype("AUTOCAST", options.autocast or job.get("AUTOCAST"))
        module = models.build(job["make_model"], options, self._device, self._autocast)
        self.model = _distributed(module, job, options, self._device)
        self._optimizer = make_optimizer(module, options, job.get("optimizer"))
        self._loss_of = LossFunction(job.get("step"), self.model, module, options.compares_gradients)
        self.batches = Batches(job["make_batch"])

    def run(self) -> None:
        steps, passes = self._options.steps, min(self._options.accumulate, PASSES_THAT_DIFFER)
        batches = iter(AnyLoader(self.batches))
        for _ in count() if steps is None else range(steps):
            for passes_left in reversed(range(passes)):
                batch = self.on_device(next(batches))
                with self.model.no_sync() if passes_left and hasattr(self.model, "no_sync") else nullcontext():
                    self.loss(batch).backward()
                if passes_left:
                    del batch
            self._optimizer.step()
            self._optimizer.zero_grad()
            del batch

    def on_device(self, batch: Any) -> Any:
        return own_copy(batch, self._device, self._options.weights)

    def loss(self, batch: Any) -> Tensor:
        with torch.autocast(self._device.type, getattr(torch, self._autocast)) if self._autocast else nullcontext():
            return self._loss_of(batch)


def _distributed(module: nn.Module, job: Mapping[str, Any], options: TrainingOptions, device: torch.device) -> Any:
    keywords = models.ddp_keywords_in(job) if options.ddp is None else options.ddp
    if keywords is False or options.shard == "full" or (keywords is None and dist.get_world_size() == 1):
        return module
    if options.compares_gradients and any(map(nn.parameter.is_lazy, module.parameters())):
        raise BadInput("The model has lazy parameters, which DDP refuses. Run one batch through it in make_model.")
    return DistributedDataParallel(module, **models.ddp_keywords_for(device, keywords))


def _switch_off(backends: tuple[str, ...]) -> None:
    for name in backends:
        if name == "cudnn":
            torch.backends.cudnn.enabled = False
        else:
            getattr(torch.backends.cuda, f"enable_{name}")(False)
