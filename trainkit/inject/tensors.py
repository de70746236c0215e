"""Finds the tensors in a nested batch or output, and those that an autograd graph keeps for backward."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import TorchDispatchMode

from trainkit.inject.frames import stack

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


def shapes_of(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors_in(batch))


def _is_opaque(value: Any) -> bool:
    return isinstance(value, int | float | str | ModuleType | type | torch.nn.Module) or inspect.isroutine(value)


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())}
    return slots | dict(getattr(value, "__dict__", {}))


def graph_nodes(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Every autograd node that `tensors` depend on."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
            yield node


def leaves(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The leaves that the graph of `tensors` leads to. What a reentrant checkpoint hides is not among them."""
    return [node.variable for node in graph_nodes(tensors) if type(node).__name__ == "AccumulateGrad"]


def saved_storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The addresses of what the graph of `tensors` keeps for backward."""
    saved: list[torch.Tensor] = []
    for node in graph_nodes(tensors):
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                try:
                    saved += tensors_in(getattr(node, name))
                except RuntimeError:  # already freed or modified, which backward will report if it matters
                    continue
    return {tensor.untyped_storage().data_ptr() for tensor in saved if tensor.layout == torch.strided}


class NewStorages(TorchDispatchMode):
    """Follows the storages that operations create while it is active, without keeping them alive."""

    def __init__(self, after_each: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._sizes: dict[StorageWeakRef, int] = {}
        self._after_each = after_each

    def live_bytes(self) -> int:
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        return sum(self._sizes.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        old = _storages((args, kwargs))
        self._sizes.update((storage, size) for storage, size in _storages(output).items() if storage not in old)
        if self._after_each:
            self._after_each()
        return output


def _storages(value: Any) -> dict[StorageWeakRef, int]:
    plain = (t for t in tensors_in(value) if type(t) in (torch.Tensor, torch.nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in plain if tensor.layout == torch.strided)
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def bytes_held_by(forward: Callable[[], torch.Tensor]) -> int:
    with NewStorages() as created:
        loss = forward()
    held = created.live_bytes()
    del loss  # until here it has kept the graph alive
    return held


def is_building_a_module(other_than: object = None) -> bool:
    constructors = (frame for frame in stack() if frame.f_code.co_name == "__init__")
    built = (frame.f_locals.get("self") for frame in constructors)
    return any(isinstance(each, torch.nn.Module) and each is not other_than for each in built)
