"""Building a model without paying for its weights."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainkit.observers.tracing.operands import tensors_in
from trainkit.observers.tracing.pretend import HOST, META, is_gpu, moving, to_host
from trainkit.observers.tracing.values import without_memory, without_values


class _Building(TorchDispatchMode):
    """Builds on the host. With `weightless`, large floating-point tensors get a shape and no memory."""

    def __init__(self, weightless: bool) -> None:
        super().__init__()
        self._weightless = weightless

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if is_gpu(kwargs.get("device")) and kwargs["device"] != META:
            kwargs["device"] = HOST
        if self._weightless and (blank := without_memory(operator, args, kwargs)) is not None:
            return blank
        if any(operand.is_meta for operand in tensors_in(args)):
            return without_values(operator, args, kwargs)
        return operator(*args, **kwargs)


def build(make_model: Callable[[], nn.Module], weightless: bool) -> nn.Module:
    """The model, on the host or on `meta`. A constructor that turns out to read its weights gets real ones."""
    with moving(to_host):
        try:
            with _Building(weightless):
                return make_model()
        except (RuntimeError, TypeError, NotImplementedError) as error:
            if not (weightless and any(sign in str(error).lower() for sign in ("meta", "incompatible tensor type"))):
                raise
        with _Building(weightless=False):
            return make_model()
