"""Measures one process's memory: with cheap counters between steps, and line by line in a few steps.

The lines show memory that no Python object holds. If CUDA runs out of memory, a snapshot is saved.
"""

import ctypes
import multiprocessing.util
import os
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from trainkit.host_memory.observe import objects
from trainkit.host_memory.records import Gauge, TracedLine
from trainkit.inject import journal
from trainkit.inject.frames import is_user_file, label_of
from trainkit.run import samples

_MOST_CUDA_EVENTS = 10_000  # the history is in host memory, and a longer one would itself look like a leak
TRACED_STEPS = 8
_MOST_EVENTS_PER_STEP = 3_000
_MOST_SECONDS_PER_STEP = 0.05  # of a real job's time
_Line = tuple[str, int, str]
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split()]


@cache
def _mallinfo() -> Callable[[], _Mallinfo] | None:
    """glibc's `mallinfo2`, if it exists and tensors come from glibc rather than jemalloc or mimalloc."""
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if samples.has_pss() else None
    if function is None:
        return None
    function.restype = _Mallinfo
    before = function()
    tensor = torch.empty(1 << 16, dtype=torch.uint8, device="cpu")
    after = function()
    taken = after.uordblks + after.hblkhd - before.uordblks - before.hblkhd
    return function if taken >= tensor.numel() // 2 else None


def _heap() -> tuple[int, int] | tuple[None, None]:
    """The bytes of the heap that are in use, and the size of the whole heap."""
    if (mallinfo := _mallinfo()) is None:
        return None, None
    info = mallinfo()
    return info.uordblks + info.hblkhd, info.arena + info.hblkhd


def _resident_bytes() -> int:
    """The job's environment needs psutil only on a system that has no /proc."""
    return samples.anonymous_bytes() if sys.platform == "linux" else import_module("psutil").Process().memory_info().rss


def private_bytes() -> int | None:
    """Anonymous memory that a worker shares with no other process. It costs about 10 ms per GB."""
    return samples.private_bytes(samples.read_rollup(os.getpid())) if get_worker_info() and samples.has_pss() else None


def _pinned_bytes() -> int | None:
    """The size of PyTorch's pool of pinned memory. Older versions do not report it."""
    stats: dict[str, int] = getattr(torch.cuda, "host_memory_stats", dict)()
    return stats.get("reserved_bytes.current", stats.get("allocated_bytes.current"))


def read_gauge(step: int) -> Gauge:
    heap_bytes, heap_total_bytes = _heap()
    allocated = reserved = total = pinned = None
    was_sent_to_cpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("-1")  # its GPUs are then simulated
    if torch.cuda.is_initialized() and not was_sent_to_cpu:  # a forked worker has not initialised it
        stats = [torch.cuda.memory_stats_as_nested_dict(device) for device in range(torch.cuda.device_count())]
        allocated, reserved = (
            sum(s[key]["all"]["current"] for s in stats) for key in ("allocated_bytes", "reserved_bytes")
        )
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        pinned = _pinned_bytes()
    return Gauge(
        step=step,
        time=time.time(),
        resident_bytes=_resident_bytes(),
        heap_bytes=heap_bytes,
        heap_total_bytes=heap_total_bytes,
        python_blocks=sys.getallocatedblocks(),
        descriptors=len(os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else None,
        cuda_allocated_bytes=allocated,
        cuda_reserved_bytes=reserved,
        cuda_total_bytes=total,
        pinned_bytes=pinned,
    )


def keep_if_memory_runs_out() -> None:
    torch.cuda._lazy_call(_record)


def _record() -> None:
    try:
        torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=_MOST_CUDA_EVENTS)
    except Exception:  # another allocator, or a platform without stacks
        journal.note("PyTorch cannot record CUDA allocations here, so there is no snapshot if memory runs out.")
    else:
        # Save at exit, since a job may catch many such errors. Unlike atexit, this also runs in a child process.
        multiprocessing.util.Finalize(None, _dump, exitpriority=100)


def _dump() -> None:
    with suppress(Exception):
        if any(torch.cuda.memory_stats(device).get("num_ooms") for device in range(torch.cuda.device_count())):
            path = os.path.join(os.environ["TRAINKIT_JOB"], f"{os.getpid()}.snapshot")
            torch.cuda.memory._dump_snapshot(path)
            journal.tell("snapshot", path)


class LineTracer(TorchFunctionMode):
    """Adds up how much each line of the user's code changes the heap, and records the tensor shapes that it makes.

    The function mode is used only in a trial, because it turns off some of torch's fast paths.
    """

    def __init__(self, first_step: int, is_trial: bool) -> None:
        super().__init__()
        self._steps = range(first_step, first_step + TRACED_STEPS)
        self._is_trial = is_trial
        self._kept: Counter[_Line] = Counter()
        self._touched: Counter[_Line] = Counter()
        self._shapes: defaultdict[tuple[_Line, int], set[tuple[int, ...]]] = defaultdict(set)
        self._calls: Counter[_Line] = Counter()
        self._lines: list[_Line] = []  # the user's stack
        self._known: set[int] = set()
        self._heap = self._resident = self._events = 0
        self._seconds = 0.0
        self._is_on = False

    @property
    def files(self) -> set[str]:
        return {file for file, _, _ in self._kept}

    def call(self, step: int, function: Callable[..., Any], *args: Any) -> Any:
        self.resume(step, None)
        try:
            return function(*args)
        finally:
            self.pause()

    def resume(self, step: int, frame: FrameType | None) -> None:
        """Start tracing, also in the running functions of `frame`. In a real job, a debugger is left undisturbed."""
        if step not in self._steps or (sys.gettrace() and not self._is_trial):
            return
        running = [found for found, _ in traceback.walk_stack(frame)] if frame else []
        running = [found for found in reversed(running) if is_user_file(found.f_code.co_filename)]
        self._lines, self._events, self._seconds, self._is_on = [], 0, 0.0, True
        for each in running:
            self._measure_line(each, None)
            each.f_trace = self._follow
        self._lines = [_line_of(each) for each in running]
        if self._is_trial:
            self.__enter__()
        sys.settrace(self._enter)

    def pause(self) -> None:
        if self._is_on:
            self._is_on = False
            sys.settrace(None)
            if torch.overrides._get_current_function_mode() is self:
                self.__exit__(None, None, None)
            for frame, _ in traceback.walk_stack(sys._getframe()):
                frame.f_trace = None

    def finish_step(self, step: int) -> list[TracedLine]:
        """Return the results after the last traced step, and an empty list after any other."""
        self._calls.clear()
        return [self._summary(line) for line in self._kept] if step == self._steps.stop else []

    def _summary(self, line: _Line) -> TracedLine:
        shapes = max((len(seen) for (at, _), seen in self._shapes.items() if at == line), default=0)
        kept, touched = self._kept[line] / TRACED_STEPS, self._touched[line] / TRACED_STEPS
        return TracedLine(label_of(line[0]), line[1], line[2], kept, touched, shapes)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self._note_shape(result)
        return result

    def _note_shape(self, value: Any) -> None:
        if self._lines and type(value) is torch.Tensor and not value.is_nested:
            # One line of a model makes many shapes, so each call is compared with the same call in other steps.
            self._calls[self._lines[-1]] += 1
            self._shapes[self._lines[-1], self._calls[self._lines[-1]]].add(tuple(value.shape))

    def _is_over_budget(self) -> bool:
        return self._events > _MOST_EVENTS_PER_STEP or (self._seconds > _MOST_SECONDS_PER_STEP and not self._is_trial)

    def _enter(self, frame: FrameType, event: str, value: Any) -> Any:
        if self._is_over_budget() or not is_user_file(frame.f_code.co_filename):
            return None
        self._measure_line(frame, None)
        self._lines.append(_line_of(frame))
        return self._follow

    def _follow(self, frame: FrameType, event: str, value: Any) -> Any:
        if self._lines and event == "return":
            self._measure_line(frame, value)
            self._lines.pop()
        elif self._lines and event == "line" and not self._is_over_budget():
            self._measure_line(frame, None)
            self._lines[-1] = _line_of(frame)
        return self._follow

    def _measure_line(self, frame: FrameType, returned: Any) -> None:
        started = time.thread_time()
        self._events += 1
        with suppress(Exception):  # an error here would be raised in the user's code
            heap, resident = _heap_bytes(), _resident_bytes()
            found = [(value, buffer) for value in (*frame.f_locals.values(), returned) if (buffer := _buffer(value))]
            buffers = dict(buffer for _, buffer in found)
            if self._lines:
                in_variables = sum(size for address, size in buffers.items() if address not in self._known)
                self._kept[self._lines[-1]] += heap - self._heap - in_variables
                self._touched[self._lines[-1]] += resident - self._resident
                for value, (address, _) in found:
                    if address not in self._known and not torch._C._len_torch_function_stack():
                        self._note_shape(value)
            self._known, self._resident = set(buffers), resident
            self._heap = _heap_bytes()
        self._seconds += time.thread_time() - started


def _line_of(frame: FrameType) -> _Line:
    code = frame.f_code
    return code.co_filename, frame.f_lineno, getattr(code, "co_qualname", code.co_name)


def _heap_bytes() -> int:
    return _heap()[0] or _resident_bytes()


def _buffer(value: Any) -> tuple[int, int] | None:
    if type(value) in (bytes, bytearray):
        return id(value), len(value)
    buffer = objects.buffer_of(value)
    return (buffer.address, buffer.bytes) if buffer else None
