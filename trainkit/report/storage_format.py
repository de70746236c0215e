"""A report as JSON data, and back. Reading checks every field against the dataclasses' own types."""

import dataclasses
import math
import types
from collections.abc import Callable, Mapping
from copy import copy
from functools import cache
from numbers import Integral, Real
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from trainkit.exhibits import Exhibit, Line
from trainkit.report import Report

FORMAT = 1
LARGEST_ARRAY = 10_000
DEEPEST = 50
_KINDS = {kind.__name__.lower(): kind for kind in get_args(Exhibit)}
_FIXED_FIELDS = {"id", "verb", "verdict", "outcome", "basis", "unit", "color", "tone", "tones", "x", "y", "results"}


class Damaged(ValueError):
    """The data is not a report. The message names the field."""


def to_dict(report: Report) -> dict[str, Any]:
    return {"format": FORMAT} | _plain(report, ())


def from_dict(data: dict[str, Any]) -> Report:
    return _build(Report, {"verb": "report", "summary": ""} | data, "report")


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A report, or a part of one, with `change` applied to its free text. The original is not changed.

    The user's `results` stay as they are. So do words from a fixed set, even on a host that is called "blue".
    """
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    changed: dict[str, Any] = {}
    for name, item in vars(value).items():
        if name in ("legend", "basis_of"):
            changed[name] = {change(key): word for key, word in item.items()}
        elif name not in _FIXED_FIELDS and not isinstance(item, int | float):
            changed[name] = map_text(_plain(item, ()) if name == "facts" else item, change)  # a fact may be any object
    copied = copy(value)
    vars(copied).update(changed)
    return copied


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    if id(value) in parents or len(parents) > DEEPEST:
        return "…"
    parents += (id(value),)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        kind = {"kind": type(value).__name__.lower()} if isinstance(value, Exhibit) else {}
        return kind | {field.name: _plain(getattr(value, field.name), parents) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item, parents) for item in value]
    try:
        if math.prod(value.shape) <= LARGEST_ARRAY:  # a tensor or a NumPy array
            return _plain(value.tolist(), parents)
    except (AttributeError, TypeError, RuntimeError):
        pass
    return repr(value)


def _build(kind: Any, value: Any, path: str) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if kind == Exhibit:
        name = _build(Literal[tuple(_KINDS)], _build(dict, value, path).get("kind"), f"{path}.kind")
        return _build(_KINDS[name], value, path)
    if origin in (Union, types.UnionType):  # the others are all `X | None`
        return None if value is None else _build(options[0], value, path)
    if origin is Literal:
        if value not in options:
            raise Damaged(f"{path} is {value!r:.40}, not one of {', '.join(map(repr, options))}")
        return value
    if origin is list:
        return [_build(options[0], item, f"{path}[{i}]") for i, item in enumerate(_build(list, value, path))]
    if origin is dict:
        return {key: _build(options[1], item, f"{path}.{key}") for key, item in _build(dict, value, path).items()}
    if dataclasses.is_dataclass(kind):
        return _build_dataclass(kind, _build(dict, value, path), path)
    if not isinstance(value, (int, float) if kind is float else kind) or (kind is float and not abs(value) < 1e300):
        raise Damaged(f"{path} is {value!r:.40}, not of type {kind.__name__}")
    return value


def _build_dataclass(kind: Any, data: dict[str, Any], path: str) -> Any:
    for field in dataclasses.fields(kind):
        if field.name not in data and field.default is field.default_factory is dataclasses.MISSING:
            raise Damaged(f"{path} has no {field.name!r}")
    built = kind(**{key: _build(hint, data[key], f"{path}.{key}") for key, hint in _hints(kind).items() if key in data})
    if isinstance(built, Line) and len(built.x) != len(built.y):
        raise Damaged(f"{path} has {len(built.x)} x values and {len(built.y)} y values")
    return built


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)
