"""The training loop around `make_model`, `make_batch` and `step`."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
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
from trainkit.inject.loop.training_loop_optimizers import make_optimizer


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
