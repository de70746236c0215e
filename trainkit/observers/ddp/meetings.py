"""Before every collective, the ranks tell each other what they are about to do.

Collectives pair up by order alone, so ranks that disagree hang, abort or exchange the wrong tensors.
Asking first, on a group of our own, turns all three into an immediate account of who was where.
"""

import hashlib
import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from trainkit.observers.ddp.records import Stop
from trainkit.observers.ddp.sites import user_site
from trainkit.observers.ddp.tensors import tensors_in
from trainkit.observers.inside import emit

# ProcessGroup's methods, which every spelling and import of a collective ends in, and their public names.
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


class Standoff(BaseException):
    """The ranks disagree. It is no Exception, so that the user's `except` clauses let it pass."""


class Meetings:
    def __init__(self) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend="gloo")
        for method, name in (_SAME_SIZE | _ANY_SIZE).items():
            if original := getattr(dist.ProcessGroup, method, None):
                setattr(dist.ProcessGroup, method, self._announced(original, name, sized=method in _SAME_SIZE))

    def meet(self, doing: str, secret: bytes = b"") -> list[int]:
        """Wait for every rank, and raise unless all are `doing` the same. Returns a digest of each one's `secret`."""
        mine = torch.tensor([_digest(doing.encode()), _digest(secret)], device="cpu")
        everyone = [torch.empty_like(mine) for _ in range(self.ranks)]
        dist.all_gather(everyone, mine, group=self.group)
        plans, secrets = torch.stack(everyone).T.tolist()
        if len(set(plans)) > 1:
            stops: list[Any] = [None] * self.ranks
            dist.all_gather_object(stops, Stop(self.rank, doing, user_site()), group=self.group)
            emit("standoff", stops)
            raise Standoff
        return secrets

    def from_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new tensor with the value that rank 0 has."""
        copy = tensor.detach().to("cpu", copy=True).contiguous()
        if copy.layout == torch.strided and copy.numel():
            dist.broadcast(copy.reshape(-1).view(torch.uint8), 0, group=self.group)
        return copy.to(tensor.device)

    def _announced(self, original: Callable[..., Any], name: str, sized: bool) -> Callable[..., Any]:
        @wraps(original)
        def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
            # A smaller group is left alone: the ranks outside it are not expected.
            if group is not self.group and group.size() == self.ranks:
                self.meet(f"calls `{name}`" + (_describe(tensors_in(args[:1])) if sized else ""))
            return original(group, *args, **kwargs)

        return collective


def _describe(tensors: list[torch.Tensor]) -> str:
    if not tensors or tensors[0].is_sparse:
        return ""
    count = sum(math.prod(tensor.shape) for tensor in tensors)
    return f" on {count:,} {str(tensors[0].dtype).removeprefix('torch.')} value{'s' * (count != 1)}"


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "big")
