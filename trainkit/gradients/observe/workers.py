"""Notes which random generators a DataLoader worker draws from, and the state that each starts in."""

import copy
import inspect
import os
import pickle
import random
import sys
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from trainkit.gradients.records import WorkerDraw
from trainkit.inject import journal
from trainkit.inject.frames import Frame, frame_at, is_user_file
from trainkit.inject.patches import Patcher

_DEEPEST, _MOST_MEMBERS = 5, 40
_NUMBERS_AHEAD = 1 << 18


def follow_workers(patcher: Patcher) -> None:
    """The workers of an IterableDataset often share a seed on purpose, so they are left out."""
    patcher.wrap(_MapDatasetFetcher, "fetch", _fetch)


def describe_dataset(dataset: Any) -> str:
    with suppress(Exception):
        return f"{type(dataset).__name__} of {len(dataset)}"
    return type(dataset).__name__


def _fetch(fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    worker = torch.utils.data.get_worker_info()
    if worker is None or vars(fetcher).get("trainkit_has_fetched"):
        return fetch(fetcher, indices)
    fetcher.trainkit_has_fetched, found = True, []
    with suppress(Exception):
        found = [(name, each, _copy(each), owner) for name, each, owner in _generators(fetcher.dataset)]
    batch = fetch(fetcher, indices)
    with suppress(Exception):
        for name, generator, first, owner in found:
            if (before := _state(first)) != (after := _state(generator)):
                continues = _numbers(_copy(generator), 4)[4:12] in _numbers(first, _NUMBERS_AHEAD)
                about = os.getppid(), describe_dataset(fetcher.dataset), name, worker.id, time.time()
                journal.tell("draws", WorkerDraw(*about, before, after, continues, _line_using(name, owner)))
    return batch


def _generators(dataset: Any) -> Iterator[tuple[str, Any, type]]:
    """Each with its name, and the class whose code uses that name."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.RandomState, numpy.Generator) if numpy else ()))
    seen, pending, owner = set(), [("", dataset, type(dataset), 0)], type(dataset)
    while pending:
        name, value, holder, depth = pending.pop(0)
        if id(value) in seen or isinstance(value, random.SystemRandom):
            continue
        seen.add(id(value))
        if isinstance(value, kinds):
            yield name, value, holder
        elif depth < _DEEPEST and isinstance(value, list | tuple):
            pending += [(name, item, holder, depth + 1) for item in value[:_MOST_MEMBERS]]
        elif depth < _DEEPEST and not isinstance(value, type | type(os)) and hasattr(value, "__dict__"):
            members = islice(vars(value).items(), _MOST_MEMBERS)
            pending += [(f"self.{key}", item, type(value), depth + 1) for key, item in members]
            if method := _users_method(type(value)):
                owner = type(value) if not _users_method(owner) else owner
                used = (key for key in method.__code__.co_names if isinstance(method.__globals__.get(key), kinds))
                pending += [(key, method.__globals__[key], type(value), depth + 1) for key in used]
    yield "random.", random._inst, owner
    yield "torch.rand", torch.default_generator, owner
    if numpy:
        yield "np.random.", numpy.mtrand._rand, owner


def _users_method(kind: type) -> Any:
    methods = (inspect.getattr_static(kind, name, None) for name in ("__getitem__", "__call__"))
    return next(
        (each for each in methods if inspect.isfunction(each) and is_user_file(each.__code__.co_filename)), None
    )


def _line_using(name: str, owner: type) -> Frame | None:
    if (method := _users_method(owner)) is None:
        return None
    code = method.__code__
    lines = [frame_at(code.co_filename, line) for line in sorted({line for *_, line in code.co_lines() if line})]
    return next((line for line in lines if name in line.code), lines[0])


def _copy(generator: Any) -> Any:
    if hasattr(generator, "initial_seed"):
        return torch.Generator().set_state(generator.get_state())
    return copy.deepcopy(generator)


def _state(generator: Any) -> int:
    return zlib.crc32(pickle.dumps(generator.get_state().tolist() if hasattr(generator, "initial_seed") else generator))


def _numbers(generator: Any, count: int) -> bytes:
    """The next random words, as bytes."""
    if isinstance(generator, random.Random):
        return generator.randbytes(4 * count)
    if hasattr(generator, "initial_seed"):
        return array("i", torch.empty(count, dtype=torch.int32).random_(generator=generator).tolist()).tobytes()
    return bytes(generator.bytes(4 * count))
