"""Building a model without paying for its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainkit.observers.tracing.operands import replace, tensors_in
from trainkit.observers.tracing.pretend import HOST, META, cuda_means, is_gpu
from trainkit.units import KiB

_FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "normal"}
_LARGEST_REAL = 256 * KiB  # smaller tensors stay real, as constructors read their schedules and tables


class _Building(TorchDispatchMode):
    """Builds on the host. With `weightless`, large floating-point tensors get a shape and no memory."""

    def __init__(self, weightless: bool) -> None:
        super().__init__()
        self._weightless = weightless

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if is_gpu(kwargs.get("device")) and kwargs["device"] != META:
            kwargs["device"] = HOST
        operands, name = tensors_in(args), operator.overloadpacket.__name__
        if self._weightless and name in _FACTORIES and not operands:
            blank = operator(*args, **kwargs | {"device": META})
            if blank.is_floating_point() and blank.nbytes > _LARGEST_REAL:
                return blank
        elif any(operand.is_meta for operand in operands):
            if not name.endswith("_"):
                args = replace(args, lambda operand: operand.to(META))
            elif not args[0].is_meta:
                raise RuntimeError(f"{name} reads a meta tensor")
            elif torch.Tag.inplace_view not in operator.tags and name != "set_":
                return args[0]
        return operator(*args, **kwargs)


def build(make_model: Callable[[], nn.Module], weightless: bool) -> nn.Module:
    """The model, on the host or on `meta`. A constructor that turns out to read its weights gets real ones."""
    with cuda_means(HOST):
        try:
            with _Building(weightless):
                return make_model()
        except (RuntimeError, TypeError, NotImplementedError) as error:
            if not (weightless and any(sign in str(error).lower() for sign in ("meta", "incompatible tensor type"))):
                raise
        with _Building(weightless=False):
            return make_model()
