"""A process's own memory counters: the ones cheap enough to read between steps."""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from functools import cache

import psutil
import torch

from trainkit.meters import host
from trainkit.observers.heap.records import Gauge

_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split()]


@cache
def _mallinfo() -> Callable[[], _Mallinfo] | None:
    """glibc's `mallinfo2`, if it exists and tensors come from glibc rather than jemalloc or mimalloc."""
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if host.has_pss() else None
    if function is None:
        return None
    function.restype = _Mallinfo
    before = function()
    tensor = torch.empty(1 << 16, dtype=torch.uint8, device="cpu")
    after = function()
    taken = after.uordblks + after.hblkhd - before.uordblks - before.hblkhd
    return function if taken >= tensor.numel() // 2 else None


def heap() -> tuple[int, int] | tuple[None, None]:
    """Bytes that malloc has handed out, and bytes that it has taken from the system."""
    if (mallinfo := _mallinfo()) is None:
        return None, None
    info = mallinfo()
    return info.uordblks + info.hblkhd, info.arena + info.hblkhd


@cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def resident_bytes() -> int:
    memory = _process(os.getpid()).memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def private_bytes() -> int | None:
    """Anonymous memory that this process shares with no other. It costs about 10 ms per GB."""
    return host.private_bytes(host.read_rollup(os.getpid())) if host.has_pss() else None


def read(step: int) -> Gauge:
    heap_bytes, heap_total_bytes = heap()
    allocated = reserved = total = None
    if torch.cuda.is_initialized():  # False in a forked worker
        stats = [torch.cuda.memory_stats_as_nested_dict(device) for device in range(torch.cuda.device_count())]
        allocated, reserved = (
            sum(s[key]["all"]["current"] for s in stats) for key in ("allocated_bytes", "reserved_bytes")
        )
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return Gauge(
        step=step,
        time=time.time(),
        resident_bytes=resident_bytes(),
        heap_bytes=heap_bytes,
        heap_total_bytes=heap_total_bytes,
        python_blocks=sys.getallocatedblocks(),
        descriptors=_process(os.getpid()).num_fds() if psutil.POSIX else None,
        cuda_allocated_bytes=allocated,
        cuda_reserved_bytes=reserved,
        cuda_total_bytes=total,
    )
