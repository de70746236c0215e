"""What Python code sees while tracing: a CUDA device, and meta tensors that say they are on it."""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo  # optimizers import it, and it must not catalogue the patches
from torch import Tensor
from torch.utils import _device as default_device

from trainkit.inject import shown_gpu
from trainkit.inject.patches import Patcher, stand_in
from trainkit.inject.tracing.records import Chip

CUDA, META, HOST = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")
_native: Any = Tensor.__base__  # the C++ class, whose attributes the patches only hide
_device, _to = _native.device.__get__, _native.to

# Carries out `tensor.to`, given the tensor, the device asked for, and the native call as a function of a device.
Move = Callable[[Tensor, torch.device, Callable[..., Tensor]], Tensor]


def is_gpu(device: Any) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).partition(":")[0] in ("cuda", "meta")
    return type(device) is int


def always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def replace_all(patcher: Patcher, owner: Any, **attributes: Any) -> None:
    """Replaces those of the attributes that this release of torch has."""
    for name, value in attributes.items():
        patcher.replace(owner, name, value, optional=True)


def native_to(tensor: Tensor, device: torch.device | None, **options: Any) -> Tensor:
    with torch._C.DisableTorchFunction():  # a subclass or a mode would send the call back to the patch
        return _to(tensor, device=device, **options)


def can_swap_tensors() -> bool:
    return hasattr(torch._C, "_swap_tensor_impl")


def move_by_new_parameters(patcher: Patcher, has_optimizer: Callable[[], bool]) -> None:
    """For a torch that cannot swap tensors. Ties are kept. An optimizer would be left with the old parameters."""
    moved: dict[Tensor, torch.nn.Parameter] = {}

    def apply(original: Callable[..., Any], module: Any, convert: Any, *args: Any, **kwargs: Any) -> Any:
        for name, old in () if has_optimizer() else module.named_parameters(recurse=False, remove_duplicate=False):
            if old not in moved:
                moved[old] = torch.nn.Parameter(convert(old.data), old.requires_grad)
                moved[old].__class__ = type(old)  # a lazy one stays lazy
            module._parameters[name] = moved[old]
        return original(module, convert, *args, **kwargs)

    patcher.wrap(torch.nn.Module, "_apply", apply)


def redirect_moves(patcher: Patcher, move: Move) -> None:
    """Have `move` carry out whatever sends a tensor to a device."""

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device = kwargs.pop("device", None)
        if args and isinstance(args[0], Tensor):
            device, args = args[0].device, (args[0].dtype, *args[1:])
        elif args and (args[0] is None or isinstance(args[0], str | torch.device) or type(args[0]) is int):
            device, args = args[0], args[1:]
        kwargs |= dict(zip(("dtype", "non_blocking", "copy"), args, strict=False))

        def call(where: torch.device | None, tensor: Tensor = self, **changes: Any) -> Tensor:
            return native_to(tensor, where, **kwargs | changes)

        if device is None:
            return call(None)
        return move(self, CUDA if is_gpu(device) and str(device) != "meta" else torch.device(device), call)

    def by_way_of_host(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        # These copy their data to the device behind the dispatcher's back.
        def made(data: Any, *args: Any, device: Any = None, requires_grad: bool = False, **kwargs: Any) -> Tensor:
            device = default_device.CURRENT_DEVICE if device is None else device
            if isinstance(data, list | tuple) and any(getattr(item, "is_meta", False) for item in data):
                data = [item.item() if isinstance(item, Tensor) else item for item in data]
            if is_gpu(device):
                tensor = to(make(data, *args, device=None if isinstance(data, Tensor) else HOST, **kwargs), device)
            else:
                tensor = make(data, *args, device=device, **kwargs)
            return tensor.requires_grad_() if requires_grad else tensor

        return made

    def new_tensor(self: Tensor, data: Any, *, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device, **kwargs)

    def module_to(self: Any, *args: Any, **kwargs: Any) -> Any:
        # torch asks the build which accelerator a bare number means.
        kwargs |= {"device": CUDA} if type(kwargs.get("device")) is int else {}
        return move_module(self, *(CUDA if type(first) is int else first for first in args[:1]), *args[1:], **kwargs)

    def set_data(self: Tensor, data: Tensor) -> None:
        if self.is_meta == data.is_meta:
            _native.data.__set__(self, data)
        elif can_swap_tensors():  # torch refuses this, where with a real GPU it keeps the Parameter, and so its ties
            gradient = self.grad if self.is_leaf else None
            torch._C._swap_tensor_impl(self, data.detach().requires_grad_(self.requires_grad))
            if gradient is not None and gradient.shape == data.shape:  # `Module.to` goes on to move it
                self.grad = torch.zeros_like(data)
        else:
            raise NotImplementedError("trainkit needs torch 2.3 or later to trace this move between devices")

    move_module: Any = torch.nn.Module.to
    replace = partial(replace_all, patcher)
    replace(Tensor, to=to, new_tensor=new_tensor, pin_memory=lambda self, *_, **__: self)
    replace(Tensor, cuda=lambda self, *_, **__: to(self, CUDA), data=property(_native.data.__get__, set_data))
    replace(torch.nn.Module, to=module_to)
    replace(torch, _has_compatible_shallow_copy_type=always(True))
    replace(torch, **{name: by_way_of_host(getattr(torch, name)) for name in ("tensor", "as_tensor", "asarray")})
    for owner, names in ((torch, shown_gpu.FACTORIES), (Tensor, shown_gpu.NEW_TENSOR_METHODS)):
        for name in () if torch.backends.cuda.is_built() else names:
            patcher.wrap(owner, name, _with_a_named_device, optional=True)
    replace(torch, set_anomaly_enabled=always(None))  # it would read every gradient's values
    replace(torch.cuda, _lazy_init=always(None))
    replace(torch.jit._state._enabled, enabled=False)  # TorchScript would try to compile the patches
    patcher.enter(torch._dynamo.config.patch(disable=True))
    patcher.enter(patch.dict(os.environ, USE_HUB_KERNELS="0"))  # the kernels that transformers gets cannot be traced


def _with_a_named_device(make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The CPU build of torch does not know that `device=0` is a GPU."""
    return make(*args, **kwargs | {"device": CUDA} if type(kwargs.get("device")) is int else kwargs)


def show_a_gpu(
    patcher: Patcher, chip: Chip, memory: int, gpus: Callable[[], int], place: Callable[[Tensor], torch.device]
) -> None:
    """Report that many CUDA `gpus`, and have each meta tensor say that it is where `place` puts it."""

    def is_bf16_supported(including_emulation: bool = True) -> bool:
        return including_emulation or chip.capability[0] >= 8

    shared = shown_gpu.answers(f"NVIDIA {chip.name} (modelled)", chip, memory)
    answers = {name: always(answer) for name, answer in shared.items()}
    accelerator = getattr(torch, "accelerator", None)
    grad_scaler = getattr(torch.amp, "grad_scaler", None) or torch.cuda.amp.grad_scaler  # it moved in torch 2.3
    replace = partial(replace_all, patcher)
    replace(Tensor, device=property(lambda self: place(self) if self.is_meta else _device(self)))
    replace(Tensor, is_cuda=property(lambda self: self.is_meta and place(self) == CUDA))
    replace(Tensor, get_device=lambda self: 0 if self.is_cuda else -1, type_as=lambda self, other: self.to(other))
    replace(torch.cuda, **answers, device_count=gpus, is_available=_is_available, is_bf16_supported=is_bf16_supported)
    replace(torch.cuda, is_initialized=always(True), is_current_stream_capturing=always(False))
    replace(torch.cuda, **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), always(0)))
    _show_tensor_types(patcher)
    shown_gpu.replace_gpu_tools(patcher)
    replace(torch.cuda.amp.common, amp_definitely_not_available=always(False))
    replace(grad_scaler, amp_definitely_not_available=always(False))
    replace(torch.backends.cudnn, is_acceptable=always(False))  # RNNs ask before flattening their weights
    replace(accelerator, current_accelerator=_outside_torch(torch.device("cuda"), None))
    replace(accelerator, **answers, is_available=_outside_torch(True, False), device_count=gpus)
    # Lightning calls this, and the CPU build lacks it.
    patcher.enter(patch.object(torch._C, "_cuda_clearCublasWorkspaces", always(None), create=True))


def _show_tensor_types(patcher: Patcher) -> None:
    """Older code names a device and a dtype together, with a type such as `torch.cuda.FloatTensor`."""

    def on_gpu(on_host: Any, *args: Any, device: Any = None) -> Tensor:
        if args and (type(args[0]) is int or isinstance(args[0], torch.Size)):
            return torch.empty(*args, dtype=on_host.dtype, device=CUDA)
        return args[0].to(CUDA, on_host.dtype) if args and isinstance(args[0], Tensor) else on_host(*args).cuda()

    def convert(original: Callable[..., Any], self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return original(self).replace(".meta.", ".cuda." if self.is_cuda else ".")
        if isinstance(dtype, torch.dtype):
            return self.to(dtype)
        on_host = shown_gpu.cpu_type(dtype)
        return self.to(CUDA if on_host else HOST, original(torch.empty(0, device=HOST), on_host or dtype).dtype)

    def set_default(original: Callable[..., None], kind: Any) -> None:
        on_host = shown_gpu.cpu_type(kind)
        original(on_host or kind)
        torch.set_default_device(CUDA if on_host else None)
        if on_host:
            patcher.replace(Tensor, "__new__", new)

    def new(cls: type, *args: Any, **kwargs: Any) -> Tensor:
        """`torch.Tensor(data)` follows the default type, but not the default device."""
        made = _native.__new__(cls, *args, **kwargs)
        return made.cuda() if cls is Tensor and is_gpu(default_device.CURRENT_DEVICE) else made

    for name in shown_gpu.TYPED_TENSORS:
        kind = stand_in(getattr(torch.cuda, name), partial(on_gpu, getattr(torch, name)))
        patcher.replace(torch.cuda, name, kind)
    patcher.wrap(Tensor, "type", convert)
    patcher.wrap(torch, "set_default_tensor_type", set_default)


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.device = CUDA

    query = always(True)
    elapsed_time = always(1.0)  # scripts divide by it
    wait = record = synchronize = wait_event = wait_stream = always(None)


def show_streams(patcher: Patcher) -> Callable[[], int]:
    """Returns a function that gives the number of the current stream."""
    numbers = count()

    class Stream(Event):
        def __init__(self, *_: Any, **__: Any) -> None:
            self.device, self.cuda_stream = CUDA, next(numbers)

        def record_event(self, event: Event | None = None) -> Event:
            return event or Event()

        def __enter__(self) -> "Stream":
            entered.append(self)
            return self

        def __exit__(self, *_: object) -> None:
            entered.pop()

    entered = [Stream()]
    replace = partial(replace_all, patcher)
    replace(torch.cuda, Stream=Stream, Event=Event, stream=lambda stream: stream or entered[-1])
    replace(torch.cuda, current_stream=lambda *_, **__: entered[-1], default_stream=always(entered[0]))
    replace(Tensor, record_stream=always(None))
    return lambda: entered[-1].cuda_stream


def _is_available() -> bool:
    return shown_gpu.is_shown_to(sys._getframe(1).f_globals.get("__name__", ""), on_cpu=False)


def _outside_torch(answer: Any, to_torch: Any) -> Callable[..., Any]:
    """torch itself would go on to call the accelerator's C++."""
    return lambda *_, **__: to_torch if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.") else answer
