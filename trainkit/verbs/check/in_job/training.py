"""The built-in script, which trains a job that was given as three functions."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.errors import BadInput, require_callable, require_dtype
from trainkit.job import building
from trainkit.job.losses import is_lightning, lightning_loss, loss_of
from trainkit.observers import inside, journal
from trainkit.observers.ddp.rank import RankObserver
from trainkit.observers.ddp.records import Plan, Rendezvous
from trainkit.observers.ddp.rendezvous import store_at
from trainkit.observers.ddp.wrappers import given_keywords, keywords_in
from trainkit.observers.graphs import bytes_held_by
from trainkit.observers.patches import Patcher
from trainkit.runner import devices
from trainkit.verbs.check.in_job.batches import Batches


def run_trial(shipped: dict[str, Any], plan: Plan) -> None:
    device = _join(plan.rendezvous, plan.device) if plan.rendezvous else inside.device()
    patcher = Patcher()
    rank = RankObserver(plan, patcher)
    if patcher.missing:
        journal.tell("blind", f"torch {torch.__version__} has no {', '.join(patcher.missing)}")
    rank.joined()
    rank.models.wrapper = "source" if "__source__" in shipped else "call"
    try:
        _Training(shipped, rank, device).run()
    except building.Large as why:
        journal.tell("too_big", str(why))


def loss_function(shipped: dict[str, Any], model: Any, device: torch.device) -> Callable[[Any], torch.Tensor]:
    """The loss of a batch. `model` is the wrapper."""
    step, dtype = shipped.get("step"), require_dtype("AUTOCAST", shipped.get("AUTOCAST"))
    if step is not None:
        require_callable("step", step)
    if is_lightning(model.module):
        _route_training_step(model)
        step = step or (lambda wrapper, batch: lightning_loss(wrapper.module, batch))

    def loss(batch: Any) -> torch.Tensor:
        with torch.autocast(device.type, getattr(torch, dtype)) if dtype else nullcontext():
            return loss_of(step, model, batch)

    return loss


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


class _Training:
    def __init__(self, shipped: dict[str, Any], rank: RankObserver, device: torch.device) -> None:
        self.rank, self.plan = rank, rank.plan
        keywords = given_keywords(keywords_in(shipped), device)
        module = (building.build_if_small if self.plan.size_guard else building.build)(shipped["make_model"])
        if any(parameter.is_meta for parameter in module.parameters()):
            raise building.Large("meta")
        module.to(device).zero_grad()
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise BadInput("The model has lazy parameters, which DDP refuses. Run one batch through it in make_model.")
        self.model = DistributedDataParallel(module, **keywords)
        self.optimizer = _FixedPath(module)
        self.loss_of = loss_function(shipped, self.model, device)
        self.batches = Batches(
            shipped["make_batch"], rank.side_group, device, vary_values=any(True for _ in module.buffers())
        )

    def run(self) -> None:
        for _ in range(self.plan.steps):
            if self.plan.accumulate:
                with self.model.no_sync():
                    self._forward_and_backward()
            self._forward_and_backward()
            self.optimizer.param_groups[0]["params"] = list(self.model.parameters())  # the step may have changed them
            self.optimizer.step()
        self.rank.side_group.barrier("has finished its last step")
        if self.plan.measure_activations:
            # After the compared steps, so that measuring cannot change a verdict.
            self.rank.is_recording = False
            with suppress(Exception):
                batch, _ = self.batches.next()
                journal.tell("activation_bytes", bytes_held_by(lambda: self.loss_of(batch)))

    def _forward_and_backward(self) -> None:
        batch, factor = self.batches.next()
        journal.tell("loaded", True)
        with self.rank.telling():
            loss = self.loss_of(batch)
        already_ran = not self.plan.accumulate and bool(self.rank.observer.trace.backwards)
        try:
            (loss * factor).backward()
        except RuntimeError as error:
            if already_ran and "a second time" in str(error):
                raise BadInput("step calls backward itself. Return the loss, and leave backward to check.") from None
            raise


class _FixedPath(torch.optim.Optimizer):
    """Ignores the gradients, so that every trial has exactly the same weights.

    Weights that start at zero, such as LoRA's B, must leave it: until then the ones before them get no gradient.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module.parameters(), {})
        self._is_first = True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        generator = torch.Generator().manual_seed(0)
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None
            if parameter.requires_grad:
                parameter.mul_(0.995)
                if self._is_first and not parameter.any():
                    start = torch.rand(parameter.shape, generator=generator, device="cpu")
                    parameter.add_(start.to(parameter), alpha=0.02)
        self._is_first = False


def _join(where: Rendezvous, wanted: str) -> torch.device:
    """Join the other ranks that torchrun started, through its store."""
    placement = devices.join(store_at(where), where.rank, where.ranks, where.local_rank, where.local_ranks, wanted)
    if placement.fallback:
        journal.note(f"It fell back to {placement.fallback}.")
    return torch.device(placement.device)
