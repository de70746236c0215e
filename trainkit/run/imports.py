"""Importing big libraries once for a whole run, and the user's own modules afresh in every rank."""

import dis
import gc
import importlib.util
import inspect
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

from trainkit.inject.edits import nested_code
from trainkit.inject.frames import is_user_file
from trainkit.inject.patches import Patcher
from trainkit.run import interpreter

Import = tuple[str, tuple[str, ...]]  # `from module import names`, or with no names `import module`
_preloaded_libraries: set[str] = set()
_stopped_libraries: list[str] = []  # what a library was about to do when its import was ended
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGES = ("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "os.symlink", "shutil.rmtree")
_own_folders: list[str] = []  # while they are set, an import may change nothing else


class _SideEffect(BaseException):
    """It is no `Exception`, which the library might catch."""


def imports_in(code: CodeType, package: str | None = None) -> Iterator[Import]:
    """The import statements anywhere in `code`. Relative ones need its `package`."""
    for part in nested_code(code):
        instructions = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        for level, names, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if instruction.opname == "IMPORT_NAME" and isinstance(level.argval, int):
                with suppress(ImportError):
                    module = importlib.util.resolve_name("." * level.argval + instruction.argval, package)
                    yield module, tuple(name for name in names.argval or () if name != "*")


def preload_before_fork(imports: Iterable[Import], folder: str | None) -> None:
    # Some libraries ask whether CUDA is there as they load. Asking NVML leaves forking safe.
    is_ours = "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()
    preload(imports, folder)
    gc.freeze()
    gc.enable()
    if is_ours:
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def preload_harmlessly(imports: Iterable[Import], folder: str | None, own_folders: list[str]) -> None:
    """This is outside the sandbox, so a library that writes or connects as it loads is left to the ranks."""
    _watch_side_effects()
    _own_folders[:] = own_folders
    try:
        with Patcher() as patcher:
            for name in ("is_available", "device_count"):
                patcher.wrap(sys.modules["torch"].cuda, name, _unless_it_would_be_shown_a_gpu)
            preload_before_fork(imports, folder)
    finally:
        _own_folders.clear()


def _unless_it_would_be_shown_a_gpu(ask: Callable[[], Any]) -> Any:
    """A library that asks as it loads keeps the answer, so it has to load in the job, where the answer differs."""
    from trainkit.inject.shown_gpu import is_shown_to

    answer, asker = ask(), sys._getframe(2).f_globals.get("__name__", "")
    if _own_folders and not answer and is_shown_to(asker, on_cpu=True):
        _stopped_libraries.append(f"{asker} asks for a GPU")
        raise _SideEffect
    return answer


@cache
def _watch_side_effects() -> None:
    def check(event: str, args: tuple[Any, ...]) -> None:
        if _own_folders and _is_side_effect(event, args):
            _stopped_libraries.append(event)
            raise _SideEffect

    sys.addaudithook(check)


def _is_side_effect(event: str, args: tuple[Any, ...]) -> bool:
    if event in ("socket.connect", "socket.sendto"):
        return args[0].family != socket.AF_UNIX
    if not (event in _CHANGES or (event == "open" and args[2] & _WRITING)) or isinstance(args[0], int):
        return False
    path = os.path.realpath(os.fsdecode(args[1 if event in ("os.rename", "os.symlink") else 0]))
    if event in ("os.remove", "os.rmdir") and args[1] not in (None, -1):  # `rmtree`, which has been checked
        return False
    is_harmless = path.startswith((*_own_folders, "/dev/")) or "__pycache__" in path
    return not (is_harmless or (event == "os.mkdir" and os.path.isdir(path)))


def is_clean_to_fork() -> bool:
    """Forking is pointless without torch loaded, and fatal once a preloaded library has started CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or torch.cuda.is_initialized() or _stopped_libraries:
        return False
    if not hasattr(torch._C, "_cuda_isInBadFork") or not _preloaded_libraries:
        return True
    # Where NVML cannot count the GPUs, as under MIG, `is_available` starts the driver. Only a child can tell.
    if (pid := interpreter.fork()) == 0:
        os._exit(torch._C._cuda_isInBadFork())
    return os.waitpid(pid, 0)[1] == 0


def libraries_loaded_since(before: set[str]) -> list[str]:
    names = [name for name in list(sys.modules) if name not in before and not name.startswith("trainkit")]
    # Not getattr: a lazy module would answer it by importing.
    files = (inspect.getattr_static(sys.modules.get(name), "__file__", None) for name in names)
    return [name for name, file in zip(names, files, strict=True) if isinstance(file, str) and not is_user_file(file)]


def preload(imports: Iterable[Import], folder: str | None) -> None:
    """Import the installed libraries among `imports`, and those behind the user's modules, which stay unloaded."""
    search_path = [folder, *sys.path] if folder else sys.path
    pending = list(imports)
    seen: set[Import] = set()
    while pending and not _stopped_libraries:
        module, names = statement = pending.pop(0)
        if statement in seen or (module in sys.modules and not names):
            continue
        seen.add(statement)
        with suppress(Exception, SystemExit, _SideEffect):  # the rank meets the same error, and reports it
            if module.startswith("trainkit."):
                __import__(module, fromlist=names)
            elif _is_installed(module, search_path):
                _preloaded_libraries.add(module)
                __import__(module, fromlist=names)
            elif (spec := _find(module, search_path)) is not None:
                pending += [(f"{module}.{name}", ()) for name in names] + [(spec.parent or module, ())]
                pending += imports_in(spec.loader.get_code(module), spec.parent)


def _is_installed(module: str, search_path: list[str]) -> bool:
    top = _find(module.partition(".")[0], search_path)
    return bool(top) and not is_user_file(top.origin or top.submodule_search_locations[0])


def _find(module: str, search_path: list[str]) -> Any:
    """A module's spec, found without running its parent packages."""
    spec = None
    for part in module.split("."):
        name = f"{spec.name}.{part}" if spec else part
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations or ()) if spec else search_path)
        if spec is None:
            return None
    return spec


def distrust_user_bytecode() -> None:
    """Python keeps a .pyc when an edit leaves the size and the second unchanged, as a quick fix can."""
    from_cache = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if is_user_file(self.path):
            return self.source_to_code(self.get_data(self.path), self.path)
        return from_cache(self, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    importlib.invalidate_caches()
