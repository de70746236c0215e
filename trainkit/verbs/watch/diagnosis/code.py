"""Reads the user's source for the line that fills a holder, and for any sign that it is capped or emptied."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from trainkit.observers.heap.records import Holder
from trainkit.report import Location

_ADDS = {
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
    "put",
    "put_nowait",
    "write",
    "heappush",
}
_REMOVES = {"clear", "pop", "popleft", "popitem", "remove", "discard", "heappop", "heappushpop", "reset", "cache_clear"}
_SET_UP = ("__init__", "__post_init__", "__len__", "make_loader", "<module>")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


@dataclass(frozen=True)
class Site:
    """A node of the source, and the function that it is in."""

    file: str
    function: str
    node: Any

    @property
    def in_loop(self) -> bool:
        return self.function.rpartition(".")[2] not in _SET_UP


class Code:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    @cached_property
    def _sites(self) -> list[Site]:
        return [site for file, text in self._sources.items() for site in _parse(file, text)]

    def location(self, file: str, line: int, note: str = "") -> Location:
        lines = self._sources.get(file, "").split("\n")
        return Location(file, line, lines[line - 1].strip() if 0 < line <= len(lines) else "", note)

    def filling(self, holder: Holder) -> Site | None:
        """Where the holder is added to, or else where the loop first mentions it."""
        if holder.kind == "lru_cache":
            found = [s for s in self._sites if isinstance(s.node, ast.FunctionDef) and s.node.name == holder.name]
        else:
            found = [site for site in self._sites if _adds_to(site.node, holder.name)]
        return _nearest([site for site in found if site.in_loop] or found, holder) or self.reading(holder)

    def reading(self, holder: Holder) -> Site | None:
        return _nearest([site for site in self._sites if site.in_loop and _is(site.node, holder.name)], holder)

    def writing_into(self, holder: Holder) -> Site | None:
        sites = (site for site in self._sites if site.in_loop and isinstance(site.node, ast.Subscript))
        return _nearest([s for s in sites if isinstance(s.node.ctx, ast.Store) and _is(s.node, holder.name)], holder)

    def calling(self, pattern: str) -> Site | None:
        """A call to a function whose name matches, one made in the loop if there is any."""
        calls = [
            s for s in self._sites if isinstance(s.node, ast.Call) and re.fullmatch(pattern, _last_name(s.node.func))
        ]
        return min(calls, key=lambda site: not site.in_loop, default=None)

    def names_on(self, file: str, line: int) -> list[str]:
        """The functions that a line calls, the outermost first."""
        calls = (s for s in self._sites if (s.file, s.node.lineno) == (file, line) and isinstance(s.node, ast.Call))
        return [called_name(site) for site in calls if _last_name(site.node.func)][:2]

    def emptying(self, holder: Holder) -> Site | None:
        """Where the function that fills the holder also takes things out of it.

        A `reset` method elsewhere does not count: forgetting to call it is the usual fault.
        """
        sites = self._beside_filling(holder)
        first_time = {node for s in sites if _tests_for_none(s.node) for part in s.node.body for node in ast.walk(part)}
        return next((s for s in sites if s.node not in first_time and _takes_from(s.node, holder.name)), None)

    def fills_conditionally(self, holder: Holder) -> bool:
        return any(isinstance(site.node, ast.If | ast.IfExp | ast.Try) for site in self._beside_filling(holder))

    def _beside_filling(self, holder: Holder) -> list[Site]:
        """The whole of the function that fills the holder."""
        at = self.filling(holder)
        return [site for site in self._sites if at and (site.file, site.function) == (at.file, at.function)]

    def may_empty(self, holder: Holder) -> bool:
        """Whether any function that could run in the loop takes things out of the holder."""
        return any(site.in_loop and _takes_from(site.node, holder.name) for site in self._sites)

    def cap(self, holder: Holder, numbers: dict[str, int]) -> int | None:
        """N, from code such as `if len(pool) > N: pool.pop(0)` or `if len(pool) < N: pool.append(x)`."""
        for site in self._sites:
            if not (site.in_loop and isinstance(site.node, ast.If | ast.While)):
                continue
            limits = (_compared_with_length(node, holder.name) for node in ast.walk(site.node.test))
            if (limit := next(filter(None, limits), None)) is None:
                continue
            inside = [node for statement in (*site.node.body, *site.node.orelse) for node in ast.walk(statement)]
            removes = any(_takes_from(node, holder.name) for node in inside)
            adds = [other.node for other in self._sites if other.in_loop and _adds_to(other.node, holder.name)]
            adds = [node for node in adds if not _is_item_assignment(node, holder)]
            value = _number(limit, site.function.partition(".")[0], numbers)
            if (removes or (adds and all(node in inside for node in adds))) and value and value + 1 >= holder.items:
                return value
        return None


def called_name(site: Site) -> str:
    return ast.unparse(site.node.func)


@lru_cache(maxsize=32)
def _parse(file: str, text: str) -> list[Site]:
    try:
        return list(_walk(ast.parse(text), file, "<module>"))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _walk(node: ast.AST, file: str, function: str) -> Iterator[Site]:
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno") and not isinstance(child, ast.Constant):
            yield Site(file, function, child)
        inner = function
        if isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            inner = f"{function}.{getattr(child, 'name', '<lambda>')}".removeprefix("<module>.")
        yield from _walk(child, file, inner)


def _nearest(sites: list[Site], holder: Holder) -> Site | None:
    """Several classes may have an attribute of one name, and one dict several lists."""
    owner, keys = holder.label.partition(".")[0], re.findall(r"\['[^']*'\]", holder.label)
    return min(
        sites,
        key=lambda site: (not site.function.startswith(owner), not all(key in ast.unparse(site.node) for key in keys)),
        default=None,
    )


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _is(node: ast.AST, name: str) -> bool:
    """Whether this is `name`, `x.name`, or an item of one."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return _last_name(node) == name


def _mentions(node: ast.AST, name: str) -> bool:
    return any(_last_name(part) == name for part in ast.walk(node))


def _calls_method(node: ast.AST, name: str, methods: set[str]) -> bool:
    if not (isinstance(node, ast.Call) and _last_name(node.func) in methods):
        return False
    subject = node.args[:1] if _last_name(node.func).startswith("heap") else [getattr(node.func, "value", node.func)]
    return any(_is(part, name) for part in subject)


def _adds_to(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.AugAssign):
        return _is(node.target, name)
    if isinstance(node, ast.Assign):
        targets = [target for target in node.targets if _is(target, name)]
        grows = _mentions(node.value, name) and not _is(node.value, name)
        return any(grows or isinstance(target, ast.Subscript) for target in targets)
    return _calls_method(node, name, _ADDS)


def _is_item_assignment(node: ast.AST, holder: Holder) -> bool:
    """`pool[i] = x` overwrites in a list, as a ring buffer does, but adds to a dict."""
    return holder.kind == "sequence" and isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)


def _takes_from(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Delete):
        return any(_is(target, name) for target in node.targets)
    if isinstance(node, ast.Assign) and any(_last_name(target) == name for target in node.targets):
        value = node.value
        is_fresh = isinstance(value, ast.List | ast.Dict | ast.Constant) and not _mentions(value, name)
        return is_fresh or (isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Slice))
    return _calls_method(node, name, _REMOVES)


def _tests_for_none(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and bool(re.search(r"is None$|^not hasattr", ast.unparse(node.test)))


def _compared_with_length(node: ast.AST, name: str) -> ast.AST | None:
    if isinstance(node, ast.Compare) and len(node.comparators) == 1:
        for one, other in ((node.left, node.comparators[0]), (node.comparators[0], node.left)):
            if isinstance(one, ast.Call) and _last_name(one.func) == "len" and one.args and _is(one.args[0], name):
                return other
    return None


def _number(node: ast.AST, owner: str, numbers: dict[str, int]) -> int | None:
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _number(node.left, owner, numbers), _number(node.right, owner, numbers)
        return None if left is None or right is None else _ARITHMETIC[type(node.op)](left, right)
    name = _last_name(node)
    matches = {value for label, value in numbers.items() if name and label.rpartition(".")[2] == name}
    return numbers.get(f"{owner}.{name}", matches.pop() if len(matches) == 1 else None)
