"""Searches the user's source for the lines that fill a holder, limit it or empty it."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from trainkit.host_memory.diagnosis.syntax import (
    adds_to,
    calls_method,
    compared_with_length,
    is_item_assignment,
    last_name,
    named_values,
    number_of,
    refers_to,
    takes_from,
    tests_for_none,
    updates_in_place,
    updates_metric,
    uses_name,
)
from trainkit.host_memory.records import Holder
from trainkit.inject.frames import is_user_file
from trainkit.report import Location

_SET_UP = ("__init__", "__post_init__", "__len__", "make_loader", "setup", "<module>")
_PERIODIC = re.compile(r"%|rank|main|master")  # if step % 10 == 0; if rank == 0
_END_OF_EPOCH = re.compile(r"(epoch|validation|evaluation|test)_end$|^on_evaluate$")  # on_validation_epoch_end


@dataclass(frozen=True)
class Site:
    """A node of the source, and the function that it is in."""

    file: str
    function: str
    node: Any
    parents: tuple[ast.AST, ...] = ()  # inside that function, itself included, and outermost first

    @property
    def name(self) -> str:
        """The function's name without its class."""
        return self.function.rpartition(".")[2]

    @property
    def owner(self) -> str:
        """The outermost class or function."""
        return self.function.partition(".")[0]

    @property
    def loops(self) -> list[ast.For | ast.While]:
        return [parent for parent in self.parents if isinstance(parent, ast.For | ast.While)]

    @property
    def in_loop(self) -> bool:
        """Whether it may run at every step."""
        return self.name not in _SET_UP or (self.name == "<module>" and bool(self.loops))

    @property
    def statement(self) -> ast.stmt:
        return next(node for node in (self.node, *reversed(self.parents)) if isinstance(node, ast.stmt))

    @property
    def block(self) -> list[ast.stmt]:
        """The list of statements that contains this one."""
        blocks = (getattr(parent, part, []) for parent in reversed(self.parents) for part in ("body", "orelse"))
        return next((b for b in blocks if isinstance(b, list) and self.statement in b), [self.statement])


class Code:
    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def _near(self, *words: str) -> list[Site]:
        """All sites of the files that have one of these words. A large project has too many files to parse them all."""
        files = ((file, text) for file, text in self.sources.items() if not _words_in(text).isdisjoint(words))
        return [site for file, text in files for site in _parse(file, text)]

    def _matching(self, pattern: str) -> list[Site]:
        return [site for file, text in self.sources.items() if re.search(pattern, text) for site in _parse(file, text)]

    def _about(self, holder: Holder) -> list[Site]:
        return self._near(*holder.names, holder.metric, *re.findall(r"\['(\w+)'\]", holder.path))

    def _in_loop(self, holder: Holder) -> list[Site]:
        return [site for site in self._about(holder) if site.in_loop]

    def _in_file(self, file: str) -> list[Site]:
        return _parse(file, self.sources.get(file, ""))

    def _in_function_of(self, at: Site) -> list[Site]:
        return [site for site in self._in_file(at.file) if site.function == at.function]

    def location(self, file: str, line: int, note: str = "") -> Location:
        lines = self.sources.get(file, "").split("\n")
        return Location(file, line, lines[line - 1].strip() if 0 < line <= len(lines) else "", note)

    def location_of(self, site: Site, note: str) -> Location:
        return self.location(site.file, site.node.lineno, note)

    def text(self, site: Site) -> str:
        return ast.get_source_segment(self.sources[site.file], site.node) or ast.unparse(site.node)

    def filling(self, holder: Holder) -> Site | None:
        """Where the holder is added to, or else where the loop first mentions it."""
        sites = self._about(holder)
        if holder.kind == "lru_cache":
            found = [site for site in sites if isinstance(site.node, ast.FunctionDef) and site.node.name == holder.name]
        else:
            found = [site for site in sites if any(adds_to(site.node, name) for name in holder.names)]
            found = found or [site for site in sites if holder.metric and updates_metric(site.node, holder.metric)]
            keys = re.findall(r"\[('[^']*')\]", holder.path)[-1:] if holder.kind == "graph" else []
            in_place = (site for site in sites if site.in_loop and updates_in_place(site.node))
            # stats.get("loss").add_(loss) names the holder only by its key
            found = [site for site in in_place if any(key in ast.unparse(site.node.func) for key in keys)] or found
        return _nearest([site for site in found if site.in_loop] or found, holder) or self.reading(holder)

    def reading(self, holder: Holder) -> Site | None:
        return _nearest([site for site in self._in_loop(holder) if refers_to(site.node, holder.name)], holder)

    def builds_on_itself(self, holder: Holder) -> bool:
        """Whether the new value depends on the old one, as in `total += loss` or `output, state = cell(x, state)`.

        This is not so for `loss = loss / steps`, if each step computes a new `loss` first.
        """
        updates, fresh = False, False
        for site in self._about(holder):
            node = site.node
            is_here = site.in_loop and holder.local_to in ("", site.name)
            if is_here and isinstance(node, ast.Assign) and any(uses_name(each, holder.name) for each in node.targets):
                updates |= uses_name(node.value, holder.name)
                is_computed = any(isinstance(part, ast.Call) for part in ast.walk(node.value))
                fresh |= bool(site.loops) and is_computed and not uses_name(node.value, holder.name)
            updates |= is_here and updates_in_place(node) and holder.path != holder.name
            updates |= calls_method(node, holder.name, {"add_"})
            updates |= is_here and isinstance(node, ast.AugAssign) and refers_to(node.target, holder.name)
        return updates and not fresh

    def subject(self, holder: Holder) -> Site | None:
        """The expression that the loop uses for the holder, or for the metric that owns it."""
        updates = (site for site in self._about(holder) if holder.metric and updates_metric(site.node, holder.metric))
        if site := next(updates, None) if holder.metric else self.filling(holder):
            names = (holder.metric,) if holder.metric else holder.names
            node = next((node for node in ast.walk(site.node) if last_name(node) in names), None)
            return replace(site, node=node) if node else None
        return None

    def caller(self, holder: Holder, filling: Site) -> Site | None:
        """The user's call that leads to `filling`, if that line is in a library or in a method of a meter."""
        function, in_library = filling.name, not is_user_file(filling.file)
        parts = set(re.findall(r"\w+", holder.path)) - {holder.name}
        keys = re.findall(r"\['[^']*'\]", holder.path)  # meters['loss'].update(loss)
        for site in self._near(function):
            if isinstance(site.node, ast.Call) and last_name(site.node.func) == function and is_user_file(site.file):
                called = called_name(site)
                is_its_own = (set(re.findall(r"\w+", called)[:-1]) - {"self"}) & parts
                if in_library or (is_its_own and ("[" not in called or all(key in called for key in keys))):
                    return site
        return None

    def kept_value(self, holder: Holder) -> Site | None:
        """The expression that is stored in the holder. In a meter's method, the argument that is passed for it."""
        site = self.filling(holder)
        if site is None or not (updates_in_place(site.node) or any(adds_to(site.node, name) for name in holder.names)):
            return None
        if not isinstance(site.node, ast.Call):
            value = site.node.value
        elif last_name(site.node.func) in ("append", "appendleft", "add", "put", "insert", "add_") and site.node.args:
            value = site.node.args[-1]
        else:
            return None
        definition, caller = site.parents[0] if site.parents else None, self.caller(holder, site)
        if caller and isinstance(definition, ast.FunctionDef) and not isinstance(value, ast.Subscript | ast.Call):
            parameters = [parameter.arg for parameter in definition.args.args if parameter.arg != "self"]
            for parameter, argument in zip(parameters, caller.node.args, strict=False):
                if uses_name(value, parameter):
                    return replace(caller, node=argument)
        return replace(site, node=value)

    def is_slice(self, site: Site) -> bool:
        """Whether this is `x[a:b]`, or a variable that its function sets to one."""
        assignments = (s.node for s in self._in_function_of(site) if isinstance(s.node, ast.Assign))
        values = [
            a.value for a in assignments if isinstance(site.node, ast.Name) and refers_to(a.targets[0], site.node.id)
        ]
        return any(isinstance(part, ast.Slice) for node in (site.node, *values) for part in ast.walk(node))

    def record_written_to(self, holder: Holder) -> Site | None:
        """`self.records[i]` in `record = self.records[i]`, where `record[key] = ...` follows."""
        for site in self._about(holder):
            match site.node:
                case ast.Assign([record, *_], ast.Subscript() as item) if refers_to(item, holder.name):
                    name = last_name(record)
                    if name and any(adds_to(other.node, name) for other in self._in_function_of(site)):
                        return replace(site, node=item)
        return None

    def _creation(self, holder: Holder) -> Site | None:
        assignments = (site for site in self._about(holder) if isinstance(site.node, ast.Assign))
        return _nearest([site for site in assignments if last_name(site.node.targets[0]) == holder.name], holder)

    def lru_decorator(self, holder: Holder) -> Site | None:
        site = self.filling(holder)
        decorators = getattr(site and site.node, "decorator_list", ())
        return next((replace(site, node=d) for d in decorators if site and "lru_cache" in ast.unparse(d)), None)

    def after_each_epoch(self, holder: Holder) -> tuple[Site, str] | None:
        """The last statement that uses the holder in an epoch, and the holder's name there."""
        if (subject := self.subject(holder)) is None:
            return None
        name, owner = self.text(subject), subject.function.rpartition(".")[0]
        for site in self._about(holder):
            is_hook = isinstance(site.node, ast.FunctionDef) and _END_OF_EPOCH.search(site.node.name)
            if is_hook and site.function == owner and uses_name(site.node, last_name(subject.node)):
                last = site.node.body[-1]
                return None if isinstance(last, ast.Return) else (replace(site, node=last), name)
        for site in self._about(holder):
            is_read = holder.metric and calls_method(site.node, holder.metric, {"compute"})
            if is_read and isinstance(site.statement, ast.Assign | ast.Expr) and site.loops[-1:] != subject.loops[-1:]:
                return site, ast.unparse(site.node.func.value)
        if len(subject.loops) >= 2:
            return replace(subject, node=subject.loops[-2].body[-1]), name
        call = self._call_in_loop(subject.name)
        known_there = [n for n in ast.walk(call.node) if last_name(n) in (holder.metric, holder.name)] if call else []
        if call and subject.loops and (known_there or holder.path == name):
            last = call.loops[-1].body[-1]
            return replace(call, node=last), ast.unparse(known_there[0]) if known_there else name
        return None

    def _call_in_loop(self, function: str) -> Site | None:
        calls = (site for site in self._near(function) if isinstance(site.node, ast.Call) and site.loops)
        return next((site for site in calls if last_name(site.node.func) == function), None)

    def renewed_each_epoch(self, holder: Holder) -> int | None:
        """The line that creates the holder again, before each run of the loop that fills it."""
        if (at := self.filling(holder)) is None or not at.loops:
            return None
        for site in self._in_function_of(at):
            is_outside = at.loops[-1] not in site.loops and set(site.loops) <= set(at.loops)
            comes_again = site.loops or (holder.local_to and self._call_in_loop(at.name))
            if is_outside and comes_again and takes_from(site.node, holder.name):
                return site.node.lineno
        return None

    def writes_into(self, holder: Holder) -> bool:
        items = (site.node for site in self._in_loop(holder) if isinstance(site.node, ast.Subscript))
        return any(isinstance(item.ctx, ast.Store) and refers_to(item, holder.name) for item in items)

    def calling(self, pattern: str) -> Site | None:
        """A call to a function whose name matches, one made in the loop if there is any."""
        calls = (site for site in self._matching(rf"({pattern})\(") if isinstance(site.node, ast.Call))
        matching = (site for site in calls if re.fullmatch(pattern, last_name(site.node.func)))
        return min(matching, key=lambda site: not site.in_loop, default=None)

    def conditions(self) -> list[Site]:
        """The `if` statements that may run in every step, in the files where one tests a remainder."""
        sites = self._matching(r"\b(if|and|or)\b.*%|%.*[=!]= *\d")
        return [site for site in sites if site.in_loop and isinstance(site.node, ast.If)]

    def names_on(self, file: str, line: int) -> list[str]:
        """The functions that a line calls, the outermost first."""
        calls = (site for site in self._in_file(file) if site.node.lineno == line and isinstance(site.node, ast.Call))
        return [called_name(site) for site in calls if last_name(site.node.func)][:2]

    def emptying(self, holder: Holder) -> Site | None:
        """Where the function that fills the holder also takes things out of it.

        A `reset` method elsewhere does not count: forgetting to call it is the usual fault.
        """
        if (at := self.filling(holder)) is None:
            return None
        sites = [site for site in self._in_function_of(at) if site.loops or not at.loops]
        first_time = {node for s in sites if tests_for_none(s.node) for part in s.node.body for node in ast.walk(part)}
        return next((s for s in sites if s.node not in first_time and takes_from(s.node, holder.name)), None)

    def fills_conditionally(self, holder: Holder) -> bool:
        """Whether filling has a condition such as "not cached yet". In a loop, only enclosing conditions count."""
        if (at := self.filling(holder)) is None:
            return False
        nodes = at.parents if at.loops else [site.node for site in self._in_function_of(at)]
        tests = [ast.unparse(node.test) for node in nodes if isinstance(node, ast.If | ast.IfExp)]
        has_try = not at.loops and any(isinstance(node, ast.Try) for node in nodes)
        return has_try or not all(map(_PERIODIC.search, tests))

    def may_empty(self, holder: Holder) -> bool:
        """Whether any function that could run in the loop takes things out of the holder."""
        sites = [site for site in self._in_loop(holder) if site.loops or not self._runs_once(site, holder)]
        return any(takes_from(site.node, name) for site in sites for name in (holder.name, holder.metric) if name)

    def _runs_once(self, site: Site, holder: Holder) -> bool:
        return site.name == holder.local_to and not self._call_in_loop(site.name)

    def _length_tests(self, holder: Holder) -> list[Site]:
        """The expressions that the holder's length is compared with."""
        limits = ((site, compared_with_length(site.node, holder.name)) for site in self._in_loop(holder))
        return [replace(site, node=limit) for site, limit in limits if limit is not None]

    def least_length(self, holder: Holder, numbers: dict[str, int], cap: int) -> int:
        """The number of items that a pool must have before the code uses it."""
        values = (number_of(site.node, site.owner, numbers) for site in self._length_tests(holder))
        return max((value for value in values if value and value < cap), default=0)

    def _cap_expression(self, holder: Holder) -> Site | None:
        if holder.cap is None:
            return next(iter(self._length_tests(holder)), None)
        site = self.lru_decorator(holder) or self._creation(holder)
        call = site and (site.node.value if isinstance(site.node, ast.Assign) else site.node)
        if site is None or not isinstance(call, ast.Call):
            return None
        limits = [k.value for k in call.keywords if k.arg in ("maxlen", "maxsize")] or call.args[-1:]
        return replace(site, node=limits[0]) if limits else None

    def cap_name(self, holder: Holder) -> str:
        site = self._cap_expression(holder)
        return last_name(site.node) if site else ""

    def cap_setting(self, holder: Holder, cap: int) -> Site | None:
        """The number that sets a limit, if it is written in only one place. Otherwise, where the limit is used."""
        if (used := self._cap_expression(holder)) is None:
            return None
        name, owner = last_name(used.node), used.owner
        written = [
            replace(site, node=value)
            for site in self._near(name, owner)
            for key, value in named_values(site.node, owner)
            if name and key in (name, owner) and isinstance(value, ast.Constant) and value.value == cap
        ]
        return written[0] if len(written) == 1 else used

    def cap(self, holder: Holder, numbers: dict[str, int]) -> int | None:
        """N, from code such as `if len(pool) > N: pool.pop(0)` or `if len(pool) < N: pool.append(x)`."""
        nodes = [site.node for site in self._in_loop(holder)]
        adds = {node for node in nodes if adds_to(node, holder.name) and not is_item_assignment(node, holder)}
        for site in (site for site in self._in_loop(holder) if isinstance(site.node, ast.If | ast.While)):
            limit = next(filter(None, (compared_with_length(n, holder.name) for n in ast.walk(site.node.test))), None)
            value = number_of(limit, site.owner, numbers) if limit else None
            if not value or value + 1 < holder.items:
                continue
            inside = {node for statement in (*site.node.body, *site.node.orelse) for node in ast.walk(statement)}
            removes = any(takes_from(node, holder.name) for node in inside)
            # Either it is filled only under this condition, or its items are replaced once it is full.
            if removes or (adds & inside and (adds <= inside or self.emptying(holder))):
                return value
        return None


def called_name(site: Site) -> str:
    return ast.unparse(site.node.func)


@lru_cache(maxsize=4096)
def _words_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


@lru_cache(maxsize=256)
def _parse(file: str, text: str) -> list[Site]:
    try:
        return list(_walk(ast.parse(text), file, "<module>", ()))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _walk(node: ast.AST, file: str, function: str, parents: tuple[ast.AST, ...]) -> Iterator[Site]:
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno") and not isinstance(child, ast.Constant):
            yield Site(file, function, child, parents)
        if isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            inner = f"{function}.{getattr(child, 'name', '<lambda>')}".removeprefix("<module>.")
            yield from _walk(child, file, inner, (child,))
        else:
            yield from _walk(child, file, function, (*parents, child))


def _nearest(sites: list[Site], holder: Holder) -> Site | None:
    """Choose the site that matches the holder best. Several classes may have an attribute with the same name."""
    owner, keys = holder.label.partition(".")[0], re.findall(r"\['[^']*'\]", holder.label)  # log['loss']
    return min(
        sites,
        key=lambda site: (
            not site.function.startswith(owner) and not site.function.endswith(holder.local_to or "?"),
            not all(key in ast.unparse(site.node) for key in keys),
        ),
        default=None,
    )
