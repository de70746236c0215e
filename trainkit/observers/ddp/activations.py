"""Measures the memory that a forward pass leaves for backward, on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from trainkit.observers.containers import tensors_in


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
