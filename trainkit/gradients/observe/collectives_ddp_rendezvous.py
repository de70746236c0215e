"""Gives each trial a rendezvous of its own, so that it never finds a real job's port, host or file."""

import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from trainkit.inject.patches import Patcher
from trainkit.inject.rendezvous import Rendezvous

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
