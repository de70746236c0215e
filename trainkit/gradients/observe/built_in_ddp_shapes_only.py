"""Observes a model that is too large to run: one rank, under the tracer, on tensors that hold no data."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors

from trainkit.gradients.observe import checkpoints
from trainkit.gradients.observe.passes import Observer
from trainkit.gradients.observe.wrappers import Models
from trainkit.gradients.records import ModelSize, Plan, Round, Step
from trainkit.inject import journal
from trainkit.inject.clock import Clock, Listener
from trainkit.inject.patches import Patcher
from trainkit.inject.tracing.records import Allocation
from trainkit.inject.tracing.start import start_tracing
from trainkit.inject.tracing.tracer import Tracer

_ENOUGH_SECONDS = 4  # of processor time; a step of a 7B model takes about that


class ShapeObserver(Listener):
    """Its records have no gradients to compare."""

    def __init__(self, plan: Plan, patcher: Patcher) -> None:
        gpus = torch.cuda.device_count() if plan.launch.device != "cpu" else 0
        self._machine = gpus, torch.cuda.get_device_properties(0).total_memory if gpus else None
        self._tracer, self._started = Tracer(Allocation), 0.0
        start_tracing(patcher, self._tracer)
        self._observer = Observer(patcher, detailed=True)
        self._models = Models(patcher, self._observer)
        checkpoints.intercept(plan.changes.checkpointing, self._observer)
        Clock(patcher, self)
        patcher.wrap(DistributedDataParallel, "__init__", self._wrap)
        patcher.wrap(DistributedDataParallel, "forward", self._forward)

    def _wrap(self, init: Callable[..., None], ddp: Any, module: nn.Module, **keywords: Any) -> None:
        sizes = [(t.numel() * t.element_size(), t.requires_grad) for t in (*module.parameters(), *module.buffers())]
        total, trainable = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
        journal.tell("size", ModelSize(total, trainable, *self._machine))
        init(ddp, module, **keywords)
        self._models.add(module, keywords, "none", ddp)
        self._tracer.setting_up, self._started = False, time.process_time()

    def _forward(self, forward: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_synced = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        try:
            with self._observer.forwarding(is_synced):
                output = forward(ddp, *args, **kwargs)
            if is_synced and (model := self._models.of(ddp)):
                model.listen(list(_find_tensors(output)))
                model.note_expectation(self._observer.trace)
                self._observer.returned(output)
            return output
        finally:
            journal.tell("trace", self._observer.trace)

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        self._observer.trace.backwards.append(None)
        try:
            with self._observer.backward():
                run()
        finally:
            journal.tell("trace", self._observer.trace)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        journal.tell("step", Step(Round(), {}))
        self._observer.begin()
        if time.process_time() - self._started > _ENOUGH_SECONDS:
            raise SystemExit
