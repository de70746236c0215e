"""Where in the user's code a rank is."""

import ast
import linecache
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from types import FrameType

from trainkit.observers.ddp.records import Statement
from trainkit.observers.frames import Frame, frame_at, is_user_file

_frame_at = cache(frame_at)


def stack() -> Iterator[FrameType]:
    """The current frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename)


def user_frame() -> FrameType | None:
    return next(filter(is_users, stack()), None)


def user_site() -> Frame | None:
    frame = user_frame()
    return _frame_at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


@cache
def statement_at(filename: str, line: int) -> str:
    """The whole simple statement that `line` belongs to, or nothing."""
    lines = linecache.getlines(filename)
    for node in ast.walk(_tree(filename)):
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and node.lineno <= line <= (node.end_lineno or 0):
            return textwrap.dedent("".join(lines[node.lineno - 1 : node.end_lineno])).rstrip()
    return ""


def calls_on_stack(pattern: str) -> list[Statement]:
    """The statements that call something whose name matches, in the user's files that are on the stack."""
    found = []
    for filename in dict.fromkeys(frame.f_code.co_filename for frame in stack() if is_users(frame)):
        for node in ast.walk(_tree(filename)):
            if isinstance(node, ast.Call) and re.search(f"({pattern})$", ast.unparse(node.func)):
                found.append(Statement(_frame_at(filename, node.lineno), statement_at(filename, node.lineno)))
    return found


def counted_loop() -> tuple[Frame | None, int]:
    """The user's outermost loop on the stack and its variable's value, if only the end of a `range` can end it."""
    for frame in reversed([frame for frame in stack() if is_users(frame)]):
        if loop := _loop_around(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lineno):
            line, variable = loop
            value = frame.f_locals.get(variable)
            return (_frame_at(frame.f_code.co_filename, line), value) if type(value) is int else (None, 0)
    return None, 0


@cache
def _loop_around(filename: str, function_line: int, line: int) -> tuple[int, str] | None:
    """The outermost loop's line and variable, which is empty if the loop is not counted."""
    for node in ast.walk(_tree(filename)):
        if isinstance(node, ast.For | ast.While) and function_line <= node.lineno < line <= (node.end_lineno or 0):
            can_leave = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(node))
            is_counted = isinstance(node, ast.For) and "range(" in ast.unparse(node.iter) and not can_leave
            return node.lineno, ast.unparse(node.target) if isinstance(node, ast.For) and is_counted else ""
    return None


@cache
def _tree(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])
