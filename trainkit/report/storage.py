"""Saves a report as JSON, HTML or Markdown, and loads it from JSON. Loading checks the type of every field."""

import dataclasses
import json
import math
import os
import shutil
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from trainkit.errors import BadInput
from trainkit.exhibits import Exhibit, Line
from trainkit.report import Report
from trainkit.units import MiB, format_bytes

FORMAT = 1
LARGEST_ARRAY = 10_000
DEEPEST = 50
_KINDS = {kind.__name__.lower(): kind for kind in get_args(Exhibit)}
_FIXED_FIELDS = {"id", "verb", "verdict", "outcome", "answer", "basis", "unit", "color", "tone", "tones", "x", "y"}

LARGEST_REPORT = 256 * MiB
SUFFIXES = (".json", ".html", ".md")


def save(report: Report, path: str | os.PathLike[str]) -> None:
    target = require_destination(path)
    suffix = target.suffix.lower()
    if suffix == ".json":
        text = to_json(report) + "\n"
        if len(text) > LARGEST_REPORT:
            raise BadInput(
                f"Cannot save to {target}: with its results, the report is over the limit of "
                f"{format_bytes(LARGEST_REPORT)} that `load` opens. Save `report.results` separately."
            )
    elif suffix == ".html":
        from trainkit.views.html import page

        text = page(report)
    else:
        from trainkit.report.masking import redact
        from trainkit.views import markdown

        text = markdown.render(redact(_masked(report)))
    try:
        _write_atomically(target.resolve(), text)
    except OSError as error:
        raise BadInput(f"Cannot save to {target}: {error.strerror}") from None


def load(path: str | os.PathLike[str]) -> Report:
    """Reopen a report that was saved as `.json`, with its curves."""
    source = _as_path(path)
    try:
        with source.open("rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > LARGEST_REPORT
            content = b"" if is_too_large else file.read(LARGEST_REPORT + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {source}: {error.strerror}") from None
    if is_too_large or len(content) > LARGEST_REPORT:
        raise BadInput(f"{source} is over the limit of {format_bytes(LARGEST_REPORT)} for a report")
    if not content.strip():
        raise BadInput(f"{source} is empty")
    try:
        data = json.loads(content, parse_constant=lambda _: None)  # given bytes, it detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        hint = "Only a report saved as .json reopens" if source.suffix in SUFFIXES[1:] else "It may be cut short"
        raise BadInput(f"{source} is not valid JSON ({error}). {hint}.") from None
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise BadInput(f'{source} is not a trainkit report: it has no "format" number')
    if version > FORMAT:
        raise BadInput(
            f"{source} is in format {version}, which is newer than the format {FORMAT} "
            "that this trainkit reads. Upgrade trainkit to open it."
        )
    try:
        return from_dict(data)
    except Damaged as error:
        raise BadInput(f"{source} is damaged: {error}") from None


def require_destination(path: str | os.PathLike[str], inputs: Iterable[str | int] = ()) -> Path:
    """Check where a report will go, before a long run. It may replace none of `inputs`: paths, or descriptors."""
    target = _as_path(path)
    if target.suffix.lower() not in SUFFIXES:
        raise BadInput(f"Cannot save to {target}: the name must end in .json, .html or .md")
    if not target.parent.is_dir():
        raise BadInput(f"Cannot save to {target}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise BadInput(f"Cannot save to {target}: it is a folder")
    if target.exists():
        if any(_is_part_of(target, source) for source in inputs):
            raise BadInput(f"Cannot save to {target}: the report would replace its own input. Choose another name.")
        if not os.access(target, os.W_OK):
            raise BadInput(f"Cannot save to {target}: it is read-only")
    try:
        draft = _draft_beside(target.resolve())
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        raise BadInput(f"Cannot save to {target}: no file can be made in its folder ({error.strerror})") from None
    return target


def _is_part_of(target: Path, source: str | int) -> bool:
    """Whether it is that file under any name, or one of the logs that are read from that folder."""
    places = [target, *target.resolve().parents] if target.suffix.lower() == ".json" else [target]
    with suppress(OSError, ValueError):
        return any(os.path.samestat(place.stat(), os.stat(source)) for place in places)
    return False


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadInput(f"path must be a file name, not {type(path).__name__}")
    return Path(path).expanduser()


def _draft_beside(target: Path) -> Path:
    return target.with_name(f".trainkit-{os.urandom(6).hex()}.tmp")


def _write_atomically(target: Path, text: str) -> None:
    """A reader sees the old file or the new one, whatever happens to this process."""
    draft = _draft_beside(target)
    try:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def to_json(report: Report) -> str:
    return json.dumps(_masked(report).to_dict(), allow_nan=False)


def _masked(report: Report) -> Report:
    from trainkit.report.masking import mask  # here, since its patterns would slow every command's start

    return mask(report)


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
        elif name not in _FIXED_FIELDS and name != "results" and not isinstance(item, int | float):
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
