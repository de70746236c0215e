"""The batches that a job gets: those that matter for memory, in their real order, at the size that was asked for."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.errors import BadInput
from trainkit.gpu_memory.fit.observe.pace import MOST_EVENTS, Pace
from trainkit.gpu_memory.fit.records import FitPlan
from trainkit.inject.clock import Epoch, leave_out
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import map_tensors, shapes_of, tensors_in
from trainkit.inject.tracing.memory import worth_keeping
from trainkit.inject.tracing.pretend import HOST, is_gpu
from trainkit.inject.tracing.records import Trace
from trainkit.inject.tracing.tracer import Tracer
from trainkit.units import MiB

# How many batches are loaded from the rest of a pass, evenly spread: while all have one shape, and once they differ.
_FEW_SAMPLED, _MANY_SAMPLED, _MOST_SAMPLED_BYTES = 8, 500, 256 * MiB
_SPARE = 6  # for the iterations that a loop still runs once it has been told to end
_FEWEST_LARGER = 6


class Feed:
    def __init__(self, plan: FitPlan, patcher: Patcher, trace: Trace, pace: Pace) -> None:
        self.tracer: Tracer | None = None  # None on a real GPU
        self._trace, self._pace, self._looks_ahead = trace, pace, plan.skips_ahead
        trace.batch_dim = plan.settings.batch_dim
        self._written, self._wanted = plan.written_batch, plan.settings.batch_size
        self._training: tuple[Callable[..., Any], Any] | None = None  # how to draw, and from which iterator
        self._still_to_serve: int | None = None
        self._has_drawn = False
        patcher.wrap(_BaseDataLoaderIter, "__next__", self._draw)
        for name in ("rand", "randn", "randint") if self._wanted and plan.skips_ahead else ():
            patcher.wrap(torch, name, self._random)

    def has_more_to_show(self) -> bool:
        """The first call looks through the rest of the epoch, and queues the batches that can change the peaks."""
        if self._still_to_serve is None:
            self._still_to_serve = 0
            if self._training and self._training[1].trainkit_epoch.ended:
                self._trace.saw_every_batch = True
            elif self._training and self._looks_ahead:
                self._queue_rest_of_epoch(*self._training)
            self._training = None
        return self._still_to_serve > 0

    def _queue_rest_of_epoch(self, draw: Callable[..., Any], iterator: Any) -> None:
        seen, queue = iterator.trainkit_feed
        rest, self._trace.saw_every_batch = _sample(draw, iterator, seen)
        sampled = [*queue, *rest]
        affordable = MOST_EVENTS * self._pace.passes // max(self._pace.tally().events, 1)
        largest, known, larger, new = max(seen.values()), set(seen), [], []
        for index, batch in enumerate(sampled):
            larger += [index] if bytes_of(batch) > largest else []
            new += [index] if shapes_of(batch) not in known else []
            largest = max(largest, bytes_of(batch))
            known.add(shapes_of(batch))
        queue.clear()
        if larger or len(known) > 2:  # two shapes are a full batch and the last one
            larger = larger[:: -max(1, len(larger) // max(affordable, _FEWEST_LARGER))]
            queue.extend(sampled[index] for index in sorted({*larger, *new[: affordable // 5]}))
            self._still_to_serve = len(queue) + 1
            self._trace.caveats.add("looked-ahead")
        queue.extend(sampled[-1:] * _SPARE if queue else sampled)

    def _draw(self, draw: Callable[..., Any], iterator: Any) -> Any:
        epoch: Epoch | None = getattr(iterator, "trainkit_epoch", None)
        if epoch is None:  # it is inside another loader
            return draw(iterator)
        seen, queue = vars(iterator).setdefault("trainkit_feed", ({}, deque()))
        if self._looks_ahead and epoch.drawn == len(seen) == 2 and self._pace.calls and not epoch.trains:
            validation, is_all = _sample(draw, iterator, seen)
            queue.extend(sorted(validation, key=bytes_of, reverse=True)[:_FEW_SAMPLED])
            if not is_all and len({*seen, *map(shapes_of, validation)}) > 2:
                self._trace.caveats.add("unseen-batches")
        if epoch.trains and self._still_to_serve is None:
            self._training = draw, iterator
        if epoch.trains and self._still_to_serve:
            self._still_to_serve = min(self._still_to_serve - 1, len(queue))
        batch = queue.popleft() if queue else draw(iterator)
        seen[shapes_of(batch)] = bytes_of(batch)
        if not self._has_drawn and not self._trace.batch_dim:
            self._trace.batch_dim = _dimension_of_samples(batch, epoch)
        self._has_drawn = True
        if not self._wanted or (self._written and not size_of(batch, self._trace.batch_dim)):
            return batch
        size = size_of(batch, self._trace.batch_dim) or 1
        self._written = self._written or size
        return self._resized(batch, -(-size * self._wanted // self._written))

    def uploaded(self, tensor: Tensor) -> Tensor:
        """For a script that has no loader."""
        is_batch = size_of(tensor, self._trace.batch_dim) == self._written and not self._pace.is_models_own
        return self._resized(tensor, self._wanted) if is_batch and self._wanted else tensor

    def _resized(self, batch: Any, size: int) -> Any:
        if (tracer := self.tracer) is None:
            return resized(batch, size, self._trace.batch_dim)
        with _disable_current_modes(), tracer.hidden():
            batch = resized(batch, size, self._trace.batch_dim, lambda t: tracer.values.everything or worth_keeping(t))
        for tensor in tensors_in(batch):
            if tensor.is_meta and not tracer.memory.holding(tensor):
                tracer.memory.put(tensor, HOST)
        return batch

    def _random(self, make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Noise and synthetic batches are made on the GPU."""
        if is_gpu(kwargs.get("device")) and args and not self._pace.is_models_own:
            is_spread = not isinstance(args[-1], tuple | list)
            shape, dim = list(args if is_spread else args[-1]), self._trace.batch_dim
            if shape[dim : dim + 1] == [self._written] and not (is_spread and "size" in kwargs):
                shape[dim] = self._wanted
                args = (*([] if is_spread else args[:-1]), shape)
        return make(*args, **kwargs)


def bytes_of(batch: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(batch))


def _dimension_of_samples(batch: Any, epoch: Epoch) -> int:
    """`pad_sequence` puts the sequence first. The loader's own `batch_size` tells which dimension is which."""
    batches: Any = getattr(epoch.loader.sampler, "source", None) or epoch.loader  # the built-in script wraps its loader
    size = getattr(batches, "batch_size", None)
    return int(size is not None and size_of(batch, 0) != size and size_of(batch, 1) == size)


def _sample(draw: Callable[..., Any], iterator: Any, seen: dict[Any, int]) -> tuple[list[Any], bool]:
    """Batches from all over the rest of a pass, in order, and whether they are all. A stream gives only its next."""
    epoch, shapes, size = iterator.trainkit_epoch, set(seen), max(seen.values())
    sampled: list[Any] = []
    left = 0 if epoch.is_stream else epoch.length - epoch.drawn
    with suppress(StopIteration):
        while True:
            most = min(
                _MANY_SAMPLED if len(shapes) > 1 else _FEW_SAMPLED, max(_MOST_SAMPLED_BYTES // max(size, 1), _SPARE)
            )
            if len(sampled) >= most and (left <= 0 or len(sampled) >= 2 * most):
                break
            stride = max(1, (left - 1) // max(1, most - len(sampled) - 1))
            leave_out(iterator, stride - 1)
            sampled.append(draw(iterator))
            left, size = left - stride, max(size, bytes_of(sampled[-1]))
            shapes.add(shapes_of(sampled[-1]))
    return sampled, not epoch.is_stream and len(sampled) >= epoch.length - epoch.drawn


def size_of(batch: Any, dim: int) -> int | None:
    """The number of samples: those of the first list of separate samples, or else the first tensor's `dim`."""
    if isinstance(batch, PackedSequence):
        return None
    if isinstance(batch, Tensor):
        return batch.shape[dim] if batch.dim() > dim and batch.shape[dim] else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else None
    if parts is None:
        return next((shape[dim] for shape in shapes_of(batch) if len(shape) > dim and shape[dim]), None)
    for part in parts:
        if size := len(part) if _is_sample_list(part) else size_of(part, dim):
            return size
    return None


def _is_sample_list(part: Any) -> bool:
    """Such as a detector's images or targets. Several inputs that share their first dimension are not samples."""
    if not isinstance(part, list) or not part:
        return False
    if all(isinstance(item, Mapping | str) for item in part):
        return True
    return all(isinstance(item, Tensor) and item.dim() == 3 and item.shape[0] in (1, 3) for item in part)


def resized(batch: Any, size: int, dim: int, values: Callable[[Tensor], bool] = lambda _: True) -> Any:
    """With its samples repeated or cut to `size`. A tensor that `values` turns down is left on `meta`."""
    current = size_of(batch, dim)
    if current is None:
        raise BadInput(f"batch_size needs a batch with a tensor that has a dimension {dim} to resize")

    def tensor_resized(tensor: Tensor) -> Tensor:
        at = dim if tensor.dim() > dim else 0  # labels have no sequence to put first
        if tensor.dim() <= at or tensor.shape[at] != current:
            return tensor
        shape = (*tensor.shape[:at], size, *tensor.shape[at + 1 :])
        layout = torch._prims_common.suggest_memory_format(tensor)
        blank = torch.empty(shape, dtype=tensor.dtype, device="meta", memory_format=layout)
        if not tensor.is_meta and values(blank):
            picked = tensor.detach().index_select(at, torch.arange(size, device=tensor.device) % current)
            blank = picked.contiguous(memory_format=layout)
        return blank.requires_grad_(tensor.requires_grad)

    def part_resized(part: Any) -> Any:
        if _is_sample_list(part) and len(part) == current:
            return [part[index % current] for index in range(size)]
        return map_tensors(part, tensor_resized)

    if type(batch) in (list, tuple):
        return type(batch)(map(part_resized, batch))
    if type(batch) is dict:
        return {key: part_resized(part) for key, part in batch.items()}
    return map_tensors(batch, tensor_resized)
