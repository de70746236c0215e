"""Records each GPU allocation with its phase, module and line: from the tracer, or from a real GPU's history."""

import gc
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from trainkit.gpu_memory.fit.records import Device, Measurement, Settings
from trainkit.inject.frames import Frame, is_model_code, site_at, stack
from trainkit.inject.tensors import tensors_in
from trainkit.inject.tracing.records import Allocation, Chip, Kind, Phase, Stage, Trace
from trainkit.inject.tracing.tracer import Tracer
from trainkit.run import gpu_meter


class DeviceRecorder(Protocol):
    """Whatever is recording the GPU's memory."""

    trace: Trace

    def begin(self, step: int, stage: Stage) -> None: ...
    def updating(self, is_updating: bool) -> None: ...
    def running(self, module: str | None) -> None: ...
    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None: ...
    def returned(self, tensors: Iterable[Tensor]) -> None: ...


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

    def updating(self, is_updating: bool) -> None:
        self.tracer.updating = is_updating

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
    return next((site_at(file, line, function) for file, line, function in lines if is_model_code(file)), None)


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
    """PyTorch's history is read only at the end. So each change to the trace waits for its place in that history."""

    def __init__(self, settings: Settings) -> None:
        total = torch.cuda.mem_get_info()[1]
        if settings.capacity is not None and settings.context < settings.capacity < total:
            torch.cuda.set_per_process_memory_fraction((settings.capacity - settings.context) / total)
        self.trace = Trace(phases=[Phase(0, 0, "set-up")])
        self.module: str | None = None
        self._alive: dict[int, int] = {}  # the numbers of the allocations, by address
        self._waiting: dict[int, list[Callable[[], None]]] = defaultdict(list)  # by the number of events before them
        self._uncounted = _events_so_far()
        torch.cuda.memory._record_memory_history(context="alloc", stacks="python")

    def begin(self, step: int, stage: Stage) -> None:
        self._later(lambda: self.trace.phases.append(Phase(len(self.trace.events), step, stage)))

    def updating(self, is_updating: bool) -> None:
        """Only the tracer treats the optimizer's step differently."""

    def running(self, module: str | None) -> None:
        self._later(lambda: setattr(self, "module", module))

    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None:
        self._change([(tensor, {"module": module, "site": None, "kind": kind}) for tensor, module in tensors])

    def returned(self, tensors: Iterable[Tensor]) -> None:
        self._change([(tensor, {"is_output": True}) for tensor in tensors])

    def measurement(self) -> Measurement:
        torch.cuda.synchronize()
        sample = gpu_meter.sample(torch.cuda.current_device())
        assert sample is not None
        self._read_history()
        peaks = sample.peak_allocated_bytes, sample.peak_reserved_bytes
        return Measurement(torch.cuda.get_device_name(), self.trace, *peaks, _context())

    def _later(self, change: Callable[[], None]) -> None:
        self._waiting[_events_so_far() - self._uncounted].append(change)

    def _change(self, changes: list[tuple[Tensor, dict[str, Any]]]) -> None:
        by_address = {t.untyped_storage().data_ptr(): fields for t, fields in changes if t.is_cuda and not t.is_sparse}

        def change() -> None:
            for address in by_address.keys() & self._alive:
                number = self._alive[address]
                self.trace.allocations[number] = replace(self.trace.allocations[number], **by_address[address])

        self._later(change)

    def _read_history(self) -> None:
        end = _events_so_far() - self._uncounted
        torch._C._cuda_clearCublasWorkspaces()  # type: ignore[attr-defined, unused-ignore]
        history = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
        history.append({"action": "end"})  # so that the last changes are made
        trace, count = self.trace, 0
        for entry in history:
            for change in self._waiting.pop(count, ()):
                change()
            count += entry["action"] in ("alloc", "free_completed")
            if entry["action"] == "alloc":
                self._alive[entry["addr"]] = len(trace.allocations)
                trace.events.append(len(trace.allocations))
                lines = ((frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ()))
                trace.allocations.append(Allocation(entry["size"], self.module, innermost_site(lines)))
            elif entry["action"] == "free_completed" and entry["addr"] in self._alive:
                freed = self._alive.pop(entry["addr"])
                if count > end:  # one of cuBLAS's workspaces
                    trace.allocations[freed] = Allocation(entry["size"], kind="temporaries")
                else:
                    trace.events.append(~freed)
            elif entry["action"] in ("segment_free", "segment_unmap") and trace.events[-1:] != [None]:
                trace.events.append(None)


def _events_so_far() -> int:
    active = torch.cuda.memory_stats_as_nested_dict()["active"]["all"]
    return active["allocated"] + active["freed"]
