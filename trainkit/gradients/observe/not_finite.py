"""Follows every operation of one step, to find the line that first produced a NaN or an infinity."""

import re
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainkit.inject.frames import Frame, frame_at, is_user_file, user_site
from trainkit.inject.tensors import tensors_in

Origin = tuple[Frame | None, str]
# These are given their infinity, as an attention mask is, or return memory that has no values yet.
_MAKES_NO_VALUE = re.compile(r"fill|full|empty|scalar_tensor|lift_fresh|resize|set_")
_ON_PURPOSE: Origin = (None, "on purpose")


class OriginTracer(TorchDispatchMode):
    """Each storage that is not finite has the origin of the operand that it came from."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int, Origin] = {}

    def origin_of(self, tensors: list[torch.Tensor]) -> Origin | None:
        origins = (self._origins.get(_key(tensor)) for tensor in tensors if _is_bad(tensor))
        return next((origin for origin in origins if origin not in (None, _ON_PURPOSE)), None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.is_view or operator.namespace == "c10d":
            return operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        read = tensors_in(args[1:] if name == "copy_" else args)
        origins = [self._origins.get(_key(tensor), (user_site(), "")) for tensor in read if _is_bad(tensor)]
        result = operator(*args, **kwargs or {})
        for tensor in filter(_is_bad, tensors_in(result)):
            inherited = [origin for origin in origins if origin != _ON_PURPOSE]
            is_meant = not inherited and (_MAKES_NO_VALUE.search(name) or (origins and not tensor.isnan().any()))
            self._origins[_key(tensor)] = _ON_PURPOSE if is_meant else inherited[0] if inherited else _here(name)
        return result


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_bad(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_floating_point() and not tensor.detach().isfinite().all()


def _here(operator: str) -> Origin:
    """In backward, autograd's anomaly mode has kept the stack of the forward line."""
    node: Any = torch._C._current_autograd_node()
    if node is None:
        return user_site(), f"`{operator}` in the forward pass"
    places = re.findall(r'File "(.+)", line (\d+), in (.+)', "".join(node.metadata.get("traceback_", ())))
    lines = [frame_at(file, int(line), function) for file, line, function in places if is_user_file(file)]
    return lines[-1] if lines else None, f"`{node.name()}` in the backward pass"
