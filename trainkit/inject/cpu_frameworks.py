"""The settings by which Trainer, Accelerate, Lightning and FSDP are told to use the CPU."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainkit.inject import journal
from trainkit.inject.patches import Patcher

_LIGHTNING_CLASSES = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
}


def run_on_cpu(patcher: Patcher, gpus: int) -> None:
    """`gpus` is how many processes stand for "all GPUs"."""
    os.environ["ACCELERATE_USE_CPU"] = "true"
    patcher.wrap_method("transformers.training_args", "TrainingArguments", "__post_init__", _training_arguments)
    run_fsdp_on_cpu(patcher)
    for module, owner in _LIGHTNING_CLASSES.items():
        patcher.wrap_method(module, owner, "__init__", partial(_lightning, gpus))


def run_fsdp_on_cpu(patcher: Patcher) -> None:
    patcher.wrap_method("torch.distributed.fsdp", "FullyShardedDataParallel", "__init__", _fsdp)


def run_on_cpu_when_asked(patcher: Patcher, on_request: Callable[[], None]) -> None:
    """Only Lightning can be told to use a GPU. Trainer and Accelerate choose their own device, and are left alone."""

    def lightning(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if kwargs.get("accelerator") not in ("gpu", "cuda"):
            return init(*args, **kwargs)
        on_request()
        _lightning(0, init, *args, **kwargs)

    for module, owner in _LIGHTNING_CLASSES.items():
        patcher.wrap_method(module, owner, "__init__", lightning)


def _training_arguments(post_init: Callable[..., None], arguments: Any) -> None:
    if arguments.use_cpu:
        return post_init(arguments)
    if arguments.fp16 or arguments.bf16:
        journal.note("Trainer's mixed precision was turned off on the CPU.")
    arguments.use_cpu, arguments.fp16, arguments.bf16, arguments.tf32 = True, False, False, None
    arguments.ddp_backend = arguments.ddp_backend and "gloo"
    post_init(arguments)


def _fsdp(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    init(*args, **kwargs | {"device_id": torch.device("cpu")})


def _lightning(gpus: int, init: Callable[..., None], connector: Any, *args: Any, **kwargs: Any) -> None:
    devices = kwargs.get("devices", "auto")
    if isinstance(devices, str) and devices != "auto":
        devices = devices.strip(",").split(",") if "," in devices else int(devices)
    count = devices if isinstance(devices, int) else -1 if devices == "auto" else len(devices)
    if "LOCAL_WORLD_SIZE" in os.environ:  # its ranks have been started for it
        kwargs["devices"] = count = int(os.environ["LOCAL_WORLD_SIZE"])
    if kwargs.get("accelerator") != "cpu":
        journal.note("Lightning was told to use the CPU.")
        kwargs |= {"accelerator": "cpu", "devices": count if count > 0 else max(gpus, 1)}
        if "mixed" in str(kwargs.get("precision")) or kwargs.get("precision") in (16, "16", "bf16"):
            kwargs["precision"] = "32-true"
    init(connector, *args, **kwargs)
