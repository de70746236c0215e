"""The storages on the GPU: the order of their allocations and frees, and a host copy where their values are known.

Masks, token ids and positions come from the batch, and models branch on them, so those are computed for real.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from trainkit.inject.frames import model_frames
from trainkit.inject.tracing.operators import replace, tensors_in
from trainkit.inject.tracing.pretend import CUDA
from trainkit.inject.tracing.records import Allocation, Trace
from trainkit.units import MiB

_MOST_BYTES = {True: 8 * MiB, False: 128 * MiB}  # per tensor, by whether it is floating-point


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
        self.computed_bytes = 0  # the inputs of all operators that really ran, on the CPU. They are what takes time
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


class NeedsValues(BaseException):
    """The step reads something that shapes cannot tell. Not an Exception, so that the step cannot swallow it."""

    def __init__(self, reader: str) -> None:
        super().__init__(reader)
        self.reader, self.frames = reader, model_frames()


class UnknownFloat(float):
    """The `.item()` of an unknown value. It can be logged and summed, but nothing can be decided by it."""

    def _unknown(self, *_: object) -> "UnknownFloat":
        return self

    def _decide(self, *_: object) -> NoReturn:
        raise NeedsValues("a decision on the result of `item`")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _unknown
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __neg__ = __abs__ = _unknown
    __pow__ = __rpow__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = _decide
    __int__ = __trunc__ = __floor__ = __ceil__ = _decide

    def __round__(self, digits: Any = None) -> Any:
        return self._decide() if digits is None else self


def worth_keeping(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() <= _MOST_BYTES[tensor.is_floating_point()]


class Values:
    """With `everything`, no tensor is too large to keep, so a forward pass on known weights really runs."""

    def __init__(self, memory: DeviceMemory, everything: bool) -> None:
        self._memory, self.everything = memory, everything

    def known(self, tensor: Tensor) -> bool:
        if not tensor.is_meta or tensor.numel() == 0:
            return True
        holding = self._memory.holding(tensor)
        return holding is not None and holding.contents is not None

    def read(self, tensor: Tensor) -> Tensor:
        """A host tensor that shares the known bytes, so that writing to it keeps them up to date.

        Unknown numbers read as 1, which is finite and can be divided by, masks as all true, and indices as 0.
        """
        if not tensor.is_meta:
            return tensor
        contents = self._memory.hold(tensor).contents
        if contents is None:
            guess = tensor.is_floating_point() or tensor.dtype == torch.bool
            return torch.full(tensor.shape, guess, dtype=tensor.dtype, device="cpu")
        blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return blank.set_(contents, tensor.storage_offset(), tensor.shape, tensor.stride())

    def write(self, tensor: Tensor, value: Tensor) -> None:
        if value.shape == tensor.shape and self.reserve(tensor):
            self.read(tensor).copy_(value)

    def reserve(self, tensor: Tensor) -> bool:
        """Give it a host copy that has yet to be filled, if it is worth one."""
        if is_kept := self.everything or worth_keeping(tensor):
            self._memory.hold(tensor).contents = torch.UntypedStorage(tensor.untyped_storage().nbytes())
        return is_kept

    def forget(self, tensor: Tensor) -> None:
        if holding := self._memory.holding(tensor):
            holding.contents = None

    def compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on the host copies of its arguments."""
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": torch.device("cpu")}
        on_host = _ON_HOST.get(operator.overloadpacket.__name__, operator)
        self._memory.computed_bytes += sum(tensor.nbytes for tensor in tensors_in(args))
        return on_host(*replace(args, self.read), **replace(kwargs, self.read))

    def follow(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any, written: list[Tensor]) -> None:
        """Bring the host copies up to date after an operator whose arguments were all known."""
        outputs = [] if written else tensors_in(result)
        if not (self.everything or all(map(worth_keeping, outputs))):
            return
        try:
            computed = tensors_in(self.compute(operator, args, kwargs))
        except (RuntimeError, IndexError):  # no CPU kernel takes these arguments: the values become unknown
            for tensor in written:
                self.forget(tensor)
            return
        for tensor, value in zip(outputs, computed, strict=False):
            self.write(tensor, value)


class KeepingIndices(TorchFunctionMode):
    """torch drops the numbers of `x[[1, 0]]` on their way to a meta tensor, so they are sent ahead."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("__getitem__", "__setitem__") and args[0].is_meta:
            index = tuple(map(_sent, args[1])) if type(args[1]) is tuple else _sent(args[1])
            args = (args[0], index, *(_assigned(value, args[0]) for value in args[2:]))
        return function(*args, **kwargs or {})


def _sent(index: Any) -> Any:
    is_list = isinstance(index, list | tuple | range) and len(index) and not isinstance(index[0], slice | Tensor)
    is_array = type(index).__name__ == "ndarray" and index.ndim
    return torch.as_tensor(index, device="cuda") if is_list or is_array else index


def _assigned(value: Any, target: Tensor) -> Any:
    return torch.tensor(value, dtype=target.dtype, device="cpu") if isinstance(value, int | float) else value


def _flash(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    return _efficient(query, key, value, None, False, *rest, **options)


def _efficient(query: Tensor, key: Tensor, value: Tensor, bias: Any, *rest: Any, scale: Any = None) -> Tensor:
    """`rest` is whether to compute the logsumexp, the dropout and `is_causal`, without trailing defaults."""
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    is_causal = any(rest[2:3]) and bias is None
    return F.scaled_dot_product_attention(query, key, value, bias, is_causal=is_causal, scale=scale)


def _lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, *biases: Tensor | None) -> tuple[Tensor, Tensor]:
    admit, keep, candidate, emit = sum((bias for bias in biases if bias is not None), inputs + hidden).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Tensor:
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    reset, update, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    return torch.lerp((inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh(), state, update)


def _widened(softmax: Any) -> Any:
    return lambda x, dim, to_float: softmax(x.float() if to_float else x, dim, False)


# Operators that only CUDA has. These compute the outputs that a forward pass goes on to use.
_ON_HOST: dict[str, Any] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_fused_rms_norm": lambda *args: F.rms_norm(*args),
    "_softmax": _widened(torch._softmax),
    "_log_softmax": _widened(torch._log_softmax),
}
