"""Naming the one object that keeps a whole structure from being pickled."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType

MOST_TRIES = 3000
MOST_ITEMS = 300
DEEPEST = 30


def describe(named: Mapping[str, object], error: Exception, dump: Callable[[object], None]) -> str:
    """Such as "`dataset.log` (a TextIOWrapper), which does not pickle: ..."."""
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
        for name in _names_in(whole.__code__):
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


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
