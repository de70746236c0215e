"""Before every collective, the ranks tell each other what they are about to do.

Collectives are matched only by their order, so ranks that disagree hang, abort or exchange the wrong tensors.
The ranks compare their calls first, in a separate process group, so the report can say where each rank was.
"""

import ast
import inspect
import itertools
import linecache
import os
import re
import textwrap
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from trainkit.gradients.records import Stop
from trainkit.inject import journal
from trainkit.inject.exits import Position
from trainkit.inject.frames import Frame, is_user_file, label_of, site_at, user_site, user_stack
from trainkit.inject.patches import Patcher
from trainkit.inject.rendezvous import Rendezvous

BUFFER_BROADCAST = "starts DDP's broadcast of the buffers"
_NUMBERS = 7


class SideGroup:
    """A gloo group of all the ranks, beside the job's own. Until `connect` is called, this rank is alone."""

    def __init__(self, position: Callable[[], Position]) -> None:
        self.rank, self.ranks = 0, 1
        self.suspended = False  # under Join, ranks do different things on purpose
        self.last_collective = ""
        self._position = position
        self._group: Any = None

    def connect(self) -> None:
        """Call this on every rank, once the default group exists."""
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        # Not `new_group`: torch numbers those, and ends them along with the script's own.
        store = dist.PrefixStore("trainkit-side-group", dist.distributed_c10d._get_default_store())
        self._group = dist.ProcessGroupGloo(store, self.rank, self.ranks, timedelta(days=1))

    def barrier(self, doing: str, *numbers: int) -> list[list[int]]:
        """Wait for every rank, and go no further unless all are `doing` the same. Gives each number from every rank."""
        if self.ranks == 1 or self.suspended or threading.current_thread() is not threading.main_thread():
            return [[number] for number in numbers]
        mine = torch.tensor([zlib.crc32(doing.encode()), *numbers, *[0] * (_NUMBERS - len(numbers))], device="cpu")
        everyone = [torch.empty_like(mine) for _ in range(self.ranks)]
        with suppress(RuntimeError):  # a rank has gone, and will never do the same
            self._group.allgather([everyone], [mine]).wait()
            plans, *columns = zip(*(row.tolist() for row in everyone), strict=True)
            if len(set(plans)) == 1:
                self.last_collective = doing
                return [list(column) for column in columns[: len(numbers)]]
        journal.wait_to_be_ended("stop", Stop(self.rank, doing, user_site(), self._position()))

    def all_reduce(self, tensors: list[torch.Tensor]) -> None:
        """In place, across ranks. They must be dense and on the CPU."""
        for work in [self._group.allreduce([tensor]) for tensor in tensors]:
            work.wait()

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new tensor with the value that rank 0 has."""
        copy = tensor.detach().to("cpu", copy=True).contiguous()
        if copy.layout == torch.strided and copy.numel():
            self._group.broadcast([copy.reshape(-1).view(torch.uint8)]).wait()
        return copy.to(tensor.device)


@cache
def statement_at(filename: str, line: int) -> str:
    """The whole simple statement that `line` belongs to, or nothing."""
    lines = linecache.getlines(filename)
    for node in ast.walk(_tree(filename)):
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and node.lineno <= line <= (node.end_lineno or 0):
            return textwrap.dedent("".join(lines[node.lineno - 1 : node.end_lineno])).rstrip()
    return ""


def calls_on_stack(pattern: str) -> list[str]:
    """The statements that call something whose name matches, in the user's files that are on the stack."""
    found = []
    for filename in dict.fromkeys(frame.f_code.co_filename for frame in user_stack()):
        for node in ast.walk(_tree(filename)):
            if isinstance(node, ast.Call) and re.search(f"({pattern})$", ast.unparse(node.func)):
                found.append(statement_at(filename, node.lineno))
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
    if is_user_file(filename):
        journal.tell("sources", {label_of(filename): "".join(linecache.getlines(filename))})
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


_SIGNATURE = inspect.signature(dist.init_process_group)


def make_private(patcher: Patcher, where: Rendezvous | None, joined: Callable[[], None]) -> None:
    """`joined` is called whenever the script has made its default group."""
    numbers = itertools.count()

    def init(init_process_group: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
        if given.get("store") is None and (place := _place_in_group(given)):
            number = next(numbers)
            path = os.path.join(os.environ["TRAINKIT_JOB"], f"store-{number}")
            store = where.store(number) if where else dist.FileStore(path, -1)
            given |= {"store": store, "init_method": None, "rank": place[0], "world_size": place[1]}
        init_process_group(**given)
        joined()

    patcher.wrap(dist, "init_process_group", init)


def _place_in_group(given: dict[str, Any]) -> tuple[int, int] | None:
    """The rank and the group's size. None where torch would refuse the call, which is then left to it."""
    url = urlparse(given.get("init_method") or "env://")
    found: dict[str, Any] = dict(parse_qsl(url.query))
    if url.scheme == "env":
        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
            return None
        found = {name: os.environ.get(name.upper()) for name in ("rank", "world_size")} | found
    found |= {name: given[name] for name in ("rank", "world_size") if given.get(name, -1) != -1}
    rank, ranks = found.get("rank"), found.get("world_size")
    return None if rank is None or ranks is None else (int(rank), int(ranks))
