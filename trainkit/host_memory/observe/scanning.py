"""Searches from the user's variables for objects that can hold memory.

The search is breadth first, so each holder gets its shortest path. It visits a limited number of objects.
"""

import argparse
import gc
import itertools
import queue
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import _lru_cache_wrapper
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from trainkit.host_memory.observe import objects, roots
from trainkit.host_memory.observe.objects import GraphAges, Sizer
from trainkit.host_memory.records import Holder, Kind, Trait
from trainkit.inject.frames import is_torch_or_python, is_user_file, label_of

MOST_OBJECTS = 20_000
MOST_HOLDERS = 1_000
_MOST_LIBRARY_GLOBALS = 5_000
_LIBRARY_DEPTH = 4  # how far to follow attributes into classes that are not the user's
_SMALL_ATOMS = objects.ATOMS - {str, bytes}
_LARGE = 64 * 1024  # a lone array or string smaller than this is not listed
_MOST_CACHE_ENTRIES = 100_000  # a bounded lru_cache can only be read whole


class _HolderPlace(NamedTuple):
    path: str
    label: str
    name: str
    library_depth: int = 0
    in_container: bool = False
    metric: str = ""
    in_dataset: bool = False
    local_to: str = ""

    def attribute(self, name: str, owner: str | None) -> "_HolderPlace":
        """`owner` is the user's class or function that the attribute belongs to, and None in a library."""
        depth = 0 if owner else self.library_depth + 1
        name_in_source = name if owner or name.endswith("hooks") else self.name
        label = f"{owner or self.label}.{name}"
        return _HolderPlace(
            f"{self.path}.{name}", label, name_in_source, depth, self.in_container, self.metric, self.in_dataset
        )

    def item(self, key: object) -> "_HolderPlace":
        suffix = f"[{key!r:.40}]"
        return self._replace(path=self.path + suffix, label=self.label + suffix, in_container=True)


@dataclass
class ScanHistory:
    """What each scan needs to know from the earlier ones. It refers to none of the job's objects."""

    graph_ages: GraphAges = field(default_factory=GraphAges)
    paths: dict[tuple[int, str], str] = field(default_factory=dict)  # the shortest path can change with the stack
    library_lengths: dict[str, int] = field(default_factory=dict)  # as first seen


class Scanner:
    """Makes one scan. Afterwards, `files` holds the source files of the code that it found."""

    def __init__(self, step: int, earlier: ScanHistory) -> None:
        self.numbers: dict[str, int] = {}
        self.files: set[str] = set()
        self._step = step
        self._earlier = earlier
        self._pending: deque[tuple[Any, _HolderPlace]] = deque()
        self._seen: dict[int, object] = {}
        self._named_objects: set[int] = set()
        self._named_buffers: set[int] = set()
        self._aliases: defaultdict[int, list[str]] = defaultdict(list)
        self._libraries: dict[str, None] = {}  # the modules that the user's variables come from
        self._holders: list[Holder] = []
        self._unsized: list[tuple[Holder, Any]] = []

    def holders(self, start: roots.Roots) -> dict[str, Holder]:
        for path, value in (*start.variables.items(), *roots.registries()):
            self._reach(value, _HolderPlace(path, path, path.rpartition(".")[2]))
        self._namespace(start.namespace)
        for name, module in roots.user_modules():
            self._namespace(vars(module), f"{name}.")
        self._drain()
        for frame in start.stack:
            self._running(frame)
            self._drain()
        for function, stacks in roots.threads().items():
            self._threads(function, stacks)
        self._drain()
        self._library_globals()
        self._measure_containers()
        return {holder.path: holder for holder in self._holders}

    def _drain(self) -> None:
        while self._pending:
            with suppress(Exception):  # an object that cannot be inspected must not end the user's job
                self._visit(*self._pending.popleft())

    def _reach(self, value: Any, place: _HolderPlace) -> None:
        if type(value) is int and place.library_depth == 0:
            self.numbers[place.label] = value
        elif type(value) in objects.ATOMS:
            if type(value) in (str, bytes) and len(value) >= _LARGE and not place.in_container:
                self._hold_array(place, len(value))
        elif id(value) not in self._seen and len(self._seen) < MOST_OBJECTS and place.library_depth <= _LIBRARY_DEPTH:
            self._seen[id(value)] = value
            self._pending.append((value, place))
            if not place.in_container:
                self._named_objects.add(id(value))
            if not place.library_depth:
                self._note_library(value)
        elif not place.library_depth and not place.in_container and type(value) in objects.BUILTIN_CONTAINERS:
            self._aliases[id(value)].append(place.name)

    def _note_library(self, value: Any) -> None:
        if type(value) is ModuleType:
            name = vars(value).get("__name__")
        else:
            is_definition = objects.is_a(value, type | FunctionType | _lru_cache_wrapper)
            name = getattr(value if is_definition else type(value), "__module__", None)
        if type(name) is str:
            self._libraries[name] = None

    def _library_globals(self) -> None:
        """Libraries have many global containers and few of them grow, so only those that have grown are measured."""
        found = (
            (module, f"{name}.{path}", value)
            for name, module in roots.library_modules(self._libraries)
            for path, value in _containers_of(module)
        )
        for module, path, value in itertools.islice(found, _MOST_LIBRARY_GLOBALS):
            is_cache = objects.is_a(value, _lru_cache_wrapper)
            length = value.cache_info().currsize if is_cache else objects.length(value)
            if length > self._earlier.library_lengths.setdefault(path, length) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self.files.add(str(module.__file__))
                place = _HolderPlace(path, path, path.rpartition(".")[2], _LIBRARY_DEPTH)
                with suppress(Exception):
                    (self._cached_entries if is_cache else self._container)(value, place)

    def _namespace(self, namespace: dict[str, Any], prefix: str = "") -> None:
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = namespace
            for name, value in list(namespace.items()):
                if not name.startswith("__"):
                    self._reach(value, _HolderPlace(prefix + name, prefix + name, name))

    def _hold(self, place: _HolderPlace, kind: Kind, items: int, container: Any = None, **fields: Any) -> None:
        holder = Holder(place.path, place.label, place.name, kind, items, **fields)
        holder = replace(holder, metric=place.metric, in_dataset=place.in_dataset, local_to=place.local_to)
        if container is None:
            self._holders.append(holder)
        elif items:
            self._unsized.append((holder, container))

    def _hold_array(self, place: _HolderPlace, size: int, traits: frozenset[Trait] = frozenset()) -> None:
        self._hold(place, "array", 1, bytes=size, visible_bytes=size, traits=traits)

    def _measure_containers(self) -> None:
        known_paths, self._earlier.paths = self._earlier.paths, {}
        if len(self._unsized) > MOST_HOLDERS:
            self._unsized.sort(key=lambda pair: -pair[0].items)
        for holder, container in self._unsized[:MOST_HOLDERS]:
            key = id(container), holder.label
            path = known_paths.get(key, holder.path) if holder.items > objects.FEW else holder.path
            self._earlier.paths[key] = path
            holder = replace(holder, path=path, aliases=tuple(dict.fromkeys(self._aliases.get(id(container), ()))))
            with suppress(RuntimeError, IndexError):  # another thread changed it
                self._holders.append(Sizer(self._named_objects, self._named_buffers).measure(holder, container))

    def _visit(self, value: Any, place: _HolderPlace) -> None:
        if objects.is_a(value, type):
            self._class(value)
        elif not objects.is_data(value) or objects.known_trait(type(value)):
            return
        elif buffer := objects.buffer_of(value):
            self._array(value, buffer, place)
        elif objects.is_container(value):
            self._container(value, place)
        elif objects.is_a(value, FunctionType):
            self._function(value, place)
        elif objects.is_a(value, MethodType):
            self._reach(value.__self__, place)
            self._reach(value.__func__, place)
        elif objects.is_a(value, GeneratorType):
            self._locals(value.gi_frame, value.__qualname__)
        elif objects.is_a(value, _lru_cache_wrapper):
            self._lru_cache(value, place)
        elif objects.is_a(value, itertools.cycle):
            self._cycle(value, place)
        elif objects.is_a(value, queue.Queue):
            self._hold(place, "queue", len(value.queue), value.queue, cap=value.maxsize or None)
        elif (size := objects.own_size(value)) >= _LARGE:  # bytearray, array.array, BytesIO
            self._hold_array(place, size)
        else:
            self._instance(value, place)

    def _array(self, value: Any, buffer: objects.Buffer, place: _HolderPlace) -> None:
        if not place.in_container:
            self._named_buffers.add(buffer.address)
        if "graph" in buffer.traits:
            steps = self._earlier.graph_ages.steps_kept(place.path, value.grad_fn, self._step)
            is_scalar = objects.holds_scalars([value])
            self._hold(place, "graph", steps, traits=frozenset({"graph", "opaque"}), holds_scalars=is_scalar)
        elif buffer.bytes >= _LARGE and not objects.is_a(value, torch.nn.Parameter) and "shared" not in buffer.traits:
            self._hold_array(place, buffer.bytes, buffer.traits)  # an array in shared memory cannot grow
        if objects.is_a(value, torch.Tensor) and value.requires_grad:
            if value._backward_hooks:
                self._reach(value._backward_hooks, place.attribute("_backward_hooks", None))
            if value.is_leaf and value.grad is not None and value.grad.grad_fn is not None:
                self._reach(value.grad, place.attribute("grad", None))

    def _container(self, container: Any, place: _HolderPlace) -> None:
        count = objects.length(container)
        if objects.is_a(container, dict | set):
            self._hold(place, "mapping", count, container, **_key_facts(container))
        else:
            self._hold(place, "sequence", count, container, cap=container.maxlen if type(container) is deque else None)
        if roots.is_user_class(type(container)):
            self._instance(container, place)
        if 0 < count <= objects.FEW and not objects.is_a(container, set | frozenset):
            (items,) = objects.sample(container)
            for index, item in enumerate(items):
                key, value = item if objects.is_a(container, dict) else (index, item)
                self._reach(value, place.item(key if type(key) in objects.ATOMS else index))

    def _instance(self, value: Any, place: _HolderPlace) -> None:
        kind = type(value)
        owner = kind.__name__ if roots.is_user_class(kind) else None
        attributes = dict(objects.attributes(value))
        if objects.is_a(value, torch.utils.data.Dataset):
            place = place._replace(in_dataset=True)
        if objects.is_a(value, argparse.Namespace):
            self.numbers |= {f"{place.label}.{name}": part for name, part in attributes.items() if type(part) is int}
        if objects.is_metric(kind):
            place = place._replace(metric=place.name)
        if objects.is_a(value, torch.nn.Module):
            place = place._replace(library_depth=0)
            for registry in ("_modules", "_parameters", "_buffers"):
                attributes.update(attributes.pop(registry, {}))
        for name, part in attributes.items():
            is_setting = type(part) in _SMALL_ATOMS and not (owner and type(part) is int)
            if not is_setting and (type(part) not in objects.BUILTIN_CONTAINERS or part):
                inner = place.attribute(str(name), owner)
                # The user's object inside a library's wrapper, such as a DataLoader, is searched in full.
                self._reach(part, inner._replace(library_depth=0) if roots.is_user_class(type(part)) else inner)
        if owner:
            self._class(kind)
        elif not attributes:
            for part in objects.referents(value):
                self._reach(part, place._replace(library_depth=place.library_depth + 1))

    def _class(self, kind: type) -> None:
        for base in filter(roots.is_user_class, kind.__mro__):
            if id(base.__mro__) not in self._seen:
                self._seen[id(base.__mro__)] = base.__mro__
                place = _HolderPlace(base.__name__, base.__name__, base.__name__)
                for name, value in list(vars(base).items()):
                    inner = value.__func__ if objects.is_a(value, staticmethod | classmethod) else value
                    if not name.startswith("__") or objects.is_a(inner, FunctionType | _lru_cache_wrapper):
                        self._reach(inner, place.attribute(name, base.__name__))

    def _function(self, function: FunctionType, place: _HolderPlace) -> None:
        code = function.__code__
        if not is_user_file(code.co_filename):
            self._reach(vars(function).get("__wrapped__"), place)
            return
        self._globals(code.co_filename, function.__globals__)
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        variables = {**dict(defaults), **(function.__kwdefaults__ or {}), **vars(function)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[name] = cell.cell_contents
        for name, value in variables.items():
            self._reach(value, place.attribute(name, function.__name__))

    def _globals(self, file: str, namespace: dict[str, Any]) -> None:
        self.files.add(file)
        module = str(namespace.get("__name__", "__main__"))
        self._namespace(namespace, "" if module in roots.SCRIPT_MODULES else f"{module}.")

    def _running(self, frame: FrameType) -> None:
        """Search a function on the main thread's stack. A library's function may be the only path to a Trainer."""
        code = frame.f_code
        if is_user_file(code.co_filename) or frame.f_globals.get("__name__") in roots.SCRIPT_MODULES:
            self._globals(code.co_filename, frame.f_globals)
            self._drain()
            self._locals(frame, code.co_name, is_running=True)
        elif not is_torch_or_python(code.co_filename):
            self._locals(frame, code.co_name)

    def _locals(self, frame: FrameType | None, function: str, is_running: bool = False) -> None:
        if frame is not None:
            depth = 0 if is_running or is_user_file(frame.f_code.co_filename) else 1
            for name, value in objects.locals_of(frame).items():
                path = type(value).__name__ if name == "self" else f"{function}.{name}"
                self._reach(value, _HolderPlace(path, path, name, depth, local_to=function if is_running else ""))

    def _lru_cache(self, cached: Any, place: _HolderPlace) -> None:
        self._reach(cached.__wrapped__, place)
        if is_user_file(cached.__wrapped__.__code__.co_filename):
            self._cached_entries(cached, place)
        else:
            del self._seen[id(cached)]  # it will be found again among its library's globals

    def _cached_entries(self, cached: Any, place: _HolderPlace) -> None:
        info = cached.cache_info()
        if info.maxsize is not None and info.currsize > _MOST_CACHE_ENTRIES:
            self._hold(place, "lru_cache", info.currsize, cap=info.maxsize, traits=frozenset({"opaque"}))
            return
        parts = gc.get_referents(cached)
        table = next(
            p for p in reversed(parts) if type(p) is dict and len(p) == info.currsize and p is not vars(cached)
        )
        # With a maxsize the table holds links, and the keys and results are among the wrapper's own referents.
        entries = table if info.maxsize is None else list(filter(objects.is_data, parts))[: 2 * info.currsize]
        self._hold(place, "lru_cache", info.currsize, entries, cap=info.maxsize, **_key_facts(table))

    def _cycle(self, cycle: Any, place: _HolderPlace) -> None:
        parts = objects.referents(cycle)
        saved = next(part for part in parts if type(part) is list)
        source = next((part for part in parts if part is not saved and objects.is_data(part)), None)
        self._hold(place, "cycle", len(saved), saved, cap=objects.claimed_length(saved if source is None else source))
        self._reach(source, place)

    def _threads(self, function: str, stacks: list[list[FrameType]]) -> None:
        frames = [frame for stack in stacks for frame in stack]
        users = [frame for frame in frames if is_user_file(frame.f_code.co_filename)]
        self.files.update(frame.f_code.co_filename for frame in users)
        line = next(((label_of(f.f_code.co_filename), f.f_lineno) for f in users), None)
        place = _HolderPlace(f"threads running {function}", function, function.rpartition(".")[2])
        held = [[list(objects.locals_of(frame).values()) for frame in stack] for stack in stacks]
        self._hold(place, "thread", len(held), held, line=line)
        if len(stacks) == 1:
            for frame in users:
                self._locals(frame, function)


def _containers_of(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """A library module's containers and caches, and those of its own classes and their instances."""
    for name, value in list(vars(module).items()):
        kind = value if objects.is_a(value, type) else type(value)
        is_own = vars(kind).get("__module__") == module.__name__
        parts = [(f"{name}.{key}", part) for key, part in objects.attributes(value)] if is_own else [(name, value)]
        for path, part in parts:
            if objects.is_a(part, list | dict | set | deque | _lru_cache_wrapper) and not name.startswith("__"):
                yield path, part


def _key_facts(mapping: Any) -> dict[str, Any]:
    keys = [item[0] if objects.is_a(mapping, dict) else item for run in objects.sample(mapping) for item in run]
    # lru_cache wraps the arguments in a tuple or list, with `self` first if it caches a method.
    parts = [part for key in keys for part in (key[:8] if objects.is_a(key, tuple | list) else (key,))]
    parts = [part for part in parts if not roots.is_user_class(type(part))]
    whole = len(parts) == len(keys) and all(type(part).__name__ in ("int", "int32", "int64") for part in parts)
    floats = {part for part in parts if objects.is_a(part, float)}
    return {
        "largest_index": int(max(parts)) if parts and whole else None,
        "float_keys": len(floats) >= len(keys) >= objects.FEW // 2,
    }
