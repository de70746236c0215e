"""Gives each rank data of its own, and the same data in every trial."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from zlib import crc32

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainkit.errors import BadInput
from trainkit.job.seeds import seed_everything
from trainkit.observers.containers import map_tensors, tensors_in
from trainkit.observers.ddp.meetings import Meetings
from trainkit.observers.ddp.sketches import sketch
from trainkit.observers.inside import emit, scratch_dir


def batch_maker(given: Any, opened: Callable[[Any], None] = lambda _: None) -> Callable[[], Any]:
    """A function that returns the next batch, from one batch, a loader, an iterator, or a function that gives any.

    `opened` is called with the loader or iterator, if there is one.
    """
    stream: Iterator[Any] | None = None

    def open_stream(source: Any) -> None:
        nonlocal stream
        seed_everything("loader")
        opened(source)
        stream = iter(source)

    def draw() -> Any:
        if stream is None:
            batch = given() if callable(given) else given
            if not isinstance(batch, DataLoader | Iterator):
                return batch
            open_stream(batch)
        assert stream is not None
        return next(stream)

    if isinstance(given, DataLoader | Iterator):
        open_stream(given)
    return draw


def own_copy(batch: Any, device: torch.device) -> Any:
    """The step may change its batch in place, and the same one may be served again."""
    return map_tensors(batch, lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad))


class Batches:
    def __init__(self, given: Any, meetings: Meetings, device: torch.device, vary_values: bool) -> None:
        self._meetings, self._device, self._vary_values = meetings, device, vary_values
        self._is_loader = False
        self._make = batch_maker(given, self._compare_loaders)
        self._recent: deque[Any] = deque(maxlen=4 * meetings.ranks + 1)
        self._exhausted = False
        self._dealing = False
        self._served = 0

    def next(self) -> tuple[Any, float]:
        """This rank's next batch, and a factor for its loss."""
        rank, ranks = self._meetings.rank, self._meetings.ranks
        seed_everything("batch", rank, self._served)
        batch = self._draw()
        if not self._served:
            # Every rank holds a copy of the same stream, so it is dealt out as a DistributedSampler would.
            self._dealing = self._same_on_all_ranks(batch)
        if self._dealing:
            batch = [batch, *(self._draw() for _ in range(ranks - 1))][rank]
        factor = 1.0
        if self._dealing and self._same_on_all_ranks(batch):
            # Equal data gives equal gradients, which would look synchronised even if they were not.
            emit("note", "Every rank was given the same batch, so each rank's loss was scaled differently.")
            factor += rank / (ranks - 1)
            if self._vary_values:
                batch = map_tensors(batch, lambda tensor: _shrunk(tensor, factor))
        batch = own_copy(self._as_first_served(batch), self._device)
        seed_everything("step", rank, self._served)
        self._served += 1
        return batch, factor

    def _compare_loaders(self, source: Any) -> None:
        """A rank whose loader ends first leaves the others waiting, though the checked steps may never get there."""
        self._is_loader = isinstance(source, DataLoader)
        if self._is_loader and not isinstance(source.dataset, IterableDataset) and hasattr(source.sampler, "__len__"):
            self._meetings.meet(f"has a loader of {len(source):,} batches")

    def _draw(self) -> Any:
        if not self._exhausted:
            try:
                self._recent.append(self._make())
            except (StopIteration, IndexError) as error:
                if not self._recent:
                    if isinstance(error, StopIteration):
                        raise BadInput("make_batch has no batch to give: its iterator is empty") from None
                    raise
                self._exhausted = True
                emit("note", "`make_batch` ran out, so its last batches were used again.")
            if self._is_loader:
                self._meetings.meet("has run out of batches" if self._exhausted else "has another batch")
        if self._exhausted:
            self._recent.rotate(-1)
        if self._recent[-1] is None:
            raise BadInput("make_batch returned None. It must return one batch.")
        return self._recent[-1]

    def _same_on_all_ranks(self, batch: Any) -> bool:
        (digests,) = self._meetings.meet("loads its next batch", crc32(_fingerprint(batch)))
        return len(set(digests)) == 1

    def _as_first_served(self, batch: Any) -> Any:
        """Seeds do not reach every generator, so a batch that comes out differently gets the first trial's tensors."""
        path = scratch_dir() / f"batch-{self._meetings.rank}-{self._served}.pickle"
        tensors = tensors_in(batch)
        if not path.exists():
            partial = path.with_suffix(".partial")
            with partial.open("wb") as file:
                pickle.dump(_fingerprint(tensors), file)
                pickle.dump(own_copy(tensors, torch.device("cpu")), file)
            partial.replace(path)
            return batch
        with path.open("rb") as file:
            if pickle.load(file) == _fingerprint(tensors):
                return batch
            first = pickle.load(file)
        return map_tensors(batch, lambda _: first.pop(0)) if len(first) == len(tensors) else batch


def _fingerprint(batch: Any) -> bytes:
    summaries = [(tuple(tensor.shape), list(sketch(tensor).values)) for tensor in tensors_in(batch)]
    return repr(summaries or batch).encode()


def _shrunk(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """Other values of the same kind, so that buffers differ between ranks. Masks, labels and distributions stay."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or not tensor.dim():
        return tensor
    if torch.equal(tensor, tensor.round()) or (tensor.sum(-1) - 1).abs().max() < 1e-2:
        return tensor
    return tensor / factor
