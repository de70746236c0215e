"""The starting points of a scan: the user's modules, the running threads, and the registries of libraries."""

import builtins
import logging
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

from trainkit.host_memory.observe.objects import per_type
from trainkit.inject.frames import SOURCE_MODULE, is_trainkit, is_user_file

SCRIPT_MODULES = ("__main__", "__mp_main__", SOURCE_MODULE)  # their variables need no prefix
_REGISTRIES = {
    "torch.nn.modules.module": (
        "_global_forward_hooks",
        "_global_forward_pre_hooks",
        "_global_backward_hooks",
        "_global_backward_pre_hooks",
    ),
    "torch.optim.optimizer": ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),
}
_NEVER_SCANNED = {*sys.stdlib_module_names, "torch", "numpy", "matplotlib", "trainkit"}
_SMALL_PACKAGE = 40  # modules
_MODULES_REMOVED = 10  # a margin, because a removed module hides a new one from the count
_LOADER_THREADS = ("Queue._feed", "_pin_memory_loop", "_ResourceSharer._serve")  # each iterator has its own


@dataclass
class Roots:
    namespace: dict[str, Any]  # the job's globals
    variables: dict[str, Any] = field(default_factory=dict)  # other starting points, by name
    stack: list[FrameType] = field(default_factory=list)  # the main thread's, outermost first


def of_main_thread() -> Roots:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    stack = [each for each, _ in traceback.walk_stack(frame) if not is_trainkit(each.f_code.co_filename)]
    del frame  # it may be this function's frame, which would make a reference cycle
    variables = vars(sys.modules["__main__"]) if SOURCE_MODULE in sys.modules else {}  # those of the built-in script
    return Roots(job_globals(), {name: value for name, value in variables.items() if name[:2] != "__"}, stack[::-1])


def job_globals() -> dict[str, Any]:
    return vars(sys.modules.get(SOURCE_MODULE) or sys.modules["__main__"])


def library_modules(names: Iterable[str]) -> Iterator[tuple[str, ModuleType]]:
    """The installed modules among `names`, and the rest of each package that is small."""
    names = [name for name in names if name.partition(".")[0] not in _NEVER_SCANNED]
    packages = [name.partition(".")[0] for name in names]
    for package in dict.fromkeys(packages):
        names += _small_package(package)
    for name in dict.fromkeys(names):
        module = sys.modules.get(name)
        if type(module) is ModuleType and vars(module).get("__file__") and not is_user_module(module):
            yield name, module


def _small_package(package: str) -> list[str]:
    found = [package]
    for name in found:
        module = sys.modules.get(name)
        if type(module) is ModuleType and "__path__" in vars(module):
            found += [f"{name}.{part}" for part in list(vars(module)) if f"{name}.{part}" in sys.modules]
        if len(found) > _SMALL_PACKAGE:
            return []
    return found


def is_user_module(module: object) -> bool:
    """`builtins` is not, although it holds the `__file__` of a pasted cell."""
    file = vars(module).get("__file__") if type(module) is ModuleType and module is not builtins else None
    return isinstance(file, str) and is_user_file(file)


class _UserModules:
    """Lists the user's modules. It checks each module once, because a forked worker copies every page that it reads."""

    def __init__(self) -> None:
        self._count = 0
        self._names: dict[str, None] = {}

    def __call__(self) -> list[tuple[str, ModuleType]]:
        newest = max(0, len(sys.modules) - self._count) + _MODULES_REMOVED
        for name, module in list(islice(reversed(sys.modules.items()), newest)):
            if name not in SCRIPT_MODULES and is_user_module(module):
                self._names[name] = None
        self._count = len(sys.modules)
        return [(name, sys.modules[name]) for name in self._names if name in sys.modules]


user_modules = _UserModules()


@per_type
def is_user_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return module is None or kind.__module__ in SCRIPT_MODULES or is_user_module(module)


def registries() -> Iterator[tuple[str, Any]]:
    """Library state that grows when user code forgets to undo something."""
    for module, names in _REGISTRIES.items():
        for name in names:
            yield f"{module}.{name}", getattr(sys.modules.get(module), name, None)
    if helpers := sys.modules.get("matplotlib._pylab_helpers"):
        yield "matplotlib.pyplot.figures", helpers.Gcf.figs
    yield "logging.root.handlers", logging.root.handlers
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and len(logger.handlers) > 1:
            yield f"logging.getLogger({name!r}).handlers", logger.handlers


def threads() -> dict[str, list[list[FrameType]]]:
    """For each function, the stacks of the threads that run it, with the innermost frame first."""
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]  # a reference cycle here would keep every scanned object alive
    groups: defaultdict[str, list[list[FrameType]]] = defaultdict(list)
    pools: set[str] = set()
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None) or type(thread).run
        function = getattr(target, "__qualname__", type(thread).__name__)
        ours = thread.name.startswith("trainkit-")
        if thread in (threading.current_thread(), threading.main_thread()) or ours or function in _LOADER_THREADS:
            continue
        if getattr(target, "__module__", "") == "concurrent.futures.thread":
            function, pool = "ThreadPoolExecutor", thread.name.rpartition("_")[0]
            if pool in pools:  # a pool starts its threads as it needs them, up to a limit, so it counts once
                continue
            pools.add(pool)
        frame, stack = stacks.get(thread.ident or 0), []
        while frame is not None:
            if os.path.basename(frame.f_code.co_filename) not in ("threading.py", "queue.py"):
                stack.append(frame)
            frame = frame.f_back
        groups[function].append(stack)
    return groups
