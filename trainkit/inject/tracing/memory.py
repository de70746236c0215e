"""Records which storages hold GPU memory, on which stream, and the order of their allocations and frees."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from trainkit.inject.tracing.pretend import CUDA
from trainkit.inject.tracing.records import Allocation, Trace


@dataclass(slots=True)
class Holding:
    """One storage on the device. `contents` is a host copy of its bytes, where they are known."""

    allocation: int | None  # its index in the trace; None for an empty storage
    size: int
    watcher: object
    contents: UntypedStorage | None = None


def _storage(tensor: Tensor) -> UntypedStorage:
    """Of a DTensor, this rank's shard. A lazy parameter would refuse the question."""
    if type(tensor) is Tensor:
        return tensor.untyped_storage()
    with torch._C.DisableTorchFunction():
        return getattr(tensor, "_local_tensor", tensor).untyped_storage()


class DeviceMemory:
    def __init__(self, describe: Callable[[int], Allocation]) -> None:
        self.trace = Trace()
        self.stream: Callable[[], int] = lambda: 0  # the current one
        # The meta storages that are not on the GPU: weights that are still on the host, and truly meta ones.
        self.elsewhere: dict[int, tuple[torch.device, object]] = {}
        self._describe = describe
        self._holdings: dict[int, Holding] = {}
        self._offer: tuple[Holding, Holding] | None = None

    @property
    def bytes_held(self) -> int:
        return sum(holding.size for holding in self._holdings.values())

    @property
    def held(self) -> list[int]:
        """The numbers of the allocations that tensors hold now."""
        return [holding.allocation for holding in self._holdings.values() if holding.allocation is not None]

    def take(self, size: int) -> int:
        self.trace.allocations.append(allocation := self._describe(size))
        allocation.stream = self.stream()
        self.trace.events.append(index := len(self.trace.allocations) - 1)
        return index

    def give_back(self, allocation: int) -> None:
        self.trace.events.append(~allocation)

    def holding(self, tensor: Tensor) -> Holding | None:
        return self._holdings.get(_storage(tensor)._cdata) if tensor.is_meta and not tensor.is_sparse else None

    def allocation_of(self, tensor: Tensor) -> Allocation | None:
        holding = self.holding(tensor)
        return None if holding is None or holding.allocation is None else self.trace.allocations[holding.allocation]

    def place_of(self, tensor: Tensor) -> torch.device:
        """Where a meta tensor is taken to be."""
        found = self.elsewhere and not tensor.is_sparse and self.elsewhere.get(_storage(tensor)._cdata)
        return found[0] if found else CUDA

    def put(self, tensor: Tensor, place: torch.device) -> None:
        key = (storage := _storage(tensor))._cdata
        self.elsewhere[key] = place, weakref.ref(storage, lambda _: self.elsewhere.pop(key, None))

    def resized(self, storage: UntypedStorage) -> None:
        """FSDP frees and regains a parameter's memory this way."""
        if (holding := self._holdings.get(storage._cdata)) and holding.size != storage.nbytes():
            self._resize(holding, storage.nbytes())

    def hold(self, tensor: Tensor) -> Holding:
        """Charge for the tensor's storage until it dies, unless that is done already. Follows a storage that grew."""
        storage = _storage(tensor)
        key, size = storage._cdata, storage.nbytes()
        holding = self._holdings.get(key)
        if holding is None:
            holding = self._holdings[key] = Holding(None, 0, weakref.ref(storage, lambda _: self._release(key)))
            self.elsewhere.pop(key, None)
        if size > holding.size:
            self._resize(holding, size)
        return holding

    def _resize(self, holding: Holding, size: int) -> None:
        before = holding.allocation
        holding.allocation, holding.size, holding.contents = self.take(size) if size else None, size, None
        if before is not None:
            self.give_back(before)

    def offer(self, operand: Tensor, result: Tensor) -> None:
        """If `operand` dies before the next operator runs, count `result` as having been written over it."""
        old, new = self.hold(operand), self.hold(result)
        if old.size == new.size > 0:
            self._offer = old, new

    def withdraw_offer(self) -> None:
        self._offer = None

    def _release(self, key: int) -> None:
        holding = self._holdings.pop(key)
        if self._offer and self._offer[0] is holding:
            heir, events = self._offer[1], self.trace.events
            del events[next(at for at in reversed(range(len(events))) if events[at] == heir.allocation)]
            heir.allocation, self._offer = holding.allocation, None
        elif holding.allocation is not None:
            self._offer = None if self._offer and self._offer[1] is holding else self._offer
            self.give_back(holding.allocation)
