"""The batches that a traced script gets: its largest early on, and all at another size if that is being tried."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.observers.containers import tensors_in
from trainkit.observers.patches import Patcher
from trainkit.observers.tracing.pretend import HOST, is_gpu
from trainkit.observers.tracing.tracer import Tracer
from trainkit.observers.tracing.values import worth_keeping
from trainkit.verbs.fit.in_job.batches import resized, shapes_of, size_of
from trainkit.verbs.fit.records import ScriptPlan

_BATCHES_AHEAD, _SECONDS_AHEAD, _BATCHES_KEPT = 500, 3.0, 16


class Feed:
    def __init__(self, plan: ScriptPlan, patcher: Patcher, tracer: Tracer, is_models_own: Callable[[], bool]) -> None:
        self.caveats: set[str] = set()
        self._tracer, self._is_models_own = tracer, is_models_own
        self._written, self._wanted, self._dim = plan.written_batch, plan.settings.batch_size, plan.settings.batch_dim
        patcher.wrap(_BaseDataLoaderIter, "__next__", self._draw)
        if self._wanted:
            for name in ("rand", "randn", "randint"):
                patcher.wrap(torch, name, self._random)
            if not plan.has_loader:
                tracer.arriving = self._upload

    def _draw(self, draw: Callable[..., Any], iterator: Any) -> Any:
        shapes, ahead = vars(iterator).setdefault("trainkit_feed", ([], []))
        if len(shapes) == 2 and shapes[0] != shapes[1]:
            ahead += self._largest_first(lambda: draw(iterator))
        batch = ahead.pop(0) if ahead else draw(iterator)
        if len(shapes) <= 2:
            shapes.append(shapes_of(batch))
        size = size_of(batch, self._dim) if self._wanted else None
        return self._resized(batch, -(-size * self._wanted // self._written)) if size and self._wanted else batch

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

    def _resized(self, batch: Any, size: int) -> Any:
        tracer = self._tracer
        with _disable_current_modes(), tracer.hidden():
            batch = resized(batch, size, self._dim, lambda tensor: tracer.values.everything or worth_keeping(tensor))
        for tensor in tensors_in(batch):
            if tensor.is_meta and not tracer.memory.holding(tensor):
                tracer.memory.put(tensor, HOST)
        return batch

    def _upload(self, tensor: Tensor) -> Tensor:
        is_batch = size_of(tensor, self._dim) == self._written and not self._is_models_own()
        return self._resized(tensor, self._wanted) if is_batch and self._wanted else tensor

    def _random(self, make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Noise and synthetic batches are made on the card."""
        if is_gpu(kwargs.get("device")) and args and not self._is_models_own():
            is_spread = not isinstance(args[-1], tuple | list)
            shape = list(args if is_spread else args[-1])
            if shape[self._dim : self._dim + 1] == [self._written] and not (is_spread and "size" in kwargs):
                shape[self._dim] = self._wanted
                args = (*([] if is_spread else args[:-1]), shape)
        return make(*args, **kwargs)
