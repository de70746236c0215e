"""The one way that trainkit changes other people's code. The sandbox needs it, so it runs on Python 3.7."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache, update_wrapper
from itertools import compress, repeat
from operator import contains
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patcher:
    """Replaces attributes, puts them back on request, and lists in `missing` those that were not there."""

    def __init__(self) -> None:
        self.missing: list[str] = []
        self._undoing = ExitStack()

    def __enter__(self) -> Patcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def replace(self, owner: Any, name: str, value: Any, optional: bool = False) -> None:
        """`optional` is for what only some releases have."""
        if self._find(owner, name, optional) is not _ABSENT:
            self._set(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any], optional: bool = False) -> None:
        """Calls go to `around(original, *args, **kwargs)`, also where a module has already imported the name."""
        original = self._find(owner, name, optional)
        if original is _ABSENT:
            return

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.replace_everywhere(owner, name, update_wrapper(wrapper, original))

    def replace_everywhere(self, owner: Any, name: str, value: Any) -> None:
        original = getattr(owner, name)
        self._set(owner, name, value)
        if isinstance(owner, ModuleType):
            modules, namespaces = _plain_modules(len(sys.modules))
            for module in compress(modules, map(contains, namespaces, repeat(name))):
                if vars(module)[name] is original:
                    self._set(module, name, value)

    def enter(self, context: AbstractContextManager[Any]) -> None:
        """Stay in `context` until the patches are undone."""
        self._undoing.enter_context(context)

    def after_import(self, name: str, then: Callable[[Any], object]) -> None:
        """For patches of a module that may be imported later, but not after `undo`."""
        waiting = [then]
        self._undoing.callback(waiting.clear)
        after_import(name, lambda module: [each(module) for each in waiting])

    def wrap_method(self, module: str, owner: str, name: str, around: Callable[..., Any]) -> None:
        """For a library's class, which some of its releases lack."""
        self.after_import(module, lambda found: self.wrap(getattr(found, owner, None), name, around, optional=True))

    def undo(self) -> None:
        self._undoing.close()

    def _find(self, owner: Any, name: str, optional: bool) -> Any:
        found = _ABSENT if owner is None else getattr(owner, name, _ABSENT)
        if found is _ABSENT and not optional:
            self.missing.append(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
        return found

    def _set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self._undoing.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undoing.callback(delattr, owner, name)
        setattr(owner, name, value)


@lru_cache(maxsize=1)
def _plain_modules(_count: int) -> tuple[list[Any], list[dict[str, Any]]]:
    """Lazy modules are of other types, and would answer by importing. `posix` is the interpreter's own."""
    plain = [each for each in list(sys.modules.values()) if type(each) is ModuleType and "__file__" in vars(each)]
    return plain, [*map(vars, plain)]


def stand_in(real: Any, make: Callable[..., Any]) -> type:
    """For a built-in class: calling it calls `make`, and otherwise it passes for `real`."""

    class StandInType(type):
        __call__ = staticmethod(make)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return StandInType(real.__name__, (), {"__module__": real.__module__})


def after_import(name: str, then: Callable[[Any], object]) -> None:
    """Call `then(module)` as soon as the module has been imported, which may be now or never."""
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):  # such as the module that is importing torch just now

        class WatchedSpec(type(spec)):  # type: ignore[misc]
            def __setattr__(self, key: str, value: Any) -> None:
                super().__setattr__(key, value)
                if key == "_initializing" and not value and name in sys.modules:
                    then(sys.modules[name])

        spec.__class__ = WatchedSpec
    elif name in sys.modules:
        then(sys.modules[name])
    else:
        _LISTENER.waiting.setdefault(name, []).append(then)
        sys.meta_path[:] = [_LISTENER, *(finder for finder in sys.meta_path if finder is not _LISTENER)]


class _ImportListener:
    """There is only one. It asks every other finder, so several listeners would each ask all the others."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], object]]] = {}
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = (finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    for then in self.waiting.pop(name, ()):
                        then(module)

            loader.exec_module = exec_module
        return spec


_LISTENER = _ImportListener()
