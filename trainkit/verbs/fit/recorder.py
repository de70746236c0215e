"""The tracer, together with where the job is: in which phase, module and line, and what each tensor is for."""

import gc
import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from trainkit.observers.containers import tensors_in
from trainkit.observers.tracing.pretend import HOST
from trainkit.observers.tracing.records import Allocation, Chip, Kind, Phase, Stage, Trace
from trainkit.observers.tracing.tracer import Pretence, Tracer
from trainkit.verbs.fit.records import Settings
from trainkit.verbs.fit.whereabouts import innermost_site


class TraceRecorder:
    def __init__(self, settings: Settings, real_values: bool) -> None:
        pretence = Pretence(settings.chip or Chip(), cards=settings.cards, cpu_means_cpu=settings.own_loop)
        pretence = replace(pretence, memory=settings.capacity or pretence.memory)
        self.tracer = Tracer(self._describe, real_values, pretence)
        self.trace = self.tracer.memory.trace
        self.module: str | None = None
        self.begin(0, "set-up")

    def upload(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self.tracer.memory.holding(tensor):
            return tensor.to(dtype)
        if tensor.is_meta:  # the outline of a batch
            self.tracer.memory.put(tensor, HOST)
        return tensor.detach().to("cuda", dtype, copy=True).requires_grad_(tensor.requires_grad)

    def begin(self, step: int, stage: Stage) -> None:
        self.tracer.memory.withdraw_offer()
        self.trace.phases.append(Phase(len(self.trace.events), step, stage))
        self.tracer.updating, self.tracer.setting_up = stage == "optimizer", stage == "set-up"

    def running(self, module: str | None) -> None:
        self.module = module

    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None:
        for tensor, module in tensors:
            if (allocation := self.tracer.memory.allocation_of(tensor)) and allocation.kind != kind:
                allocation.module, allocation.site, allocation.kind = module, None, kind

    def returned(self, tensors: Iterable[Tensor]) -> None:
        for allocation in filter(None, map(self.tracer.memory.allocation_of, tensors)):
            allocation.is_output = True

    def close(self) -> Trace:
        """The trace up to now, with what the queues that hold its tensors have yet to take."""
        to_come = dict(self.trace.still_to_come)
        for queue in (item for item in gc.get_objects() if type(item) is deque and item.maxlen and item):
            held = {id(made): made for t in tensors_in([*queue]) if (made := self.tracer.memory.allocation_of(t))}
            for allocation in held.values():
                allocation.kind = allocation.kind or "activations"  # which is never taken for a leak
            entries = sum(any(map(self.tracer.memory.allocation_of, tensors_in(entry))) for entry in queue)
            if entries:
                rest = sum(made.size for made in held.values()) * ((queue.maxlen or 0) - entries) // entries
                to_come["queue"] = to_come.get("queue", 0) + rest
        return replace(self.trace, events=list(self.trace.events), still_to_come=to_come)

    def _describe(self, size: int) -> Allocation:
        if self.tracer.updating:
            return Allocation(size)
        return Allocation(size, self.module, innermost_site(sys._getframe(2)))
