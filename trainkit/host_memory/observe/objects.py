"""Inspects Python objects, and estimates their size, without running any of the user's code.

Types are tested with `issubclass(type(x), ...)`, because `isinstance` would call a proxy's `__class__`.
Only a sample of a container's items is read, because a forked worker copies every page that it reads.
"""

import gc
import inspect
import io
import logging
import mmap
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from itertools import islice, takewhile
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any, TypeVar

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.host_memory.records import Holder, Trait

_T = TypeVar("_T")
CONTAINERS = (list, dict, tuple, deque, set, frozenset)
BUILTIN_CONTAINERS = frozenset({*CONTAINERS, OrderedDict})
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_NOT_DATA = (type, ModuleType, BuiltinFunctionType, CodeType, FrameType, Enum, logging.Logger)
FEW = 24  # a container with more items than this is sampled
_RUNS, _RUN_LENGTH = 8, 3
_FRAME_AND_THIS_FUNCTION = 3  # references, with the argument of `getrefcount`
# The number of figures is enough for a diagnosis, so their contents are not searched.
_FIGURES = {("matplotlib.figure", "Figure"), ("matplotlib.backend_bases", "FigureManagerBase")}


@dataclass(frozen=True)
class Buffer:
    """The memory behind a tensor or array. `visible_bytes` is the part that this view of it shows."""

    address: int
    bytes: int
    visible_bytes: int
    traits: frozenset[Trait] = frozenset({"array", "numpy"})


def per_type(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """`functools.cache`, typed so that it takes classes."""
    return cache(function)


@per_type
def is_metric(kind: type) -> bool:
    return {"update", "reset"} <= {name for base in kind.__mro__ for name in vars(base)}


def is_a(value: object, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def is_data(value: object) -> bool:
    return _is_data(type(value))


@per_type
def _is_data(kind: type) -> bool:
    """Exclude trainkit's observers too, which can be reached through the hooks that they register."""
    return not issubclass(kind, _NOT_DATA) and not str(kind.__module__).startswith(
        ("trainkit.inject.", "trainkit.host_memory.")
    )


def is_ndarray(value: object) -> bool:
    return "numpy" in sys.modules and is_a(value, sys.modules["numpy"].ndarray)


def is_container(value: Any) -> bool:
    return is_a(value, CONTAINERS) or (is_ndarray(value) and value.dtype == object)


def _builtin_type(container: object) -> Any:
    return next(kind for kind in (OrderedDict, *CONTAINERS) if is_a(container, kind))


def length(container: Any) -> int:
    return container.size if is_ndarray(container) else _builtin_type(container).__len__(container)


def claimed_length(value: Any) -> int | None:
    """`len` of a loader, dataset or iterator, which may have none or refuse."""
    with suppress(Exception):
        return len(value) if isinstance(value, Sized) else None
    return None


def sample(container: Any) -> list[list[Any]]:
    """Return a few runs of consecutive items, or all items as one run. A mapping's items are (key, value).

    Only the ends of a dict or set are read, because reaching the middle would change every item's reference count.
    """
    count = length(container)
    if is_ndarray(container):
        item = container.flat.__getitem__
    elif issubclass(kind := _builtin_type(container), dict):
        items = kind.items(container)
        if count <= FEW:
            return [list(items)]
        return [list(islice(items, FEW // 2)), list(islice(reversed(items), FEW // 2))]
    elif count <= FEW or kind in (set, frozenset):
        return [list(islice(kind.__iter__(container), FEW))]
    else:
        item = kind.__getitem__.__get__(container)
    if count <= FEW:
        return [[item(index) for index in range(count)]]
    starts = ((count - _RUN_LENGTH) * run // (_RUNS - 1) for run in range(_RUNS))
    return [[item(start + offset) for offset in range(_RUN_LENGTH)] for start in starts]


def holds_scalars(container: Any) -> bool:
    return all(type(item) is torch.Tensor and item.dim() == 0 for run in sample(container) for item in run)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables. Before Python 3.13 the frame keeps one too, which would keep them alive."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or "locals" in code.co_names:  # it would change what `locals()` gave
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_ours = sys.getrefcount(snapshot) == _FRAME_AND_THIS_FUNCTION
    if type(snapshot) is dict and is_ours and frame.f_trace is None:  # a debugger writes the copy back
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def buffer_of(value: Any) -> Buffer | None:
    if is_a(value, torch.Tensor):
        return _tensor_buffer(value)
    if not is_ndarray(value) or value.dtype == object:
        return None
    owner = value
    while is_ndarray(owner) and owner.base is not None:
        owner = owner.base
    if is_a(owner, torch.Tensor):
        whole = _tensor_buffer(owner)
        return Buffer(whole.address, whole.bytes, min(value.nbytes, whole.bytes), whole.traits | {"numpy"})
    if is_a(owner, mmap.mmap):  # pages of a file, which the system can free at any time
        return Buffer(id(owner), 0, 0, frozenset({"file"}))
    if is_ndarray(owner):
        return Buffer(owner.__array_interface__["data"][0], owner.nbytes, value.nbytes)
    return Buffer(id(owner), max(value.nbytes, len(owner) if is_a(owner, bytes | bytearray) else 0), value.nbytes)


def _tensor_buffer(tensor: torch.Tensor) -> Buffer:
    traits: set[Trait] = {"array"}
    with torch._C.DisableTorchFunction():
        if tensor.grad_fn is not None:
            traits.update(("graph", "opaque"))
        try:
            storage = tensor.untyped_storage()
            address, size = storage.data_ptr(), 0 if tensor.is_meta else storage.nbytes()
        except RuntimeError:  # sparse, nested and wrapper tensors have no single storage
            return Buffer(id(tensor), 0, 0, frozenset({*traits, "opaque"}))
        if tensor.is_cuda:
            traits.add("cuda")
        elif storage.is_shared():
            traits.add("shared")
        elif torch.cuda.is_initialized() and tensor.is_pinned():
            traits.add("pinned")
        return Buffer(address, size, min(size, tensor.numel() * tensor.element_size()), frozenset(traits))


@per_type
def known_trait(kind: type) -> Trait | None:
    if issubclass(kind, _BaseDataLoaderIter):
        return "iterator"
    if issubclass(kind, mmap.mmap | io.FileIO | io.BufferedReader | io.BufferedWriter | io.TextIOWrapper):
        return "file"
    return "figure" if any((base.__module__, base.__name__) in _FIGURES for base in kind.__mro__) else None


@per_type
def hides_memory(kind: type) -> bool:
    """Whether this is an extension type, such as a decoder or Pillow's image core, of unknown true size."""
    package = str(kind.__module__).partition(".")[0]
    if package == "builtins":  # extension types that name no module land here too
        return kind.__name__.startswith("Imaging") or kind.__name__ == "PyCapsule"
    known = package in sys.stdlib_module_names or package in ("numpy", "torch")
    return not known and not kind.__dictoffset__ and not hasattr(kind, "__slots__")


@per_type
def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    owners = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [(name, slot) for base in owners for name, slot in vars(base).items() if is_a(slot, MemberDescriptorType)]


def attributes(value: object) -> Iterator[tuple[str, Any]]:
    with suppress(AttributeError, TypeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for name, slot in _slots(type(value)):
        with suppress(AttributeError):
            yield name, slot.__get__(value)


def referents(value: object) -> list[Any]:
    """What an object without attributes refers to: a cell's content, an `islice`'s source."""
    return gc.get_referents(value)[:FEW]


def own_size(value: object) -> int:
    """An object's size without what it refers to."""
    kind: Any = type(value)
    if kind in ATOMS or kind in BUILTIN_CONTAINERS or kind is bytearray or kind.__module__ in ("array", "_io"):
        return sys.getsizeof(value)
    if is_a(value, CONTAINERS):
        return _builtin_type(value).__sizeof__(value)
    return kind.__basicsize__ + (100 if kind.__dictoffset__ else 0)


_OBJECTS_PER_ITEM = 200
_PAGE = 4096
_TENSOR_HEADER = 400  # the Python object, TensorImpl and StorageImpl
_ARRAY_HEADER = 130


class Sizer:
    """Estimates the size of one holder. Objects and buffers that have their own variable are not counted."""

    def __init__(self, named_objects: set[int], named_buffers: set[int]) -> None:
        self._bytes = self._visible_bytes = self._object_bytes = self._heaviest_item_bytes = 0.0
        self._traits: set[Trait] = set()
        self._named_objects = named_objects
        self._named_buffers = named_buffers
        self._objects: dict[int, object] = {}  # kept alive, so that no id is used twice
        self._buffers: set[int] = set()
        self._allowance = 0

    def measure(self, holder: Holder, container: Any) -> Holder:
        self._objects[id(container)] = container
        self._add_object(own_size(container), 1)
        self._items(container, 1, top=True)
        if holder.label.endswith("hooks") and holder.name.startswith("_"):
            self._traits.update(("hook", "opaque"))
        return replace(
            holder,
            holds_scalars=holder.kind == "sequence" and "array" in self._traits and holds_scalars(container),
            bytes=round(self._bytes),
            visible_bytes=round(self._visible_bytes),
            object_bytes=round(self._object_bytes),
            heaviest_item_bytes=round(self._heaviest_item_bytes),
            traits=frozenset(self._traits),
        )

    def _items(self, container: Any, times: float, top: bool = False) -> None:
        count, runs = length(container), sample(container)
        sampled = count > FEW
        # The first item of a run is not counted. It only marks the objects that the next items share with it.
        each = times * count / sum(len(run) - 1 for run in runs) if sampled else times
        for run in runs:
            for position, item in enumerate(run):
                if top:
                    self._allowance = _OBJECTS_PER_ITEM
                before = self._bytes
                for part in item if is_a(container, dict) else (item,):
                    self._visit(part, 0 if sampled and position == 0 else each, sampled)
                if top:
                    self._heaviest_item_bytes = max(self._heaviest_item_bytes, (self._bytes - before) / each)

    def _visit(self, value: Any, times: float, sampled: bool) -> None:
        kind = type(value)
        if id(value) in self._objects or id(value) in self._named_objects or value is None:
            return
        self._objects[id(value)] = value
        if kind in ATOMS:
            if kind is not bool and not (kind is int and -5 <= value <= 256):
                self._add_object(own_size(value), times)
            return
        self._allowance -= 1
        if self._allowance < 0:
            self._traits.add("opaque")
        elif not is_data(value):
            return
        elif buffer := buffer_of(value):
            self._add_object(_TENSOR_HEADER if is_a(value, torch.Tensor) else _ARRAY_HEADER, times)
            self._add_buffer(buffer, times, sampled)
        elif trait := known_trait(kind):
            self._traits.update((trait, "opaque"))
        else:
            self._add_object(own_size(value), times)
            if is_container(value):
                self._items(value, times)
                return
            if is_a(value, logging.Handler):
                self._traits.add("handler")
            if hides_memory(kind):
                self._traits.add("opaque")
            for part in _parts(value):
                self._visit(part, times, sampled)

    def _add_object(self, size: int, times: float) -> None:
        self._bytes += size * times
        self._visible_bytes += size * times
        self._object_bytes += min(size, _PAGE) * times

    def _add_buffer(self, buffer: Buffer, times: float, sampled: bool) -> None:
        if buffer.address in self._named_buffers:
            return
        self._traits.update(buffer.traits)
        self._visible_bytes += buffer.visible_bytes * times
        if buffer.address not in self._buffers:
            self._buffers.add(buffer.address)
            self._bytes += buffer.bytes * times
        elif sampled:  # rows of one storage: how many share it is not known
            self._bytes += buffer.visible_bytes * times
            self._traits.update(("slice", "opaque"))


def _parts(value: Any) -> list[Any]:
    if is_a(value, FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__]
    if is_a(value, MethodType):
        return [value.__self__]
    if is_a(value, TracebackType):
        frame = value.tb_frame
        return [value.tb_next, None if frame.f_locals is frame.f_globals else frame.f_locals]
    parts = [part for _, part in attributes(value)]
    if is_a(value, BaseException):
        return [*parts, value.args, value.__traceback__]
    return parts or referents(value)


class _Marker:
    def __init__(self, step: int) -> None:
        self.step = step


class GraphAges:
    """Finds out how many steps' autograd graphs a tensor keeps alive, without searching the graphs.

    Each scan attaches a marker to the tensor's newest node. If an old marker still exists, so does its graph.
    """

    def __init__(self) -> None:
        self._markers: defaultdict[str, list[weakref.ref[_Marker]]] = defaultdict(list)

    def steps_kept(self, path: str, node: Any, step: int) -> int:
        """The number of steps from the oldest graph of `path` that is still alive, without a gap, to `node`."""
        newest = node.metadata.setdefault("trainkit", _Marker(step))
        references = self._markers[path]
        references.append(weakref.ref(newest))
        alive = list(takewhile(bool, (reference() for reference in reversed(references))))
        return 1 + newest.step - min(marker.step for marker in alive if marker)
