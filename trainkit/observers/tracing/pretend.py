"""What Python code sees while tracing: a CUDA device, and meta tensors that say they are on it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo  # optimizers import it, and it must not catalogue the patches
from torch import Tensor

from trainkit.observers.tracing.launch import MULTIPROCESSORS
from trainkit.units import GiB

CUDA, META, HOST = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")
_native = Tensor.__base__  # the C++ class, whose attributes the patches only hide
_device, _to = _native.device.__get__, _native.to  # type: ignore[union-attr]
_A100 = SimpleNamespace(
    name="NVIDIA A100 (modelled)",
    major=8,
    minor=0,
    multi_processor_count=MULTIPROCESSORS,
    total_memory=80 * GiB,
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
    is_integrated=False,
)
_ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_properties": _A100,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "get_rng_state": torch.zeros(0, dtype=torch.uint8),
    "set_rng_state": None,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
}


def is_gpu(device: Any) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).partition(":")[0] in ("cuda", "meta")
    return type(device) is int


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Replace those of the attributes that this release of torch has."""
    with ExitStack() as stack:
        for name, value in attributes.items():
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, value))
        yield


@contextmanager
def cuda_means(destination: torch.device, kept_from_host: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Send whatever is moved to CUDA to `destination`."""

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def redirect(device: Any) -> Any:
            if self.is_meta and isinstance(device, str | torch.device | int):
                if not is_gpu(device):
                    kept_from_host()
                return META
            return destination if is_gpu(device) and str(device) != "meta" else device

        if "device" in kwargs:
            kwargs["device"] = redirect(kwargs["device"])
        elif args:
            args = (redirect(args[0]), *args[1:])
        return _to(self, *args, **kwargs)

    def by_way_of_host(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        # These copy their data to the device behind the dispatcher's back.
        def made(data: Any, *args: Any, device: Any = None, requires_grad: bool = False, **kwargs: Any) -> Tensor:
            if is_gpu(device):
                tensor = to(make(data, *args, **kwargs), device)
            else:
                tensor = make(data, *args, device=device, **kwargs)
            return tensor.requires_grad_() if requires_grad else tensor

        return made

    def new_tensor(self: Tensor, data: Any, *, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device, **kwargs)

    with (
        replaced(Tensor, to=to, new_tensor=new_tensor, pin_memory=lambda self, *_: self),
        replaced(Tensor, cuda=lambda self, *_, **__: to(self, CUDA)),
        replaced(torch, **{name: by_way_of_host(getattr(torch, name)) for name in ("tensor", "as_tensor", "asarray")}),
        replaced(torch.cuda, _lazy_init=_always(None), synchronize=_always(None), set_device=_always(None)),
        torch._dynamo.config.patch(disable=True),
        patch.dict(os.environ, USE_HUB_KERNELS="0"),  # or transformers downloads kernels, which cannot be traced
    ):
        yield


@contextmanager
def meta_is_cuda(showing: Callable[[], bool], autocast_moved: Callable[[], None]) -> Iterator[None]:
    """Report one CUDA card, and have meta tensors say that they are on it whenever `showing()`."""
    start_autocast = torch.autocast.__init__

    def autocast(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cpu" and enabled:  # a `device` variable again, on a machine without a GPU
            autocast_moved()
            device_type, dtype = "cuda", dtype or torch.bfloat16
        start_autocast(self, device_type, dtype, enabled, *args, **kwargs)

    with (
        replaced(
            Tensor,
            device=property(lambda self: CUDA if self.is_meta and showing() else _device(self)),
            is_cuda=property(lambda self: self.is_meta and showing()),
            get_device=lambda self: 0 if self.is_meta else -1,
        ),
        replaced(torch.cuda, **{name: _always(answer) for name, answer in _ANSWERS.items()}),
        replaced(torch.cuda.amp.common, amp_definitely_not_available=_always(False)),
        replaced(torch.autocast, __init__=autocast),
        replaced(torch.backends.cudnn, is_acceptable=_always(False)),  # RNNs ask before flattening their weights
        replaced(getattr(torch, "accelerator", None), current_accelerator=_always(None), is_available=_always(False)),
    ):
        yield


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer
