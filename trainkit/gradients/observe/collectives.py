"""Follows the job's collectives: whether all ranks make the same call, and whether a gradient is lost there.

Collectives are matched only by their order, so ranks that disagree hang, abort or exchange the wrong tensors.
The ranks compare their calls first, in a separate process group, so the report can say where each rank was.
"""

import inspect
import itertools
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from trainkit.gradients.observe.passes import RoundRecorder
from trainkit.gradients.records import Gather, Stop
from trainkit.inject import journal
from trainkit.inject.exits import Position
from trainkit.inject.frames import user_site
from trainkit.inject.patches import Patcher
from trainkit.inject.rendezvous import Rendezvous
from trainkit.inject.tensors import map_tensors, tensors_in

_NUMBERS = 7  # the most that a barrier carries
_INIT_SIGNATURE = inspect.signature(dist.init_process_group)
_stores = itertools.count()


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


def join_privately(
    init_process_group: Callable[..., None], where: Rendezvous | None, *args: Any, **kwargs: Any
) -> None:
    """The job's group gets a store of this trial's own, in place of the port that the script names."""
    given = _INIT_SIGNATURE.bind(*args, **kwargs).arguments
    if given.get("store") is None and (place := _place_in_group(given)):
        number = next(_stores)
        path = os.path.join(os.environ["TRAINKIT_JOB"], f"store-{number}")
        store = where.store(number) if where else dist.FileStore(path, -1)
        given |= {"store": store, "init_method": None, "rank": place[0], "world_size": place[1]}
    init_process_group(**given)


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


class _Gathered(torch.autograd.Function):
    """Gives every rank's `share`, which has already been gathered into `stack`, a way back."""

    @staticmethod
    def forward(ctx: Any, share: torch.Tensor, stack: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return stack.view(-1, *share.shape).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _summed(ctx.group, gradient)[dist.get_rank(ctx.group)], None, None


def _summed(group: Any, gradient: torch.Tensor, divisor: int = 1) -> torch.Tensor:
    total = gradient.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total / divisor


class Gathers:
    """Sees collectives that are given a tensor with a graph. If `exact`, it sends the gradient back through them.

    Every rank's loss depends on what it gathered, so the exact gradient of a rank's share is the sum over all ranks.
    """

    def __init__(self, patcher: Patcher, observer: RoundRecorder, exact: bool) -> None:
        self._observer, self._exact = observer, exact
        self._within = False  # one of torch's spellings may call another
        self._in_function: list[tuple[str, torch.Tensor, Any]] | None = None
        observer.around_function = self._function
        for name in ("all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce"):
            patcher.wrap(dist, name, partial(self._collective, name), optional=name == "all_gather_single")

    def _collective(self, name: str, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._within or self._observer.in_backward:
            return collective(*args, **kwargs)
        self._within = True
        try:
            work = collective(*args, **kwargs)
        finally:
            self._within = False
        given = inspect.signature(collective).bind(*args, **kwargs).arguments
        group, (output, *rest) = given.get("group"), given.values()
        share = output if name == "all_reduce" else rest[0]
        if work is not None or not share.is_floating_point():
            return work
        if self._in_function is not None and name != "all_reduce":
            self._in_function.append((name, _flat(output), group))
        elif torch.is_grad_enabled() and share.grad_fn is not None:
            self._observer.trace.gathers.append(Gather(name, user_site(), ""))
            if self._exact:
                _reconnect(name, output, share, group, given.get("op", dist.ReduceOp.SUM))
        return work

    def _function(self, name: str, apply: Callable[..., Any], *args: Any) -> Any:
        """A hand-written Function that returns just what it has gathered may drop the gradient as well."""
        outer, self._in_function = self._in_function, []
        try:
            output, gathered = apply(*args), self._in_function
        finally:
            self._in_function = outer
        shares = [tensor for tensor in tensors_in(args) if tensor.requires_grad] if len(gathered) == 1 else []
        if len(shares) != 1 or not torch.is_grad_enabled() or not tensors_in(output):
            return output
        collective, stack, group = gathered[0]
        own = stack.chunk(dist.get_world_size(group))[dist.get_rank(group)]
        if not (torch.equal(_flat(output), stack) and torch.equal(_flat(shares), own)):
            return output
        self._observer.trace.gathers.append(Gather(collective, user_site(), name))
        if not self._exact:
            return output
        sizes = [tensor.numel() for tensor in tensors_in(output)]
        parts = iter(_Gathered.apply(shares[0], stack, group).flatten().split(sizes))
        return map_tensors(output, lambda tensor: next(parts).view(tensor.shape).clone())


def _flat(tensors: Any) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors_in(tensors)])


def _reconnect(name: str, output: Any, share: torch.Tensor, group: Any, operation: Any) -> None:
    if name == "all_gather":
        output[:] = [part.clone() for part in _Gathered.apply(share, _flat(output), group)]
    elif name != "all_reduce":
        output.copy_(_Gathered.apply(share, _flat(output), group).view(output.shape))
    elif operation == dist.ReduceOp.SUM:
        share.register_hook(partial(_summed, group))
    elif operation == dist.ReduceOp.AVG:
        share.register_hook(partial(_summed, group, divisor=dist.get_world_size(group)))
