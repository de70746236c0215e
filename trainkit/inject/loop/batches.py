"""The batches of `make_batch`, which is one batch, a loader, an iterator, or a function that gives any of those."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainkit.errors import BadInput
from trainkit.inject import journal
from trainkit.inject.tensors import map_tensors, tensors_in

_BATCHES_REPEATED = 9  # an odd number, so that ranks that take turns do not always get the same ones


class Batches:
    """An endless stream. Once the batches have run out, the last few are used again."""

    def __init__(self, given: Any) -> None:
        self.source: Any = None  # the loader or iterator, if there is one
        self.has_run_out = False
        self._given = given
        self._stream: Iterator[Any] | None = None
        self._recent: deque[Any] = deque(maxlen=_BATCHES_REPEATED)
        self._has_given = False

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.next_for_this_rank()

    def next_for_this_rank(self) -> Any:
        """`check` replaces this, to share the batches out among the ranks."""
        return self.draw()

    def draw(self) -> Any:
        if not self.has_run_out:
            try:
                return self._remembered(self._new())
            except (StopIteration, IndexError) as error:
                is_empty = isinstance(error, StopIteration)
                if not (is_empty or (self._has_given and self._stream is None)):  # as from `batches.pop()`
                    raise
                if not self._has_given:
                    raise BadInput("make_batch has no batch to give: its iterator is empty") from None
                if not self._recent:
                    raise BadInput("make_batch ran out of batches before the last step. Pass fewer `steps`.") from None
            self.has_run_out = True
            journal.note("`make_batch` ran out, so its last batches were used again.")
        self._recent.rotate(-1)
        return self._recent[-1]

    def open(self, source: Any) -> None:
        self.source, self._stream = source, iter(source)

    def _new(self) -> Any:
        if self._stream is None:
            batch = self._given() if callable(self._given) else self._given
            if not isinstance(batch, DataLoader | Iterator):
                return batch
            self.open(batch)
        assert self._stream is not None
        return next(self._stream)

    def _remembered(self, batch: Any) -> Any:
        if batch is None:
            raise BadInput("make_batch returned None. It must return one batch.")
        self._has_given = True
        if not any(tensor.is_cuda for tensor in tensors_in(batch)):  # it would take GPU memory beyond its step
            self._recent.append(batch)
        return batch


def own_copy(batch: Any, device: torch.device, dtype: str | None = None) -> Any:
    """The step may change its batch in place, and the same one may be served again."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        wanted = getattr(torch, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, wanted, copy=not tensor.is_cuda).requires_grad_(tensor.requires_grad)

    return map_tensors(batch, copied)
