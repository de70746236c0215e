"""Gives each rank data of its own, and the same data in every trial."""

import pickle
from collections import deque
from typing import Any
from zlib import crc32

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainkit.job.batches import batch_maker, own_copy
from trainkit.job.seeds import seed_everything
from trainkit.observers import journal
from trainkit.observers.containers import map_tensors, tensors_in
from trainkit.observers.ddp.side_group import SideGroup
from trainkit.observers.ddp.sketches import sketch
from trainkit.observers.inside import scratch_dir


class Batches:
    def __init__(self, given: Any, side_group: SideGroup, device: torch.device, vary_values: bool) -> None:
        self._side_group, self._device, self._vary_values = side_group, device, vary_values
        self._is_loader = False
        self._make = batch_maker(given, self._compare_loaders)
        self._recent: deque[Any] = deque(maxlen=4 * side_group.ranks + 1)
        self._exhausted = False
        self._dealing = False
        self._served = 0

    def next(self) -> tuple[Any, float]:
        """This rank's next batch, and a factor for its loss."""
        rank, ranks = self._side_group.rank, self._side_group.ranks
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
            journal.note("Every rank was given the same batch, so each rank's loss was scaled differently.")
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
            self._side_group.barrier(f"has a loader of {len(source):,} batches")

    def _draw(self) -> Any:
        if not self._exhausted:
            if (batch := self._make()) is not None:
                self._recent.append(batch)
            else:
                self._exhausted = True
                journal.note("`make_batch` ran out, so its last batches were used again.")
            if self._is_loader:
                self._side_group.barrier("has run out of batches" if self._exhausted else "has another batch")
        if self._exhausted:
            self._recent.rotate(-1)
        return self._recent[-1]

    def _same_on_all_ranks(self, batch: Any) -> bool:
        (digests,) = self._side_group.barrier("loads its next batch", crc32(_fingerprint(batch)))
        return len(set(digests)) == 1

    def _as_first_served(self, batch: Any) -> Any:
        """Seeds do not reach every generator, so a batch that comes out differently gets the first trial's tensors."""
        path = scratch_dir() / f"batch-{self._side_group.rank}-{self._served}.pickle"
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
