"""Records each GPU allocation with its phase, module and line: from the tracer, or from a real GPU's history."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from trainkit.gpu_memory.fit.observe.batches import resized
from trainkit.gpu_memory.fit.records import Device, Measurement, Settings
from trainkit.inject.frames import Frame, frame_at, is_model_code, stack
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import tensors_in
from trainkit.inject.tracing.pretend import HOST
from trainkit.inject.tracing.records import Allocation, Chip, Kind, Phase, Stage, Trace
from trainkit.inject.tracing.tracer import Tracer, in_backward
from trainkit.inject.tracing.values import worth_keeping
from trainkit.run import gpu_meter

_frame_at = cache(frame_at)


class DeviceRecorder(Protocol):
    """Whatever is recording the GPU's memory."""

    trace: Trace

    def begin(self, step: int, stage: Stage) -> None: ...
    def begin_update(self) -> None: ...
    def end_update(self) -> None: ...
    def running(self, module: str | None) -> None: ...
    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None: ...
    def returned(self, tensors: Iterable[Tensor]) -> None: ...
    def resized(self, batch: Any, size: int, dim: int) -> Any: ...


class TraceRecorder:
    def __init__(self, settings: Settings, real_values: bool) -> None:
        self.tracer = tracer = Tracer(self._describe, real_values)
        tracer.chip, tracer.gpu_bytes = settings.chip or tracer.chip, settings.capacity or tracer.gpu_bytes
        tracer.cards, tracer.cpu_means_gpu = settings.cards, bool(settings.loop)
        self.trace = self.tracer.memory.trace
        self.module: str | None = None
        self.begin(0, "set-up")

    def begin(self, step: int, stage: Stage) -> None:
        self.tracer.memory.withdraw_offer()
        self.trace.phases.append(Phase(len(self.trace.events), step, stage))
        self.tracer.updating, self.tracer.setting_up = stage == "optimizer", stage == "set-up"

    def begin_update(self) -> None:
        self.tracer.updating = True

    def end_update(self) -> None:
        self.tracer.updating = False

    def resized(self, batch: Any, size: int, dim: int) -> Any:
        tracer = self.tracer
        with _disable_current_modes(), tracer.hidden():
            batch = resized(batch, size, dim, lambda tensor: tracer.values.everything or worth_keeping(tensor))
        for tensor in tensors_in(batch):
            if tensor.is_meta and not tracer.memory.holding(tensor):
                tracer.memory.put(tensor, HOST)
        return batch

    def running(self, module: str | None) -> None:
        self.module = module

    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None:
        for tensor, module in tensors:
            if (allocation := self.tracer.memory.allocation_of(tensor)) and allocation.kind != kind:
                allocation.module, allocation.site, allocation.kind, allocation.holder = module, None, kind, ""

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
        lines = ((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in stack())
        return Allocation(size, self.module, innermost_site(lines))


def innermost_site(lines: Iterable[tuple[str, int, str]]) -> Frame | None:
    return next((_frame_at(file, line, function) for file, line, function in lines if is_model_code(file)), None)


def follow_modules(
    patcher: Patcher,
    paths: dict[int, str],
    tell: Callable[[str | None], None],
    called: Callable[[nn.Module, Any], None],
    returned: Callable[[Any], None],
) -> None:
    """Call `tell` with the path of the innermost running module, or None, whenever that changes.

    `paths` goes by the modules' ids. `called` and `returned` get the inputs and the output of each outermost call.
    """
    running: list[str | None] = [None]
    thread = threading.get_ident()

    def call(run: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread and not in_backward():
            return run(module, *args, **kwargs)
        is_outermost, output = len(running) == 1 and not in_backward(), None
        if is_outermost:
            called(module, (args, kwargs))
        running.append(paths.get(id(module), running[-1]))
        tell(running[-1])
        try:
            output = run(module, *args, **kwargs)
            return output
        finally:  # a checkpoint ends its recomputation with an exception
            running.pop()
            tell(running[-1])
            if is_outermost:
                returned(output)

    patcher.wrap(nn.Module, "_call_impl", call)


def survey() -> Device | None:
    if not torch.cuda.is_available():
        return None
    free, total = torch.cuda.mem_get_info()
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    chip = Chip(card.name, (card.major, card.minor), card.multi_processor_count)
    with suppress(RuntimeError):  # the context grows when kernels are first used; a busy GPU may have no room for that
        x = torch.ones(8, 8, 8, 8, device="cuda", requires_grad=True)
        torch.conv2d(x @ x, x).sum().backward()
    return Device(chip, total, free, _context(), torch.cuda.get_allocator_backend())


def _context() -> int | None:
    sample = gpu_meter.sample(torch.cuda.current_device())
    return (sample and sample.nvml_process_bytes and sample.nvml_process_bytes - sample.reserved_bytes) or None


class CudaRecorder:
    """Notes how many allocations and frees had happened at each landmark, and matches them to the history later."""

    def __init__(self, settings: Settings) -> None:
        total = torch.cuda.mem_get_info()[1]
        if settings.capacity is not None and settings.context < settings.capacity < total:
            torch.cuda.set_per_process_memory_fraction((settings.capacity - settings.context) / total)
        self.trace = Trace(phases=[Phase(0, 0, "set-up")])
        self._landmarks: dict[int, list[tuple[Any, ...]]] = {}
        self._uncounted = self._count()
        torch.cuda.memory._record_memory_history(context="alloc", stacks="python")

    def measurement(self) -> Measurement:
        torch.cuda.synchronize()
        sample = gpu_meter.sample(torch.cuda.current_device())
        assert sample is not None
        peaks = sample.peak_allocated_bytes, sample.peak_reserved_bytes
        return Measurement(torch.cuda.get_device_name(), self._close(), *peaks, _context())

    def resized(self, batch: Any, size: int, dim: int) -> Any:
        return resized(batch, size, dim)

    def begin_update(self) -> None:
        """Only the tracer treats the optimizer's step differently."""

    end_update = begin_update

    def begin(self, step: int, stage: Stage) -> None:
        self._note("phase", step, stage)

    def running(self, module: str | None) -> None:
        self._note("module", module)

    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None:
        dense = ((tensor, module) for tensor, module in tensors if tensor.is_cuda and not tensor.is_sparse)
        self._note("label", kind, [(tensor.untyped_storage().data_ptr(), module) for tensor, module in dense])

    def returned(self, tensors: Iterable[Tensor]) -> None:
        self._note("output", [t.untyped_storage().data_ptr() for t in tensors if t.is_cuda and not t.is_sparse])

    def _close(self) -> Trace:
        self._note("end")
        torch._C._cuda_clearCublasWorkspaces()  # type: ignore[attr-defined, unused-ignore]
        history = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
        history.append({"action": "end"})  # so that the last landmarks are reached
        trace, module, ended, count = self.trace, None, False, 0
        alive: dict[int, int] = {}
        for entry in history:
            for what, *details in self._landmarks.pop(count, ()):
                if what == "phase":
                    trace.phases.append(Phase(len(trace.events), *details))
                elif what == "module":
                    module = details[0]
                elif what == "label":
                    for allocation, owner in ((alive[at], owner) for at, owner in details[1] if at in alive):
                        trace.allocations[allocation] = Allocation(
                            trace.allocations[allocation].size, owner, None, details[0]
                        )
                elif what == "output":
                    for address in alive.keys() & details[0]:
                        trace.allocations[alive[address]].is_output = True
                else:
                    ended = True
            count += entry["action"] in ("alloc", "free_completed")
            if entry["action"] == "alloc":
                alive[entry["addr"]] = len(trace.allocations)
                trace.events.append(len(trace.allocations))
                stack = ((frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ()))
                trace.allocations.append(Allocation(entry["size"], module, innermost_site(stack)))
            elif entry["action"] == "free_completed" and entry["addr"] in alive:
                freed = alive.pop(entry["addr"])
                if ended:  # only cuBLAS's workspaces are freed after the end
                    trace.allocations[freed] = Allocation(entry["size"], kind="temporaries")
                else:
                    trace.events.append(~freed)
            elif entry["action"] in ("segment_free", "segment_unmap") and trace.events[-1:] != [None]:
                trace.events.append(None)
        return trace

    def _note(self, *landmark: Any) -> None:
        self._landmarks.setdefault(self._count() - self._uncounted, []).append(landmark)

    @staticmethod
    def _count() -> int:
        active = torch.cuda.memory_stats_as_nested_dict()["active"]["all"]
        return active["allocated"] + active["freed"]
