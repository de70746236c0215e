"""Estimates what a container keeps alive, from a sample of its items.

Reading every item would cost a forked worker a copy of every page, which is one of the faults to be found.
"""

import logging
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from types import FunctionType, MethodType, TracebackType
from typing import Any

import torch

from trainkit.host_memory.observe import objects
from trainkit.host_memory.records import Trait

_OBJECTS_PER_ITEM = 200
_PAGE = 4096
_TENSOR_HEADER = 400  # the Python object, TensorImpl and StorageImpl
_ARRAY_HEADER = 130


@dataclass
class HeldSize:
    bytes: float = 0
    visible_bytes: float = 0
    object_bytes: float = 0
    heaviest_item_bytes: float = 0
    traits: set[Trait] = field(default_factory=set)


class Sizer:
    """Sizes one holder. Objects and buffers that have a variable of their own are not charged to it."""

    def __init__(self, named_objects: set[int], named_buffers: set[int]) -> None:
        self._size = HeldSize()
        self._named_objects = named_objects
        self._named_buffers = named_buffers
        self._objects: dict[int, object] = {}  # kept alive, so that no id is used twice
        self._buffers: set[int] = set()
        self._allowance = 0

    def measure(self, container: Any) -> HeldSize:
        self._objects[id(container)] = container
        self._add_object(objects.own_size(container), 1)
        self._items(container, 1, top=True)
        return self._size

    def _items(self, container: Any, times: float, top: bool = False) -> None:
        count, runs = objects.length(container), objects.sample(container)
        sampled = count > objects.FEW
        # A run's first item only marks what its neighbours share with it, which must not be multiplied.
        each = times * count / sum(len(run) - 1 for run in runs) if sampled else times
        for run in runs:
            for position, item in enumerate(run):
                if top:
                    self._allowance = _OBJECTS_PER_ITEM
                before = self._size.bytes
                for part in item if objects.is_a(container, dict) else (item,):
                    self._visit(part, 0 if sampled and position == 0 else each, sampled)
                if top:
                    self._size.heaviest_item_bytes = max(
                        self._size.heaviest_item_bytes, (self._size.bytes - before) / each
                    )

    def _visit(self, value: Any, times: float, sampled: bool) -> None:
        kind = type(value)
        if id(value) in self._objects or id(value) in self._named_objects or value is None:
            return
        self._objects[id(value)] = value
        if kind in objects.ATOMS:
            if kind is not bool and not (kind is int and -5 <= value <= 256):
                self._add_object(objects.own_size(value), times)
            return
        self._allowance -= 1
        if self._allowance < 0:
            self._size.traits.add("opaque")
        elif not objects.is_data(value):
            return
        elif buffer := objects.buffer_of(value):
            self._add_object(_TENSOR_HEADER if objects.is_a(value, torch.Tensor) else _ARRAY_HEADER, times)
            self._add_buffer(buffer, times, sampled)
        elif trait := objects.telling_trait(kind):
            self._size.traits.update((trait, "opaque"))
        else:
            self._add_object(objects.own_size(value), times)
            if objects.is_container(value):
                self._items(value, times)
                return
            if objects.is_a(value, logging.Handler):
                self._size.traits.add("handler")
            if objects.hides_memory(kind):
                self._size.traits.add("opaque")
            for part in _parts(value):
                self._visit(part, times, sampled)

    def _add_object(self, size: int, times: float) -> None:
        self._size.bytes += size * times
        self._size.visible_bytes += size * times
        self._size.object_bytes += min(size, _PAGE) * times

    def _add_buffer(self, buffer: objects.Buffer, times: float, sampled: bool) -> None:
        if buffer.address in self._named_buffers:
            return
        self._size.traits.update(buffer.traits)
        self._size.visible_bytes += buffer.visible_bytes * times
        if buffer.address not in self._buffers:
            self._buffers.add(buffer.address)
            self._size.bytes += buffer.bytes * times
        elif sampled:  # rows of one storage: how many share it is not known
            self._size.bytes += buffer.visible_bytes * times
            self._size.traits.update(("slice", "opaque"))


def _parts(value: Any) -> list[Any]:
    if objects.is_a(value, FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__]
    if objects.is_a(value, MethodType):
        return [value.__self__]
    if objects.is_a(value, TracebackType):
        frame = value.tb_frame
        return [value.tb_next, None if frame.f_locals is frame.f_globals else frame.f_locals]
    parts = [part for _, part in objects.attributes(value)]
    if objects.is_a(value, BaseException):
        return [*parts, value.args, value.__traceback__]
    return parts or objects.referents(value)


class _Marker:
    def __init__(self, step: int) -> None:
        self.step = step


class GraphAges:
    """Finds out how many steps' autograd graphs a tensor keeps, without walking them.

    Each census leaves a marker on the tensor's newest node. A marker that outlives its step shows an old graph alive.
    """

    def __init__(self) -> None:
        self._markers: defaultdict[str, list[weakref.ref[_Marker]]] = defaultdict(list)

    def steps_kept(self, path: str, node: Any, step: int) -> int:
        """The steps that are spanned by `node` and the unbroken run of living graphs that `path` held before it."""
        newest = node.metadata.setdefault("trainkit", _Marker(step))
        references = self._markers[path]
        references.append(weakref.ref(newest))
        alive = list(takewhile(bool, (reference() for reference in reversed(references))))
        return 1 + newest.step - min(marker.step for marker in alive if marker)
