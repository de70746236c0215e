"""Makes a job draw the same random numbers in every trial."""

import hashlib
import multiprocessing
import os
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from trainkit.inject.patches import Patcher, after_import


def seed_everything(*key: object) -> None:
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest(), "big")
    random.seed(seed)
    # torch.manual_seed records a stack trace for each kind of device that is not in use, which is slow.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def seed_process(patcher: Patcher) -> None:
    """One seed for all ranks would give them the same data, which an unseeded job does not have."""
    who = os.environ.get("RANK"), os.environ.get("LOCAL_RANK"), multiprocessing.current_process().name
    seed_everything(*who)
    torch.cuda.manual_seed_all(torch.initial_seed())  # it waits until a GPU is used
    seeds = random.Random(repr(who))

    def seeded(default_rng: Callable[..., Any], seed: Any = None) -> Any:
        worker = torch.utils.data.get_worker_info()  # a forked one has a copy of `seeds`
        return default_rng([seeds.getrandbits(64), worker.seed if worker else 0] if seed is None else seed)

    after_import("numpy.random", lambda module: patcher.wrap(module, "default_rng", seeded))
