"""Lets code that was written for GPUs run on the CPU, including Trainer, Accelerate, Lightning and FSDP."""

import copyreg
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import device_mesh
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import DeviceContext

from trainkit.inject import journal, shown_gpu
from trainkit.inject.frames import is_trainkit, is_user_file
from trainkit.inject.patches import Patcher, stand_in
from trainkit.inject.tracing.records import Chip
from trainkit.units import GiB

_LIGHTNING_CLASSES = [
    (f"{package}.trainer.connectors.accelerator_connector", name)
    for package in ("lightning.pytorch", "pytorch_lightning")
    for name in ("_AcceleratorConnector", "AcceleratorConnector")  # the second is its name before release 2
] + [("lightning.fabric.connector", "_Connector")]


def run_on_cpu(patcher: Patcher, gpus: int) -> None:
    """`gpus` is how many processes stand for "all GPUs"."""
    os.environ["ACCELERATE_USE_CPU"] = "true"
    patcher.wrap_method("transformers.training_args", "TrainingArguments", "__post_init__", _training_arguments)
    run_fsdp_on_cpu(patcher)
    for module, owner in _LIGHTNING_CLASSES:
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

    for module, owner in _LIGHTNING_CLASSES:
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


def _lightning(gpus: int, init: Callable[..., None], connector: Any, /, *args: Any, **kwargs: Any) -> None:
    if args:  # before release 2, Trainer passes everything by position
        kwargs = dict(inspect.signature(init).bind(connector, *args, **kwargs).arguments)
        args, _ = (), kwargs.pop("self")
    devices = kwargs.get("devices") or kwargs.pop("gpus", None) or "auto"
    if isinstance(devices, str) and devices != "auto":
        devices = devices.strip(",").split(",") if "," in devices else int(devices)
    count = devices if isinstance(devices, int) else -1 if devices == "auto" else len(devices)
    if "LOCAL_WORLD_SIZE" in os.environ:  # its ranks have been started for it
        kwargs["devices"] = count = int(os.environ["LOCAL_WORLD_SIZE"])
    if kwargs.get("accelerator") != "cpu":
        journal.note("Lightning was told to use the CPU.")
        kwargs |= {"accelerator": "cpu", "devices": count if count > 0 else max(gpus, 1)}
        if "mixed" in str(kwargs.get("precision")) or kwargs.get("precision") in (16, "16", "bf16"):
            kwargs["precision"] = 32
    init(connector, *args, **kwargs)


_TENSOR_METHODS = ["to", *shown_gpu.NEW_TENSOR_METHODS]
_REFUSALS = (AssertionError, AttributeError, RuntimeError, ValueError)  # of `torch.cuda`, where there is no GPU
_has_moved = False
_on_first_request: list[Callable[[], None]] = []  # not empty while a real job has yet to ask for CUDA


class _CpuStream:
    """A stream or an event. The CPU does things in order, so there is nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.device, self.cuda_stream = torch.device("cpu"), 0

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        return 1.0  # scripts divide by it

    def record_event(self, event: Any = None) -> Any:
        return event or _CpuStream()

    def __deepcopy__(self, _: Any) -> "_CpuStream":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.cpu.Stream, ()  # a model that holds one must load without trainkit

    def __enter__(self, *_: Any, **__: Any) -> None:
        return None

    __exit__ = synchronize = wait_stream = wait_event = record = wait = __enter__


class _Factory(partial[Any]):
    """Replaces a built-in function such as `torch.zeros`. It compares, prints and pickles as that function does."""

    def __get__(self, *_: Any) -> "_Factory":
        return self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.args[0]

    def __hash__(self) -> int:
        return hash(self.args[0])

    def __repr__(self) -> str:
        return repr(self.args[0])

    def __reduce__(self) -> Any:
        return self.args[0].__reduce__()


def send_cuda_to_cpu(patcher: Patcher, claimed_gpus: int) -> None:
    """The job is told that it has `claimed_gpus`, so that it takes its usual path."""
    # This hides every real GPU, and still has an entry for each rank, which some libraries look up.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(["-1"] * max(claimed_gpus, 1))
    _move_tensors(patcher)
    _replace_gpu_only_parts(patcher)
    _answer_questions(patcher, claimed_gpus, _answer)
    _use_gloo(patcher)
    patcher.wrap(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "state_dict", _scaler_state)
    patcher.wrap(dist, "init_process_group", _share_the_cores, optional=True)
    run_on_cpu(patcher, claimed_gpus)


def _scaler_state(state_dict: Callable[[Any], dict[str, Any]], scaler: Any) -> dict[str, Any]:
    """Without a GPU the scaler is off and has no state, but scripts log its `"scale"`."""
    usual = {"scale": 1.0, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000, "_growth_tracker": 0}
    return state_dict(scaler) or usual


def _share_the_cores(join: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Unlike torchrun, `mp.spawn` gives each rank a thread for every core. The threads then wait for each other."""
    join(*args, **kwargs)
    if (share := max(1, (os.cpu_count() or 1) // dist.get_world_size())) < torch.get_num_threads():
        torch.set_num_threads(share)


def send_cuda_to_cpu_when_asked(patcher: Patcher) -> None:
    """For a real job. Until it asks for CUDA, every call reaches torch unchanged. Its environment never changes."""
    _on_first_request.extend(partial(then, patcher) for then in (_replace_gpu_only_parts, run_fsdp_on_cpu))
    _move_tensors(patcher)
    _answer_questions(patcher, 0, _answer_if_refused)
    _use_gloo(patcher)
    run_on_cpu_when_asked(patcher, _moved)


def make_way_for_compile(patcher: Patcher, claims_gpus: bool, compile: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile` cannot trace what `patcher` has replaced. A job that has not asked for CUDA gets torch back."""
    if claims_gpus or _has_moved:
        return compile(*args, **kwargs | {"fullgraph": False})
    patcher.undo()
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        getattr(rules, "clear_lru_cache", list)()
    return compile(*args, **kwargs)


def _moved() -> None:
    global _has_moved
    if not _has_moved:
        journal.tell("asked_for_cuda", True)
    _has_moved = True
    while _on_first_request:
        _on_first_request.pop()()
    journal.note("Code that asks for CUDA ran on the CPU, where CUDA's autocast and GradScaler do nothing.")


def _on_cpu(value: Any, number_is_device: bool = False) -> Any:
    names_gpu = isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps"))
    if not (names_gpu or (number_is_device and type(value) is int)):
        return value
    _moved()
    return "cpu"


def _redirected(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _on_cpu(kwargs["device"], number_is_device=True)
    if kwargs.get("pin_memory") and not _on_first_request:
        kwargs["pin_memory"] = False
    return function(*args, **kwargs)


def _to(method: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    return _redirected(method, self, *(_on_cpu(first, True) for first in args[:1]), *args[1:], **kwargs)


def _move_tensors(patcher: Patcher) -> None:
    """These change only a call that names a GPU."""
    for name in shown_gpu.FACTORIES:
        if operator := _find_builtin(getattr(torch, name, None)):
            patcher.replace(torch, name, _scriptable(getattr(torch, name), operator))
    for name in ("fftfreq", "rfftfreq"):
        patcher.replace(torch.fft, name, _scriptable(getattr(torch.fft, name), f"aten::fft_{name}"))
    for name in _TENSOR_METHODS:
        patcher.wrap(torch.Tensor, name, _to if name == "to" else _redirected)
    patcher.wrap(nn.Module, "to", _to)
    patcher.wrap(DeviceContext, "__init__", _to)
    patcher.wrap(torch.Tensor, "cuda", lambda _, self, *__, **___: self.to("cuda"))
    patcher.wrap(torch.Tensor, "type", _type)
    for name in (*_TENSOR_METHODS, "cuda", "type"):  # pickle finds a function by these
        method = getattr(torch.Tensor, name)
        method.__module__, method.__qualname__ = "torch", f"Tensor.{name}"
    patcher.wrap(torch, "set_default_tensor_type", lambda set_type, kind: set_type(_cpu_type(kind)))
    lazy = vars(nn.parameter)["UninitializedTensorMixin"]  # it knows by identity which methods it allows
    patcher.replace(lazy, "_allowed_methods", [*lazy._allowed_methods, torch.Tensor.to, torch.Tensor.cuda])
    patcher.wrap(torch.serialization, "default_restore_location", lambda restore, data, at: restore(data, _on_cpu(at)))


def _replace_gpu_only_parts(patcher: Patcher) -> None:
    """A job that never asks for CUDA could notice these."""
    patcher.replace(torch.Tensor, "pin_memory", lambda self, *_, **__: self)
    patcher.replace(torch.Tensor, "record_stream", lambda *_: None)
    for name in shown_gpu.TYPED_TENSORS:
        patcher.replace(torch.cuda, name, getattr(torch, name), optional=True)
    shown_gpu.replace_gpu_tools(patcher)
    for storage in (torch.UntypedStorage, torch.storage.TypedStorage):  # as in a `map_location` function
        patcher.replace(storage, "cuda", lambda self, *_, **__: self)
    patcher.wrap(torch.cuda.device, "__init__", lambda init, self, _: init(self, -1))
    patcher.replace(torch.cuda, "Stream", _CpuStream)
    patcher.replace(torch.cuda, "Event", _CpuStream)
    # A generator pickles itself as an instance of `torch.Generator`, which is about to be another class.
    copyreg.pickle(torch.Generator, lambda generator: (type(generator), *generator.__reduce__()[1:]))
    patcher.replace(torch, "Generator", stand_in(torch.Generator, partial(_generator, torch.Generator)))
    patcher.wrap(nn.parallel.DistributedDataParallel, "__init__", _without_device_ids)
    # On the CPU the layer falls back to each rank's own statistics only when it finds itself alone.
    patcher.replace(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)
    patcher.replace(nn.SyncBatchNorm, "forward", _local_batch_norm)


def _scriptable(factory: Callable[..., Any], operator: str) -> Callable[..., Any]:
    """TorchScript knows its built-in functions by identity."""
    redirected: Any = _Factory(_redirected, factory)
    redirected.__name__, redirected.__doc__ = factory.__name__, factory.__doc__
    redirected.__module__, redirected.__qualname__ = factory.__module__, factory.__qualname__
    _register_builtin(redirected, operator)
    return redirected


def _generator(real: Any, device: Any = "cpu") -> Any:
    return real(_on_cpu(device, number_is_device=True))


def _cpu_type(kind: Any) -> Any:
    if name := shown_gpu.cpu_type(kind):
        _moved()
    return name or kind


def _type(method: Callable[..., Any], self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return method(self, *map(_cpu_type, args), **kwargs)


def _without_device_ids(init: Callable[..., None], self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    kwargs = {name: value for name, value in kwargs.items() if name not in ("device_ids", "output_device")}
    init(self, module, None, None, *args[2:], **kwargs)


def _local_batch_norm(self: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    if self.training and dist.is_initialized():
        journal.note("`SyncBatchNorm` needs GPUs, so it ran as plain BatchNorm.")
        dist.barrier(self.process_group)  # it still needs every rank there
    return nn.modules.batchnorm._BatchNorm.forward(self, input)


def _answer_questions(patcher: Patcher, gpus: int, reply: Callable[..., Any]) -> None:
    claims: dict[str, Any] = {"is_available": True, "device_count": gpus, "is_bf16_supported": True}
    claims["current_accelerator"] = torch.device("cuda")
    answers = shown_gpu.answers("CPU", Chip(), 80 * GiB) | dict.fromkeys(("empty_cache", "set_stream"))
    answers |= dict.fromkeys(("current_stream", "default_stream"), _CpuStream())
    answers |= dict.fromkeys(("stream", "device"), nullcontext())
    for module in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
        for name, answer in ((claims if gpus else {}) | answers).items():
            if not isinstance(getattr(module, name, None), type):
                patcher.wrap(module, name, partial(reply, answer, name in claims), optional=True)
    if gpus:
        patcher.wrap(dist, "is_nccl_available", partial(_answer, True, True))


def _caller() -> FrameType:
    caller = sys._getframe(1)
    while caller.f_back and is_trainkit(caller.f_code.co_filename):
        caller = caller.f_back
    return caller


def _answer_if_refused(answer: Any, _: bool, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A library may only be finding out whether there is a GPU, so its question is not a request for one."""
    try:
        return real(*args, **kwargs)
    except _REFUSALS:
        if not (_has_moved or real.__name__ == "set_device" or is_user_file(_caller().f_code.co_filename)):
            raise
    _moved()
    return answer


def _answer(answer: Any, is_claim: bool, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    caller = _caller()
    is_launcher = caller.f_code.co_name == "determine_local_world_size"  # torchrun --nproc-per-node gpu
    if shown_gpu.is_shown_to(caller.f_globals.get("__name__", ""), on_cpu=True) or (is_claim and is_launcher):
        if is_claim and not is_launcher:
            journal.tell("claimed_gpus", True)
        return answer
    if is_claim:
        return real(*args, **kwargs)
    try:
        return real(*args, **kwargs)
    except _REFUSALS:  # a library that takes a GPU for granted
        return answer


def _use_gloo(patcher: Patcher) -> None:
    def init(function: Callable[..., Any], backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        if "nccl" in str(backend).lower():
            _moved()
        if _on_first_request:
            return function(backend, *args, **kwargs)
        kwargs.pop("device_id", None)
        kwargs.pop("pg_options", None)
        return function(backend if backend == "fake" else "gloo", *args, **kwargs)

    def without(names: tuple[str, ...], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _on_first_request:
            return function(*args, **kwargs)
        return function(*args[:2], **{name: value for name, value in kwargs.items() if name not in names})

    def mesh(function: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any) -> Any:
        return function(_on_cpu(device_type), *args, **kwargs)

    patcher.wrap(dist, "init_process_group", init)
    patcher.wrap(dist, "new_group", partial(without, ("backend", "pg_options", "device_id")))
    patcher.wrap(dist, "barrier", partial(without, ("device_ids",)))
    patcher.wrap(device_mesh, "init_device_mesh", mesh)
