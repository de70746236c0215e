"""Sends a cell's functions, classes and objects to ranks and their spawned workers, and sends results back."""

import ctypes
import functools
import inspect
import io
import linecache
import marshal
import multiprocessing
import os
import pickle
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from trainkit.errors import BadInput
from trainkit.inject import edits, frames
from trainkit.inject.frames import SOURCE_MODULE
from trainkit.run import host_meter
from trainkit.run.imports import Import, imports_in
from trainkit.run.source import PLAIN_DUMP, Source, notebook_globals
from trainkit.units import MiB, format_bytes

MOST_TRIES = 3000
MOST_ITEMS = 300
DEEPEST = 30
_CACHED_FUNCTION = type(functools.cache(len))
_LARGE_STORAGE = MiB


@dataclass(frozen=True)
class Payload:
    data: bytes
    imports: list[Import]  # what unpacking and running it will import
    folder: str | None  # a source file's folder, where its own modules are
    start_method: str | None  # of DataLoader workers, if the kernel has chosen another than the default


class Shipper(cloudpickle.Pickler):
    """cloudpickle that keeps source lines, and notes what went by value and what must be imported."""

    def __init__(self, file: Any, protocol: int | None = None) -> None:
        super().__init__(file, protocol)
        self.definitions: list[Any] = []
        self.imports: dict[Import, None] = {}
        self._sources: dict[str, tuple[str, str, list[str]]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop the file name, and with it the lines
            self.imports.update(dict.fromkeys(imports_in(obj)))
            name = obj.co_filename
            if name not in self._sources:
                self._sources[name] = (name, frames.label_of(name), linecache.getlines(name))
            return _load_code, (marshal.dumps(obj), self._sources[name])
        if isinstance(obj, _CACHED_FUNCTION) and obj.__module__ == "__main__":
            return _cache_again, (obj.__wrapped__, obj.cache_parameters())
        reduced = super().reducer_override(obj)
        if isinstance(obj, ModuleType):
            self.imports[obj.__name__, ()] = None
        elif isinstance(obj, type | FunctionType):
            if reduced is not NotImplemented:
                self.definitions.append(obj)
            elif isinstance(obj.__module__, str):
                self.imports[obj.__module__, ()] = None
        return reduced


def _load_code(data: bytes, source: tuple[str, str, list[str]]) -> CodeType:
    if source[2]:
        frames.remember_source(*source)
    return edits.function_code(marshal.loads(data), *source[1:])


def _cache_again(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def pack(shipped: dict[str, Any] | Source) -> tuple[Payload, list[Any]]:
    """The payload, and the functions and classes that went in it by value."""
    file = io.BytesIO()
    shipper = Shipper(file)
    if isinstance(shipped, Source):
        shipper.globals_ref[id(vars(sys.modules["__main__"]))] = _Call(notebook_globals)
    try:
        shipper.dump((shipped, shipper.definitions))  # the list has filled by the time its turn comes
    except Exception as error:
        named = shipped.inherited if isinstance(shipped, Source) else shipped
        culprit = _name_the_culprit(named, error, lambda part: Shipper(io.BytesIO()).dump(part))
        raise BadInput(
            f"Cannot send {culprit}. Create it inside the function that uses it, "
            "or define everything in one %%trainkit cell or in a file."
        ) from None
    imports, folder = list(shipper.imports), None
    if isinstance(shipped, Source):
        folder = shipped.folder
        imports += imports_in(compile(shipped.text, shipped.filename, "exec", dont_inherit=True))
    method = multiprocessing.get_start_method(allow_none=True)
    chosen = None if method == multiprocessing.get_all_start_methods()[0] else method
    return Payload(file.getvalue(), imports, folder, chosen), shipper.definitions


def unpack(payload: Payload) -> tuple[Any, list[Any]]:
    """In a rank: the shipped object, and the definitions that came by value."""
    if payload.start_method:
        multiprocessing.set_start_method(payload.start_method, force=True)
    try:
        shipped, definitions = pickle.loads(payload.data)
    except (ModuleNotFoundError, AttributeError) as error:
        raise BadInput(f"What was sent cannot be rebuilt in a new process: {error}") from error
    publish_in_main(definitions)
    return shipped, definitions


def publish_in_main(definitions: list[Any]) -> None:
    """Let plain pickle find a cell's classes by name, as DataLoader's queues and `torch.save` need."""
    for definition in definitions:
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)


def _storage_in(buffer: bytearray, dtype: Any) -> Any:
    import torch

    untyped = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def pack_result(result: object, definitions: list[Any], folder: Path) -> Path:
    """Write it to a file. Shipped classes go as references, so that loading it cannot redefine the cell's own."""
    places = {id(definition): place for place, definition in enumerate(definitions)}
    torch = sys.modules["torch"]

    class ResultPickler(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return places.get(id(obj))

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, torch.Tensor) and obj.is_cuda:  # the kernel should not need a CUDA context
                copy = obj.detach().cpu()
                is_parameter = isinstance(obj, torch.nn.Parameter)
                return (torch.nn.Parameter(copy, obj.requires_grad) if is_parameter else copy).__reduce_ex__(4)
            storage = obj._untyped_storage if type(obj) is torch.TypedStorage else None
            if storage is not None and storage.device.type == "cpu" and storage.nbytes() > _LARGE_STORAGE:
                # torch's own way makes a copy at each end.
                memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
                return _storage_in, (pickle.PickleBuffer(memory), obj.dtype)
            return super().reducer_override(obj)

    try:
        with open(path := folder / f"result-{os.getpid()}", "wb") as file:
            ResultPickler(file, protocol=5).dump(result)
        return path
    except OSError as error:
        raise BadInput(f"The function finished, but its result cannot be written to {folder}: {error}") from None
    except Exception as error:
        culprit = _name_the_culprit({"result": result}, error, lambda part: ResultPickler(io.BytesIO()).dump(part))
        raise BadInput(f"The function finished, but cannot send back {culprit}. Return plain data.") from None


def unpack_result(path: Path, definitions: list[Any]) -> Any:
    class ResultUnpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return definitions[place]

    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > host_meter.limits().usable_bytes:
            raise MemoryError(f"it is {format_bytes(size)}, which is more than this machine has free")
        return ResultUnpickler(file).load()


class _WorkerShipper(Shipper):
    # torch's reducers for shared memory, and multiprocessing's for queues, must still apply.
    dispatch_table = ChainMap(reduction.ForkingPickler._extra_reducers, Shipper.dispatch_table)  # type: ignore[attr-defined]


class _Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduced = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def install() -> None:
    """Send a cell's definitions by value to the processes that this one spawns."""
    reduction.dump = _dump


def _dump(obj: Any, file: Any, protocol: int | None = None) -> None:
    if not isinstance(obj, BaseProcess):
        return PLAIN_DUMP(obj, file, protocol)
    # A source is run again before anything else is loaded, as spawn does with a script.
    source = getattr(sys.modules.get(SOURCE_MODULE), "__source__", None)
    shipper = _WorkerShipper(file, protocol)
    shipper.dump(_Call(_arrive, source and _Call(Source.load, source), obj, shipper.definitions))


def _arrive(_source_globals: object, process: BaseProcess, definitions: list[Any]) -> BaseProcess:
    publish_in_main(definitions)
    install()
    return process


def _name_the_culprit(named: Mapping[str, object], error: Exception, dump: Callable[[object], None]) -> str:
    """Such as "`dataset.log` (of type TextIOWrapper), which does not pickle: ..."."""
    tried: dict[int, tuple[object, bool]] = {}  # holds the object, so that its id is not reused

    def fails(part: object) -> bool:
        if id(part) not in tried:
            try:
                dump(part)
                tried[id(part)] = (part, False)
            except Exception:
                tried[id(part)] = (part, True)
        return tried[id(part)][1]

    def search(path: str, part: object, depth: int) -> tuple[str, object] | None:
        if id(part) in tried or len(tried) > MOST_TRIES or not fails(part):
            return None
        if depth < DEEPEST:
            inner = list(islice(_parts(path, part), MOST_ITEMS))
            for inner_path, inner_part in inner:
                if found := search(inner_path, inner_part, depth + 1):
                    return found
            if any(tried.get(id(inner_part), (None, False))[1] for _, inner_part in inner):
                return None  # it fails only by leading back to something already under search
        return path, part

    for name, value in named.items():
        if found := search(name, value, 0):
            return f"`{found[0]}` (of type {type(found[1]).__name__}), which does not pickle: {error}"
    return f"{', '.join(f'`{name}`' for name in named)}: something in it does not pickle: {error}"


def _parts(path: str, whole: object) -> Iterator[tuple[str, object]]:
    if isinstance(whole, FunctionType):
        for name in (name for code in edits.nested_code(whole.__code__) for name in code.co_names):
            if name in whole.__globals__:
                yield name, whole.__globals__[name]
        for name, cell in zip(whole.__code__.co_freevars, whole.__closure__ or (), strict=True):
            yield name, getattr(cell, "cell_contents", None) if cell != type(cell)() else None
        for name, parameter in inspect.signature(whole, follow_wrapped=False).parameters.items():
            yield f"the default of {name}", parameter.default
    elif isinstance(whole, MethodType):
        yield path, whole.__self__
        yield path, whole.__func__
    elif isinstance(whole, dict):
        yield from ((f"{path}[{key!r:.40}]", value) for key, value in whole.items())
    elif isinstance(whole, list | tuple):
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(whole))
    elif type(whole).__module__ not in ("_io", "_thread", "ctypes") and not isinstance(whole, ModuleType):
        attributes = getattr(whole, "__dict__", {})
        yield from ((f"{path}.{name}", value) for name, value in attributes.items() if not _is_machinery(name))
        if not isinstance(whole, type):
            yield type(whole).__name__, type(whole)


def _is_machinery(name: str) -> bool:
    return name in ("__dict__", "__weakref__", "_abc_impl")
