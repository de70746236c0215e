"""Records the steps on a real CUDA device, from its allocator's own history."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainkit.gpu_memory.fit.observe.batches import resized
from trainkit.gpu_memory.fit.observe.recorder import innermost_site
from trainkit.gpu_memory.fit.records import Device, Measurement, Settings
from trainkit.inject.tracing.records import Allocation, Chip, Kind, Phase, Stage, Trace
from trainkit.run import gpu_meter as cuda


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
    sample = cuda.sample(torch.cuda.current_device())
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
        sample = cuda.sample(torch.cuda.current_device())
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
