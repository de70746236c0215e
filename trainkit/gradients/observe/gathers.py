"""Sees collectives that are given a tensor with a graph, and can send the gradient back through them.

Every rank's loss depends on what it gathered, so the exact gradient of a rank's share is the sum over all ranks.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from trainkit.gradients.observe.passes import RoundRecorder
from trainkit.gradients.records import Gather
from trainkit.inject.frames import user_site
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import map_tensors, tensors_in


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

    def _function(self, name: str, inputs: tuple[Any, ...], apply: Callable[[], Any]) -> Any:
        """A hand-written Function that returns just what it has gathered may drop the gradient as well."""
        outer, self._in_function = self._in_function, []
        try:
            output, gathered = apply(), self._in_function
        finally:
            self._in_function = outer
        shares = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad] if len(gathered) == 1 else []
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
