"""Sending a cell's functions, classes and objects to ranks, and their results back."""

import ctypes
import functools
import io
import linecache
import marshal
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle

from trainkit.errors import BadInput
from trainkit.inject import edits, frames
from trainkit.run import host_meter, shipping_unpicklable
from trainkit.run.imports import Import, imports_in
from trainkit.run.source import Source
from trainkit.units import MiB, format_bytes

_CACHED_FUNCTION = type(functools.cache(len))
_LARGE_RESULT = MiB
_IN_FILE = b"file:"  # no pickle starts so


@dataclass(frozen=True)
class Parcel:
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


def pack(shipped: dict[str, Any] | Source) -> tuple[Parcel, list[Any]]:
    """The parcel, and the functions and classes that went in it by value."""
    file = io.BytesIO()
    shipper = Shipper(file)
    try:
        shipper.dump((shipped, shipper.definitions))  # the list has filled by the time its turn comes
    except Exception as error:
        named = shipped.inherited if isinstance(shipped, Source) else shipped
        culprit = shipping_unpicklable.describe(named, error, lambda part: Shipper(io.BytesIO()).dump(part))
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
    return Parcel(file.getvalue(), imports, folder, chosen), shipper.definitions


def unpack(parcel: Parcel) -> tuple[Any, list[Any]]:
    """In a rank: the shipped object, and the definitions that came by value."""
    if parcel.start_method:
        multiprocessing.set_start_method(parcel.start_method, force=True)
    try:
        shipped, definitions = pickle.loads(parcel.data)
    except (ModuleNotFoundError, AttributeError) as error:
        raise BadInput(f"What was sent cannot be rebuilt in a new process: {error}") from error
    publish_in_main(definitions)
    return shipped, definitions


def publish_in_main(definitions: list[Any]) -> None:
    """Let plain pickle find a cell's classes by name, as DataLoader's queues and `torch.save` need."""
    for definition in definitions:
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)


class _Spill:
    """Gathers a result in memory, or in a file once it is large: a pipe's messages are copied several times."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO = io.BytesIO()

    def write(self, data: Any) -> int:
        if isinstance(self._file, io.BytesIO) and self._file.tell() + memoryview(data).nbytes > _LARGE_RESULT:
            so_far, self._file = self._file.getvalue(), self._path.open("wb")
            self._file.write(so_far)
        return self._file.write(data)

    def finish(self) -> bytes:
        """The pickle, or the path of its file."""
        with self._file as file:
            return file.getvalue() if isinstance(file, io.BytesIO) else _IN_FILE + os.fsencode(self._path)


def _storage_in(buffer: bytearray, dtype: Any) -> Any:
    import torch

    untyped = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def pack_result(result: object, definitions: list[Any], scratch: Path) -> bytes:
    """Shipped classes go home as references, so that loading a result cannot redefine the cell's own."""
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
            if storage is not None and storage.device.type == "cpu" and storage.nbytes() > _LARGE_RESULT:
                # torch's own way makes a copy at each end.
                memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
                return _storage_in, (pickle.PickleBuffer(memory), obj.dtype)
            return super().reducer_override(obj)

    file = _Spill(scratch / f"result-{os.getpid()}")
    try:
        ResultPickler(file, protocol=5).dump(result)
        return file.finish()
    except OSError as error:
        raise BadInput(f"The function finished, but its result cannot be written to {scratch}: {error}") from None
    except Exception as error:
        culprit = shipping_unpicklable.describe(
            {"result": result}, error, lambda part: ResultPickler(io.BytesIO()).dump(part)
        )
        raise BadInput(f"The function finished, but cannot send back {culprit}. Return plain data.") from None


def unpack_result(data: bytes, definitions: list[Any]) -> Any:
    class ResultUnpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return definitions[place]

    if not data.startswith(_IN_FILE):
        return ResultUnpickler(io.BytesIO(data)).load()
    with open(data.removeprefix(_IN_FILE), "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > host_meter.limits().usable_bytes:
            raise MemoryError(f"it is {format_bytes(size)}, which is more than this machine has free")
        return ResultUnpickler(file).load()
