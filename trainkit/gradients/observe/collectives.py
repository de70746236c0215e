"""Before every collective, the ranks tell each other what they are about to do.

Collectives pair up by order alone, so ranks that disagree hang, abort or exchange the wrong tensors.
Asking first, on a group of our own, turns all three into an immediate account of who was where.
"""

import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trainkit.gradients.records import Stop
from trainkit.inject import journal
from trainkit.inject.exits_waiting import Position
from trainkit.inject.frames import user_site

BUFFER_BROADCAST = "starts DDP's broadcast of the buffers"
_NUMBERS = 5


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
