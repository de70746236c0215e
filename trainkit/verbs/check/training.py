"""One rank of one trial: builds the model, trains for a few steps, and emits what it sees."""

import os
import time
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainkit.errors import BadInput, require_callable
from trainkit.job import building
from trainkit.job.batches import Batches
from trainkit.job.losses import loss_of
from trainkit.observers import inside
from trainkit.observers.ddp import checkpoints
from trainkit.observers.ddp.activations import bytes_held_by
from trainkit.observers.ddp.meetings import Meetings, Standoff
from trainkit.observers.ddp.observer import LOW_PRECISION, Observer
from trainkit.observers.ddp.records import Plan, Rendezvous, Step
from trainkit.observers.ddp.tensors import graph_nodes, leaves, sketch
from trainkit.observers.ddp.wrappers import StandIn, ddp_keywords, ignored_by_ddp, real_ddp
from trainkit.observers.inside import emit


def run_trial(shipped: dict[str, Any], plan: Plan) -> None:
    device = _join(plan.rendezvous, plan.device) if plan.rendezvous else inside.device()
    prepare_torch(plan)
    try:
        _Training(shipped, plan, device).run()
    except building.Large as why:
        emit("too_big", str(why))
    except Standoff:
        pass  # every rank has reported it


def prepare_torch(plan: Plan) -> None:
    if plan.cuda_as_cpu:
        building.redirect_cuda_to_cpu()
    # A compiled graph would hide its checkpoints, and take longer to build than the whole check.
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True


def step_of(shipped: dict[str, Any]) -> Any:
    if shipped.get("step") is not None:
        require_callable("step", shipped["step"])
    return shipped.get("step")


class _Training:
    def __init__(self, shipped: dict[str, Any], plan: Plan, device: torch.device) -> None:
        self.plan, self.device, self.step = plan, device, step_of(shipped)
        keywords = ddp_keywords(shipped.get("DDP"), dict(plan.ddp), device)
        self.meetings, self.observer = Meetings(), Observer()
        checkpoints.intercept("off" if plan.reference else plan.checkpointing, self.observer)
        self.module = (building.build_if_small if plan.size_guard else building.build)(shipped["make_model"])
        if any(parameter.is_meta for parameter in self.module.parameters()):
            raise building.Large("meta")
        self.module.to(device).zero_grad()
        if device.type == "cpu":
            building.replace_sync_batchnorm(self.module, self.meetings)
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            raise BadInput("The model has lazy parameters, which DDP refuses. Run one batch through it in make_model.")
        setup = building.describe(self.module, keywords, device, dist.get_backend())
        emit("setup", setup)
        self.meetings.meet(f"builds a model with {setup.parameter_count:,} parameters")
        self.model = (StandIn if plan.reference else real_ddp)(self.module, keywords, self.observer, self.meetings)
        if plan.observe:
            self.observer.watch(self.module)
        self.batches = Batches(shipped["make_batch"], self.meetings, device, vary_values=bool(setup.buffers))

    def run(self) -> None:
        for index in range(self.plan.steps):
            inside.progress(index, self.plan.steps)
            record = Step(self.observer.begin(), None)
            try:
                if self.plan.accumulate:
                    with self.model.no_sync():
                        record.seconds += self._forward_and_backward()
                    record.trace = self.observer.begin()
                record.seconds += self._forward_and_backward()
                ignored = ignored_by_ddp(self.module)
                named = self.module.named_parameters()
                record.gradients = {n: sketch(p.grad) for n, p in named if p.grad is not None and n not in ignored}
            finally:
                emit("step", record)
            _move_weights(self.module, first=index == 0)
        self.meetings.meet("has finished its last step")
        inside.progress(self.plan.steps, self.plan.steps)
        if self.plan.measure_activations:
            # After the compared steps, so that measuring cannot change a verdict.
            with suppress(Exception):
                batch, _ = self.batches.next()
                self.observer.begin()
                emit("activation_bytes", bytes_held_by(lambda: loss_of(self.step, self.model, batch)))
        emit("phase", "done")

    def _forward_and_backward(self) -> float:
        emit("phase", "loading")
        batch, factor = self.batches.next()
        emit("phase", "stepping")
        start = self._clock()
        loss = loss_of(self.step, self.model, batch)
        seconds = self._clock() - start
        already_ran = self.plan.observe and bool(self.observer.trace.firings)
        self._announce_backward(loss)
        self.observer.in_backward = True
        start = self._clock()
        try:
            (loss * factor).backward()
        except RuntimeError as error:
            if already_ran and "a second time" in str(error):
                raise BadInput("step calls backward itself. Return the loss, and leave backward to check.") from None
            raise
        seconds += self._clock() - start
        if not self.plan.reference and hasattr(self.model, "_check_reducer_finalized"):
            self.model._check_reducer_finalized()  # what DDP asks at the next forward, while the evidence is fresh
        return seconds

    def _announce_backward(self, loss: torch.Tensor) -> None:
        trace = self.observer.trace
        nodes = list(graph_nodes([loss]))
        own = {id(parameter) for parameter in self.module.parameters()}
        reached = leaves([loss])
        if self.plan.reference:
            dtypes = {meta.dtype for node in nodes for meta in getattr(node, "_input_metadata", ())}
            trace.low_precision |= any(dtype in LOW_PRECISION for dtype in dtypes | {leaf.dtype for leaf in reached})
            if any(isinstance(leaf, nn.Parameter) and id(leaf) not in own for leaf in reached):
                emit("note", "Some parameters outside the model get gradients. DDP does not synchronise those.")
        hidden = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)
        if not loss.requires_grad:
            return  # backward is about to raise, and that is the better report
        if not trace.synced_forwards:
            self.meetings.meet("starts a backward that DDP's forward has not prepared")
        elif hidden or any(id(leaf) in own for leaf in reached):
            self.meetings.meet("starts backward and its all-reduce")
        else:
            self.meetings.meet("has a loss that depends on no parameter")

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


@torch.no_grad()
def _move_weights(module: nn.Module, first: bool) -> None:
    """Stands in for the optimizer, and ignores the gradients, so that every trial has exactly the same weights.

    Weights that start at zero, such as LoRA's B, must leave it: until then the ones before them get no gradient.
    """
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.grad = None
        if parameter.requires_grad:
            parameter.mul_(0.995)
            if first and not parameter.any():
                parameter.add_(torch.rand(parameter.shape, generator=generator, device="cpu").to(parameter), alpha=0.02)


def _join(where: Rendezvous, wanted: str) -> torch.device:
    """Join the other ranks that torchrun started, through its store."""
    store = dist.PrefixStore(where.prefix, dist.TCPStore(where.host, where.port, is_master=False))
    cards = torch.cuda.device_count() if wanted != "cpu" else 0
    if wanted == "cuda" and not cards:
        raise BadInput('device="cuda" was asked for, but torch finds no GPU')
    # The nodes may differ, and all must choose the same device type and backend.
    store.set(f"cards/{where.rank}", str(cards / where.local_ranks))
    fewest = min(float(store.get(f"cards/{rank}")) for rank in range(where.ranks))
    device = torch.device("cuda", where.local_rank % cards) if fewest else torch.device("cpu")
    if fewest:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if fewest >= 1 else "gloo", store=store, rank=where.rank, world_size=where.ranks)
    return device
