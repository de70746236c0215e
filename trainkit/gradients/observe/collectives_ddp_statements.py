"""The statements and loops in the user's code that a rank is in."""

import ast
import linecache
import re
import textwrap
from functools import cache

from trainkit.gradients.records import Statement
from trainkit.inject.frames import Frame, site_at, user_stack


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
    for filename in dict.fromkeys(frame.f_code.co_filename for frame in user_stack()):
        for node in ast.walk(_tree(filename)):
            if isinstance(node, ast.Call) and re.search(f"({pattern})$", ast.unparse(node.func)):
                found.append(Statement(site_at(filename, node.lineno), statement_at(filename, node.lineno)))
    return found


def counted_loop() -> tuple[Frame | None, int]:
    """The user's outermost loop on the stack and its variable's value, if only the end of a `range` can end it."""
    for frame in reversed(list(user_stack())):
        if loop := _loop_around(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lineno):
            line, variable = loop
            value = frame.f_locals.get(variable)
            return (site_at(frame.f_code.co_filename, line), value) if type(value) is int else (None, 0)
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
