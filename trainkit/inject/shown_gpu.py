"""What `torch.cuda` and `torch.accelerator` answer where a job is shown a GPU that is not there."""

import sys
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._device import _device_constructors

from trainkit.inject.patches import Patcher
from trainkit.inject.tracing.records import Chip

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
TYPED_TENSORS = [f"{kind}Tensor" for kind in _KINDS]
# The functions of `torch` and the methods of a tensor that make one on a `device`.
FACTORIES = {function.__name__ for function in _device_constructors()} | {"normal"}
FACTORIES |= {f"{kind}_like" for kind in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")}
FACTORIES |= {"hann_window", "hamming_window", "tril_indices", "triu_indices"}
NEW_TENSOR_METHODS = [f"new_{kind}" for kind in ("empty", "full", "ones", "tensor", "zeros")]
_KERNEL_LIBRARIES = ("bitsandbytes", "triton", "deepspeed", "xformers", "apex", "flash_attn", "torchao", "kernels")
_SET_TO_THE_CPU = (
    *("torch", "torchvision", "torchmetrics", "transformers", "accelerate", "peft", "trainkit"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
)
_DO_NOTHING = (
    *("init", "set_device", "set_device_index", "set_device_idx", "synchronize", "ipc_collect"),
    *("set_rng_state", "set_rng_state_all", "manual_seed", "manual_seed_all", "seed", "seed_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction"),
)
_ZERO = (
    *("current_device", "current_device_index", "initial_seed"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)


def answers(name: str, chip: Chip, memory: int) -> dict[str, Any]:
    """By the function's name. Whether there is a GPU, and how many, is left to the caller."""
    properties = SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=chip.capability[0],
        minor=chip.capability[1],
        multi_processor_count=chip.multiprocessors,
        total_memory=memory,
        memory_clock_rate=1_593_000,
        memory_bus_width=5120,
        is_integrated=False,
    )
    return {
        **dict.fromkeys(_DO_NOTHING),
        **dict.fromkeys(_ZERO, 0),
        "get_device_name": name,
        "get_device_capability": chip.capability,
        "get_device_properties": properties,
        "mem_get_info": (memory, memory),
        "memory_summary": "",
        "memory_stats": defaultdict(int),
        "get_rng_state": torch.zeros(0, dtype=torch.uint8),
        "get_rng_state_all": [],
    }


def replace_gpu_tools(patcher: Patcher) -> None:
    """The markers for profilers and the memory recorder do nothing, and `data_parallel` uses one device."""

    def data_parallel(module: Any, inputs: Any, *_: Any, module_kwargs: Any = None, **__: Any) -> Any:
        return module(*(inputs if isinstance(inputs, tuple) else (inputs,)), **module_kwargs or {})

    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patcher.replace(torch.cuda.nvtx, name, lambda *_, **__: 0)
    for name in ("_record_memory_history", "_dump_snapshot"):
        patcher.replace(torch.cuda.memory, name, lambda *_, **__: None)
    patcher.replace(torch.nn.parallel, "data_parallel", data_parallel)


def cpu_type(kind: Any) -> str | None:
    """For a type such as `torch.cuda.FloatTensor`, or its name, the name of the CPU's type. Otherwise None."""
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    return name.replace("torch.cuda.", "torch.") if name.startswith("torch.cuda.") else None


def is_shown_to(module: str, on_cpu: bool) -> bool:
    """Whether code in `module` is told that there is a GPU. The user's code and installed libraries are told alike.

    A library of GPU kernels is not told while it loads, since it would open the driver. Where the job really runs
    `on_cpu`, those libraries are never told, and neither are torch and the frameworks that trainkit sets to the CPU.
    """
    package = module.partition(".")[0]
    is_loading = getattr(getattr(sys.modules.get(package), "__spec__", None), "_initializing", False)
    return not (package in _KERNEL_LIBRARIES and (on_cpu or is_loading)) and not (on_cpu and package in _SET_TO_THE_CPU)
