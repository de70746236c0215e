"""Batches of any nesting: their size, and the same batch at another size."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainkit.errors import BadInput
from trainkit.inject.tensors import map_tensors, tensors_in


def shapes_of(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors_in(batch))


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
