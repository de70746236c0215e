"""The tensors in a batch or an output, which may be any nest of containers and plain objects."""

import copy
import inspect
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_DEEPEST = 9
_OBJECT_DEPTH = 3  # objects count for more than containers, since they may refer back to everything


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], depth: int = _DEEPEST) -> Any:
    """A copy of `value`, a nest of containers and plain objects, with every tensor in it changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if depth <= 0 or _is_opaque(value):
        return value
    if isinstance(value, PackedSequence):  # its lengths must stay on the CPU
        return PackedSequence(change(value.data), *value[1:])
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change, depth - 1) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(item, change, depth - 1)
        return mapping
    if not tensors_in(value, depth):
        return value
    twin = copy.copy(value)
    for name, item in _attributes(value).items():
        object.__setattr__(twin, name, map_tensors(item, change, depth - _OBJECT_DEPTH))
    return twin


def tensors_in(value: Any, depth: int = _DEEPEST) -> list[torch.Tensor]:
    """The tensors that `map_tensors` would change, in its order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if depth <= 0 or _is_opaque(value):
        return []
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, list | tuple | MutableMapping):
        items, depth = value.values() if isinstance(value, MutableMapping) else value, depth - 1
    else:
        items, depth = _attributes(value).values(), depth - _OBJECT_DEPTH
    return [tensor for item in items for tensor in tensors_in(item, depth)]


def _is_opaque(value: Any) -> bool:
    return isinstance(value, int | float | str | ModuleType | type | torch.nn.Module) or inspect.isroutine(value)


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())}
    return slots | dict(getattr(value, "__dict__", {}))
