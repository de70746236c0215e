"""Tests whether one node of a syntax tree adds to a variable, removes from it, or limits its size."""

import ast
import operator
import re
from collections.abc import Callable

from trainkit.host_memory.records import Holder

_ADDS = {
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "add_",
    "update",
    "setdefault",
    "put",
    "put_nowait",
    "write",
    "heappush",
}
_REMOVES = {"clear", "pop", "popleft", "popitem", "remove", "discard", "heappop", "heappushpop", "reset", "cache_clear"}
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def refers_to(node: ast.AST, name: str) -> bool:
    """Whether this is `name`, `x.name`, or an item of one."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return last_name(node) == name


def uses_name(node: ast.AST, name: str) -> bool:
    return any(last_name(part) == name for part in ast.walk(node))


def calls_method(node: ast.AST, name: str, methods: set[str]) -> bool:
    if not (isinstance(node, ast.Call) and last_name(node.func) in methods):
        return False
    subject = node.args[:1] if last_name(node.func).startswith("heap") else [getattr(node.func, "value", node.func)]
    return any(refers_to(part, name) for part in subject)


def adds_to(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.AugAssign):
        return refers_to(node.target, name)
    if isinstance(node, ast.Assign):
        targets = [target for target in node.targets if refers_to(target, name)]
        grows = uses_name(node.value, name) and not refers_to(node.value, name)
        return any(grows or isinstance(target, ast.Subscript) for target in targets)
    return calls_method(node, name, _ADDS)


def updates_in_place(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) == "add_" and bool(node.args)


def is_item_assignment(node: ast.AST, holder: Holder) -> bool:
    """`pool[i] = x` overwrites in a list, as a ring buffer does, but adds to a dict."""
    return holder.kind == "sequence" and isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)


def takes_from(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Delete):
        return any(refers_to(target, name) for target in node.targets)
    if isinstance(node, ast.Assign) and any(last_name(target) == name for target in node.targets):
        value = node.value
        is_fresh = isinstance(value, ast.List | ast.Dict | ast.Constant) and not uses_name(value, name)
        return is_fresh or (isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Slice))
    return calls_method(node, name, _REMOVES)


def tests_for_none(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and bool(re.search(r"is None$|^not hasattr", ast.unparse(node.test)))


def compared_with_length(node: ast.AST, name: str) -> ast.AST | None:
    if isinstance(node, ast.Compare) and len(node.comparators) == 1:
        for one, other in ((node.left, node.comparators[0]), (node.comparators[0], node.left)):
            if isinstance(one, ast.Call) and last_name(one.func) == "len" and one.args and refers_to(one.args[0], name):
                return other
    return None


def number_of(node: ast.AST, owner: str, numbers: dict[str, int]) -> int | None:
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = number_of(node.left, owner, numbers), number_of(node.right, owner, numbers)
        return None if left is None or right is None else _ARITHMETIC[type(node.op)](left, right)
    name = last_name(node)
    matches = {value for label, value in numbers.items() if name and label.rpartition(".")[2] == name}
    return numbers.get(f"{owner}.{name}", matches.pop() if len(matches) == 1 else None)


def named_values(node: ast.AST, owner: str) -> list[tuple[str, ast.AST]]:
    """Names and values, as in `size = 5`, `f(size=5)` and `def f(size=5)`. In `owner(5)`, the name is `owner`."""
    if isinstance(node, ast.Assign):
        return [(last_name(node.targets[0]), node.value)]
    if isinstance(node, ast.FunctionDef):
        return [
            (a.arg, value) for a, value in zip(reversed(node.args.args), reversed(node.args.defaults), strict=False)
        ]
    if isinstance(node, ast.Call):
        by_position = [(owner, value) for value in node.args if last_name(node.func) == owner]
        return [*by_position, *((keyword.arg or "", keyword.value) for keyword in node.keywords)]
    return []


def updates_metric(node: ast.AST, metric: str) -> bool:
    return calls_method(node, metric, {"update"}) or (isinstance(node, ast.Call) and refers_to(node.func, metric))
