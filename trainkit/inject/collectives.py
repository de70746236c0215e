"""Sees every collective that Python code starts, however it is spelled or imported."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import tensors_in
from trainkit.units import plural

# ProcessGroup's methods, and their public names. Which of them exist depends on the release.
_SAME_SIZE = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce_coalesced",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "allgather": "all_gather",
    "_allgather_base": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
}
_ANY_SIZE = {
    "barrier": "barrier",
    "gather": "gather",
    "scatter": "scatter",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "all_to_all_single": "all_to_all_single",
}


def before_each(patcher: Patcher, listener: Callable[[Any, str], None]) -> None:
    """Calls `listener(group, what)`, with `what` such as "`all_reduce` on 3 float32 values".

    DDP's own all-reduce starts in C++, and is not among them.
    """

    def announce(name: str, sized: bool, collective: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        listener(group, f"`{name}`" + (_describe(tensors_in(args[:1])) if sized else ""))
        return collective(group, *args, **kwargs)

    for method, name in (_SAME_SIZE | _ANY_SIZE).items():
        around = partial(announce, name, method in _SAME_SIZE)
        patcher.wrap(dist.ProcessGroup, method, around, optional=method not in ("allreduce", "barrier"))


def _describe(tensors: list[torch.Tensor]) -> str:
    if not tensors or tensors[0].is_sparse:
        return ""
    count = sum(math.prod(tensor.shape) for tensor in tensors)
    return " on " + plural(count, f"{str(tensors[0].dtype).removeprefix('torch.')} value")
