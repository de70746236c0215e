"""Reads the memory counters that are cheap enough to read between steps, and saves a snapshot if CUDA runs out."""

import ctypes
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module

import torch
from torch.utils.data import get_worker_info

from trainkit.host_memory.records import Gauge
from trainkit.inject import journal
from trainkit.run import samples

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


def heap() -> tuple[int, int] | tuple[None, None]:
    """The bytes of the heap that are in use, and the size of the whole heap."""
    if (mallinfo := _mallinfo()) is None:
        return None, None
    info = mallinfo()
    return info.uordblks + info.hblkhd, info.arena + info.hblkhd


def resident_bytes() -> int:
    """The job's environment needs psutil only on a system that has no /proc."""
    return samples.anonymous_bytes() if sys.platform == "linux" else import_module("psutil").Process().memory_info().rss


def private_bytes() -> int | None:
    """Anonymous memory that a worker shares with no other process. It costs about 10 ms per GB."""
    return samples.private_bytes(samples.read_rollup(os.getpid())) if get_worker_info() and samples.has_pss() else None


def _pinned_bytes() -> int | None:
    """The size of PyTorch's pool of pinned memory. Older versions do not report it."""
    stats: dict[str, int] = getattr(torch.cuda, "host_memory_stats", dict)()
    return stats.get("reserved_bytes.current", stats.get("allocated_bytes.current"))


def read(step: int) -> Gauge:
    heap_bytes, heap_total_bytes = heap()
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
        resident_bytes=resident_bytes(),
        heap_bytes=heap_bytes,
        heap_total_bytes=heap_total_bytes,
        python_blocks=sys.getallocatedblocks(),
        descriptors=len(os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else None,
        cuda_allocated_bytes=allocated,
        cuda_reserved_bytes=reserved,
        cuda_total_bytes=total,
        pinned_bytes=pinned,
    )


MOST_EVENTS = 10_000  # the history is in host memory, and a longer one would itself look like a leak


def keep_if_memory_runs_out() -> None:
    torch.cuda._lazy_call(_record)


def _record() -> None:
    try:
        torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=MOST_EVENTS)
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
