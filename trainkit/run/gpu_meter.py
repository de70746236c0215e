"""GPU memory as torch counts it and as the driver does. NVML's quirks stay in this file."""

import ctypes
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainkit.run.samples import CudaSample

_ASKING_SECONDS = 120
_ASK_TORCH = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
print(json.dumps([[card.name, card.total_memory] for card in cards]))
"""


@dataclass(frozen=True)
class Card:
    name: str
    total_bytes: int
    used_bytes: int | None
    process_bytes: dict[int, int | None]  # in a container the ids may be the host's; Windows gives None


def cards() -> list[Card]:
    """This machine's GPUs. Where NVML is refused, as in MIG containers and on ROCm, torch is asked."""
    found = nvml_cards()
    return found if found or not _may_have_unlisted_cards() else _cards_by_torch()


def _may_have_unlisted_cards() -> bool:
    """Asking torch takes seconds, so not if it is built for the CPU, or for CUDA on a machine with no driver."""
    spec = find_spec("torch")
    with suppress(OSError):
        version = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
        platforms = re.findall(r"^(cuda|hip)\b.*= ['\"]", version, re.MULTILINE)  # cuda: Optional[str] = '13.0'
        return "hip" in platforms or ("cuda" in platforms and _has_driver())
    return False


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    except OSError:
        return False


@cache
def _cards_by_torch() -> list[Card]:
    """In a process of its own, since it starts CUDA."""
    with suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        done = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, timeout=_ASKING_SECONDS)
        return [Card(name, total, None, {}) for name, total in json.loads(done.stdout.splitlines()[-1])]
    return []


def nvml_cards() -> list[Card]:
    """The GPUs that NVML sees, whatever CUDA_VISIBLE_DEVICES says. It creates no CUDA context."""
    nvml = _nvml(os.getpid())
    if nvml is None:
        return []
    found = []
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # a GPU that we may not query, or one split by MIG
                found.append(_read_card(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
    return found


def sample(index: int | None = None) -> CudaSample | None:
    """This process's use of a device, by default the one where it holds most. None until it has used CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    indices = range(torch.cuda.device_count()) if index is None else [index]
    all_stats = {i: torch.cuda.memory_stats_as_nested_dict(i) for i in indices}
    index = max(all_stats, key=lambda i: all_stats[i]["reserved_bytes"]["all"]["peak"])
    allocated, reserved = (all_stats[index][kind]["all"] for kind in ("allocated_bytes", "reserved_bytes"))
    card = _card_with(getattr(torch.cuda.get_device_properties(index), "uuid", None))
    return CudaSample(
        time=time.time(),
        allocated_bytes=allocated["current"],
        reserved_bytes=reserved["current"],
        peak_allocated_bytes=allocated["peak"],
        peak_reserved_bytes=reserved["peak"],
        nvml_process_bytes=card.process_bytes.get(os.getpid()) if card else None,
        nvml_device_bytes=card.used_bytes if card else None,
    )


def _card_with(uuid: object) -> Card | None:
    """CUDA and NVML number GPUs differently, so only the UUID identifies one."""
    nvml = _nvml(os.getpid())
    if nvml is None:
        return None
    with suppress(nvml.NVMLError):
        if uuid is not None:
            return _read_card(nvml, nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
        if nvml.nvmlDeviceGetCount() == 1:  # older torch gives no UUID
            return _read_card(nvml, nvml.nvmlDeviceGetHandleByIndex(0))
    return None


@cache
def _nvml(pid: int) -> Any:
    """NVML, initialised once in each process, or None without a driver."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _read_card(nvml: Any, handle: Any) -> Card:
    try:  # version 2 leaves out what the driver keeps for itself, as nvidia-smi does
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except (nvml.NVMLError, AttributeError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    processes = {}
    with suppress(nvml.NVMLError):
        processes = {p.pid: p.usedGpuMemory for p in nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    return Card(os.fsdecode(nvml.nvmlDeviceGetName(handle)), memory.total, memory.used, processes)
