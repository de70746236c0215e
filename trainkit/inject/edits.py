"""Edits source text, and runs a job with some of its source edited. The files on disk stay as they are."""

import ast
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from trainkit.inject import user_paths
from trainkit.inject.frames import remember_source
from trainkit.inject.patches import Patcher

_texts: dict[str, str] = {}  # by a file's real path, or a cell's label


def replaced(text: str, replacements: list[tuple[Any, str]]) -> str:
    """With new text for some nodes of its syntax tree, which do not overlap. The rest stays as it was written."""
    lines = text.encode().split(b"\n")  # ast counts columns in bytes
    for node, new in sorted(replacements, key=lambda pair: (pair[0].lineno, pair[0].col_offset), reverse=True):
        first, last = node.lineno - 1, node.end_lineno - 1
        lines[first : last + 1] = [lines[first][: node.col_offset] + new.encode() + lines[last][node.end_col_offset :]]
    return b"\n".join(lines).decode()


def followed(text: str, statement: ast.stmt, new: str) -> str:
    """With `new` on a line of its own after `statement`, and indented as that is."""
    lines = text.split("\n")
    line = lines[statement.lineno - 1]
    lines.insert(statement.end_lineno or statement.lineno, line[: len(line) - len(line.lstrip())] + new)
    return "\n".join(lines)


def parses(text: str) -> bool:
    try:
        return bool(ast.parse(text))
    except SyntaxError:
        return False


def install(edits: Mapping[str, str], patcher: Patcher) -> None:
    _texts.update({_key(name): text for name, text in edits.items()})
    patcher.wrap(SourceFileLoader, "get_code", _get_code)
    patcher.wrap(io, "open_code", _open_code)
    sys.addaudithook(_run_main_script)


def text_of(name: str) -> str | None:
    return _texts.get(_key(name)) if _texts else None


def function_code(code: CodeType, label: str, lines: list[str]) -> CodeType:
    """For a function that was sent here by value: the same function in the edited text, if it can take its place."""
    if (text := text_of(label)) is not None:
        remember_source(code.co_filename, label, text.split("\n"))
        with suppress(SyntaxError, ValueError):  # a cell with magics; an edit that adds a function
            before, after = (nested_code(_compile(each, code.co_filename)) for each in ("".join(lines), text))
            place = code.co_name, code.co_firstlineno
            found = [new for old, new in zip(before, after, strict=True) if (old.co_name, old.co_firstlineno) == place]
            if len(found) == 1 and found[0].co_freevars == code.co_freevars:
                return found[0]
    return code


def _key(name: str) -> str:
    return user_paths.in_text(os.path.realpath(name)) if os.path.isabs(name) or os.path.exists(name) else name


def _compile(text: str, filename: str) -> CodeType:
    return compile(text, filename, "exec", dont_inherit=True)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of every function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _edited(path: str) -> str | None:
    if (text := text_of(path)) is not None:
        remember_source(path, path, text.split("\n"))
    return text


def _get_code(get_code: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
    return get_code(loader, name) if (text := _edited(loader.path)) is None else _compile(text, loader.path)


def _open_code(open_code: Callable[[str], Any], path: str) -> Any:
    """How a spawned process reads its parent's script."""
    return open_code(path) if (text := _edited(path)) is None else io.BytesIO(text.encode())


def _run_main_script(event: str, args: tuple[Any, ...]) -> None:
    """`python train.py` reads its script in C, and announces it only here."""
    if event == "cpython.run_file" and (text := _edited(args[0])) is not None:
        namespace = vars(sys.modules["__main__"])
        namespace["__file__"] = args[0]
        exec(_compile(text, args[0]), namespace)
        raise SystemExit
