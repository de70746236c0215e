"""The batches that a traced script gets: its largest early on, and all at another size if that is being tried."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.gpu_memory.fit.observe.batches import shapes_of, size_of
from trainkit.gpu_memory.fit.observe.recorder import DeviceRecorder
from trainkit.gpu_memory.fit.records import FitPlan
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import tensors_in
from trainkit.inject.tracing.pretend import is_gpu

_BATCHES_AHEAD, _SECONDS_AHEAD, _BATCHES_KEPT = 500, 3.0, 16


class Feed:
    def __init__(self, plan: FitPlan, patcher: Patcher, recorder: DeviceRecorder, in_model: Callable[[], bool]) -> None:
        self.caveats: set[str] = set()
        self._recorder, self._is_models_own, self._looks_ahead = recorder, in_model, plan.skips_ahead
        self._written, self._wanted, self._dim = plan.written_batch, plan.settings.batch_size, plan.settings.batch_dim
        patcher.wrap(_BaseDataLoaderIter, "__next__", self._draw)
        for name in ("rand", "randn", "randint") if self._wanted and plan.skips_ahead else ():
            patcher.wrap(torch, name, self._random)

    def _draw(self, draw: Callable[..., Any], iterator: Any) -> Any:
        if not hasattr(iterator, "trainkit_epoch"):  # it is inside another loader
            return draw(iterator)
        shapes, ahead = vars(iterator).setdefault("trainkit_feed", ([], []))
        if self._looks_ahead and len(shapes) == 2 and shapes[0] != shapes[1]:
            ahead += self._largest_first(lambda: draw(iterator))
        batch = ahead.pop(0) if ahead else draw(iterator)
        if len(shapes) <= 2:
            shapes.append(shapes_of(batch))
        if not self._wanted or (self._written and not size_of(batch, self._dim)):
            return batch
        size = size_of(batch, self._dim) or 1
        self._written = self._written or size
        return self._recorder.resized(batch, -(-size * self._wanted // self._written), self._dim)

    def _largest_first(self, draw: Callable[[], Any]) -> list[Any]:
        """Where shapes change, it is a rare batch that runs out of memory."""
        kept: list[Any] = []
        deadline = time.monotonic() + _SECONDS_AHEAD
        with suppress(StopIteration):
            for _ in range(_BATCHES_AHEAD):
                kept.append(draw())
                kept.sort(key=lambda batch: -sum(tensor.nbytes for tensor in tensors_in(batch)))
                del kept[_BATCHES_KEPT:]
                if time.monotonic() > deadline:
                    break
        self.caveats |= {"looked-ahead"} if kept else set()
        return kept

    def uploaded(self, tensor: Tensor) -> Tensor:
        """For a script that has no loader."""
        is_batch = size_of(tensor, self._dim) == self._written and not self._is_models_own()
        return self._recorder.resized(tensor, self._wanted, self._dim) if is_batch and self._wanted else tensor

    def _random(self, make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Noise and synthetic batches are made on the card."""
        if is_gpu(kwargs.get("device")) and args and not self._is_models_own():
            is_spread = not isinstance(args[-1], tuple | list)
            shape = list(args if is_spread else args[-1])
            if shape[self._dim : self._dim + 1] == [self._written] and not (is_spread and "size" in kwargs):
                shape[self._dim] = self._wanted
                args = (*([] if is_spread else args[:-1]), shape)
        return make(*args, **kwargs)
