"""The `gpu` that lesson 3's workloads allocate on: PyTorch's allocator where there is CUDA, and the model elsewhere."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.gpu_memory.allocator import Allocator
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT
from trainkit.gpu_memory.replay.layout import read_segments
from trainkit.gpu_memory.segments import Piece, Segment
from trainkit.gpu_memory.settings import parse_conf
from trainkit.run import gpu_meter

_DIVISORS = (1, 2, 4, 8)  # any smaller, and sizes reach those that the allocator treats differently
_SHARE_OF_FREE_MEMORY = 0.5  # other people's jobs may be on the GPU


@dataclass(frozen=True)
class Reading:
    allocated: int
    reserved: int
    smi: int | None  # the figure that nvidia-smi shows for this process


@dataclass
class Observation:
    """What happened to a workload. `device` is None if it was modelled."""

    device: str | None
    card: int  # after dividing, like every size
    divisor: int = 1  # by which sizes were divided to fit a smaller GPU
    highs: list[Reading] = field(default_factory=list)  # one for each step
    between_steps: list[int] = field(default_factory=list)  # allocated
    driver_calls: int = 0
    failed_request: int | None = None  # the last one
    failed_names: list[str] = field(default_factory=list)
    out_of_memory: bool = False  # a failed request ended the workload
    shown: Reading = Reading(0, 0, None)  # with `segments`: at the peak, at a failure, or when asked for
    segments: list[Segment] = field(default_factory=list)


class OutOfRoom(MemoryError):
    pass


class ModelledTensor:
    """Holds a block of the model for as long as something refers to it."""


class ModelledGpu:
    name, divisor = None, 1

    def __init__(self, conf: str, card: int) -> None:
        self._allocator = Allocator(conf, card, context=ASSUMED_CONTEXT)
        self.empty_cache, self.segments = self._allocator.empty_cache, self._allocator.segments

    def allocate(self, nbytes: int, name: str) -> object:
        tensor = ModelledTensor()
        weakref.finalize(tensor, self._allocator.free, self._allocator.malloc(nbytes, label=name)).atexit = False
        return tensor

    def read(self) -> Reading:
        return Reading(self._allocator.allocated, self._allocator.reserved, self._allocator.reserved + ASSUMED_CONTEXT)


class Cuda:
    """PyTorch's allocator, limited to the lesson's GPU size so that it behaves the same on any GPU."""

    def __init__(self, torch: Any, card: int, divisor: int) -> None:
        self._torch, self.divisor = torch, divisor
        self._names: dict[int, str] = {}
        self.name, self.empty_cache = torch.cuda.get_device_name(), torch.cuda.empty_cache
        room = max(card - ASSUMED_CONTEXT, 0) // divisor
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])

    def allocate(self, nbytes: int, name: str) -> object:
        try:
            tensor = self._torch.empty(nbytes, dtype=self._torch.uint8, device="cuda")
        except self._torch.cuda.OutOfMemoryError:
            raise MemoryError from None
        self._names[tensor.data_ptr()] = name
        return tensor

    def read(self) -> Reading:
        sample = gpu_meter.sample(self._torch.cuda.current_device())
        assert sample is not None
        return Reading(sample.allocated_bytes, sample.reserved_bytes, sample.nvml_process_bytes)

    def segments(self) -> list[Segment]:
        return [
            replace(segment, pieces=tuple(map(self._named, segment.pieces)))
            for segment in read_segments(self._torch.cuda.memory_snapshot())
        ]

    def _named(self, piece: Piece) -> Piece:
        return replace(piece, label=self._names.get(piece.address, "")) if piece.state == "used" else piece


class LessonGpu:
    """What a workload is given."""

    def __init__(self, backend: ModelledGpu | Cuda, card: int) -> None:
        self._backend = backend
        self._seen = Observation(backend.name, card // backend.divisor, backend.divisor)
        self._last = self._high = backend.read()

    def empty(self, *shape: int, name: str = "") -> object:
        """Like `torch.empty(shape, device="cuda")`: float32, and freed when the last reference to it goes."""
        nbytes = 4 * math.prod(shape) // self._backend.divisor
        try:
            tensor = self._backend.allocate(nbytes, name)
        except MemoryError:
            self._seen.failed_request = nbytes
            self._seen.failed_names.append(name)
            self.show()
            raise OutOfRoom from None
        if self._read().allocated >= self._seen.shown.allocated:
            self.show()
        return tensor

    def empty_cache(self) -> None:
        """`torch.cuda.empty_cache()`."""
        self._backend.empty_cache()
        self._read()

    def end_step(self) -> None:
        """Add a point to the curves."""
        self._seen.between_steps.append(self._read().allocated)
        self._seen.highs.append(self._high)
        self._high = self._last

    def show(self) -> None:
        """Draw the segment map as it is now."""
        self._seen.shown, self._seen.segments = self._read(), self._backend.segments()

    def _read(self) -> Reading:
        now, high = self._backend.read(), self._high
        self._seen.driver_calls += now.reserved != self._last.reserved
        smi = None if now.smi is None else max(now.smi, high.smi or 0)
        self._last, self._high = now, Reading(max(now.allocated, high.allocated), max(now.reserved, high.reserved), smi)
        return now

    def _observe(self, workload: Callable[["LessonGpu"], object]) -> Observation:
        try:
            workload(self)
        except OutOfRoom:
            self._seen.out_of_memory = True
            self._seen.highs.append(self._high)
        if not self._seen.highs:
            self.end_step()
        return self._seen


def observe_model(workload: Callable[[LessonGpu], object], conf: str, card: int) -> Observation:
    return LessonGpu(ModelledGpu(conf, card), card)._observe(workload)


def observe_in_rank(shipped: dict[str, Any], conf: str, card: int) -> Observation:
    """Runs in a child process, which was started with `conf` in its environment."""
    import torch

    divisor = _divisor_for(torch, conf, card) if torch.cuda.is_available() else None
    if divisor is None:
        return observe_model(shipped["workload"], conf, card)
    return LessonGpu(Cuda(torch, card, divisor), card)._observe(shipped["workload"])


def _divisor_for(torch: Any, conf: str, card: int) -> int | None:
    """By how much to shrink the lesson for this GPU, or None if it cannot run there."""
    try:
        trial = torch.empty(1, device="cuda")
        is_expandable = any(segment.get("is_expandable") for segment in torch.cuda.memory_snapshot())
        del trial
        torch.cuda.empty_cache()
    except RuntimeError:  # the GPU is busy, or its driver refuses expandable segments
        return None
    if parse_conf(conf).expandable and not is_expandable:  # Windows only warns, and ignores the option
        return None
    ours = torch.cuda.mem_get_info()[0] * _SHARE_OF_FREE_MEMORY
    return next((divisor for divisor in _DIVISORS if (card - ASSUMED_CONTEXT) // divisor <= ours), None)
