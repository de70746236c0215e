"""The device's books: which storages hold memory, and the order in which they took and gave it back."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, UntypedStorage

from trainkit.observers.tracing.records import Allocation, Trace


@dataclass(slots=True)
class Holding:
    """One storage on the device. `contents` is a host copy of its bytes, where they are known."""

    allocation: int | None  # its index in the trace; None for an empty storage
    size: int
    watcher: object
    contents: UntypedStorage | None = None


class DeviceMemory:
    def __init__(self, describe: Callable[[int], Allocation]) -> None:
        self.trace = Trace()
        self._describe = describe
        self._holdings: dict[int, Holding] = {}
        self._offer: tuple[Holding, Holding] | None = None

    @property
    def bytes_held(self) -> int:
        return sum(holding.size for holding in self._holdings.values())

    def take(self, size: int) -> int:
        self.trace.allocations.append(self._describe(size))
        self.trace.events.append(index := len(self.trace.allocations) - 1)
        return index

    def give_back(self, allocation: int) -> None:
        self.trace.events.append(~allocation)

    def holding(self, tensor: Tensor) -> Holding | None:
        return self._holdings.get(tensor.untyped_storage()._cdata) if tensor.is_meta else None

    def hold(self, tensor: Tensor, size: int | None = None) -> Holding:
        """Charge for the tensor's storage until it dies, unless that is done already. Follows a storage that grew."""
        storage = tensor.untyped_storage()
        key, size = storage._cdata, storage.nbytes() if size is None else size
        holding = self._holdings.get(key)
        if holding is None:
            holding = self._holdings[key] = Holding(None, 0, weakref.ref(storage, lambda _: self._release(key)))
        if size > holding.size:
            outgrown = holding.allocation
            holding.allocation, holding.size, holding.contents = self.take(size), size, None
            if outgrown is not None:
                self.give_back(outgrown)
        return holding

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
