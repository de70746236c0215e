"""What Python code sees while tracing: a CUDA device, and meta tensors that say they are on it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock
from unittest.mock import patch

import torch
import torch._dynamo  # optimizers import it, and it must not catalogue the patches
from torch import Tensor
from torch.utils import _device as default_device

from trainkit.inject import shown_gpu
from trainkit.inject.patches import Patcher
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


def replaced(owner: Any, **attributes: Any) -> Patcher:
    """For `with`: replaces those of the attributes that this release of torch has."""
    patcher = Patcher()
    for name, value in attributes.items():
        patcher.replace(owner, name, value, optional=True)
    return patcher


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


@contextmanager
def moving(move: Move) -> Iterator[None]:
    """Have `move` carry out whatever sends a tensor to a device."""
    default_device._device_constructors()  # it remembers the functions that it first finds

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
    with (
        replaced(Tensor, to=to, new_tensor=new_tensor, pin_memory=lambda self, *_, **__: self),
        replaced(Tensor, cuda=lambda self, *_, **__: to(self, CUDA), data=property(_native.data.__get__, set_data)),
        replaced(torch.nn.Module, to=module_to),
        replaced(torch, _has_compatible_shallow_copy_type=_always(True)),
        replaced(torch, **{name: by_way_of_host(getattr(torch, name)) for name in ("tensor", "as_tensor", "asarray")}),
        replaced(torch.cuda, _lazy_init=_always(None)),
        replaced(torch.jit._state._enabled, enabled=False),  # TorchScript would try to compile the patches
        torch._dynamo.config.patch(disable=True),
        patch.dict(os.environ, USE_HUB_KERNELS="0"),  # or transformers downloads kernels, which cannot be traced
    ):
        yield


@contextmanager
def showing_a_card(
    chip: Chip, memory: int, count: Callable[[], int], place: Callable[[Tensor], torch.device]
) -> Iterator[None]:
    """Report `count` CUDA GPUs, and have each meta tensor say that it is where `place` puts it."""
    accelerator = getattr(torch, "accelerator", None)
    shared = shown_gpu.answers(f"NVIDIA {chip.name} (modelled)", chip, memory)
    answers = shared | {"is_initialized": True, "is_current_stream_capturing": False}
    answers |= dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), 0)

    def typed(name: str) -> Any:
        return lambda *args: getattr(torch, name)(*args).cuda()

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        return self.to(other)

    grad_scaler = getattr(torch.amp, "grad_scaler", None) or torch.cuda.amp.grad_scaler  # it moved in torch 2.3
    with (
        replaced(
            Tensor,
            device=property(lambda self: place(self) if self.is_meta else _device(self)),
            is_cuda=property(lambda self: self.is_meta and place(self) == CUDA),
            get_device=lambda self: 0 if self.is_cuda else -1,
            type_as=type_as,
        ),
        replaced(torch.cuda, **{name: _always(answer) for name, answer in answers.items()}),
        replaced(torch.cuda, device_count=count, is_available=_is_available),
        replaced(
            torch.cuda,
            is_bf16_supported=lambda including_emulation=True: including_emulation or chip.capability[0] >= 8,
        ),
        replaced(torch.cuda, **{name: typed(name) for name in shown_gpu.TYPED_TENSORS}),
        replaced(torch.cuda.amp.common, amp_definitely_not_available=_always(False)),
        replaced(grad_scaler, amp_definitely_not_available=_always(False)),
        replaced(torch.backends.cudnn, is_acceptable=_always(False)),  # RNNs ask before flattening their weights
        replaced(accelerator, current_accelerator=_outside_torch(torch.device("cuda"), None)),
        replaced(accelerator, is_available=_outside_torch(True, False), device_count=count),
        replaced(accelerator, **{name: _always(answer) for name, answer in shared.items()}),
        # Lightning calls this, and the CPU build lacks it.
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", _always(None), create=True),
    ):
        yield


@contextmanager
def cpu_autocast_as_cudas(noted: Callable[[], None]) -> Iterator[None]:
    """For a `device` variable that was set on a machine without a GPU."""
    start = torch.autocast.__init__

    def autocast(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any) -> None:
        if device_type == "cpu" and enabled:
            noted()
            device_type, dtype = "cuda", dtype or torch.bfloat16
        start(self, device_type, dtype, enabled, *args, **kw)

    with replaced(torch.autocast, __init__=autocast):
        yield


def _is_available() -> bool:
    return shown_gpu.is_shown_to(sys._getframe(1).f_globals.get("__name__", ""), on_cpu=False)


def _outside_torch(answer: Any, to_torch: Any) -> Callable[..., Any]:
    """torch itself would go on to call the accelerator's C++."""
    return lambda *_, **__: to_torch if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.") else answer


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer
