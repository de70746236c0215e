"""The scratch memory of CUDA kernels that sort: sorting itself, top-k, and scattering by index."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from trainkit.observers.tracing.launch import Launch, ceil_div, chip, kernel, shape_rule, size_of

_MOST_UNSORTED_INDICES = 3072  # with more, an embedding's backward sorts them
_ROWS_PER_PARTIAL_SUM = 10
_LONGEST_SORT_IN_PLACE = 4096
# For at most so many rows, the length from which top-k shares a row among thread blocks.
_SHARED_ROW_LENGTHS = ((20, 20_000), (40, 10_000), (80, 8000), (199, 5000), (799, 3000), (4000, 800), (inf, 400))
_TOPK_THREADS, _TOPK_BLOCKS_PER_MULTIPROCESSOR, _RADIX_DIGITS = 256, 6, 256


@kernel("topk")
def _topk(call: Launch) -> None:
    """Follows the launch geometry in ATen's TensorTopK.cu."""
    x = call.arguments[0]
    if not (x.dim() and x.numel()):
        return
    call.dense(x)
    length = x.shape[call.dim]
    rows = x.numel() // length
    if length >= next(shortest for most, shortest in _SHARED_ROW_LENGTHS if rows <= most):
        per_thread = ceil_div(x.numel(), chip().multiprocessors * _TOPK_BLOCKS_PER_MULTIPROCESSOR * _TOPK_THREADS)
        blocks = rows * ceil_div(length, min(max(per_thread, 4), 64) * _TOPK_THREADS)
        histograms = 2 * _RADIX_DIGITS * blocks, 4 * _RADIX_DIGITS * rows
        call.briefly(rows * x.element_size(), 4 * rows, 8 * rows, 8 * rows, *histograms, 4 * blocks, 4 * blocks)


@kernel("sort")
def _sort(call: Launch) -> None:
    x = call.arguments[0]
    if x.dim() and x.shape[call.dim] > _LONGEST_SORT_IN_PLACE:
        positions = 8 * x.numel()
        row_numbers = () if x.numel() == x.shape[call.dim] else (positions, size_of(x))
        call.briefly(positions, *row_numbers, positions + size_of(x))


@shape_rule("_embedding_bag_dense_backward")
def _bag_gradient(gradient: Tensor, *rest: Any) -> Tensor:
    return gradient.new_empty(rest[4], gradient.shape[1])


@kernel("embedding_dense_backward", "_embedding_bag_backward", "_embedding_bag_dense_backward")
def _embedding_backward(call: Launch) -> None:
    gradient, indices = call.arguments[:2]
    count, index_bytes = indices.numel(), size_of(indices)
    call.dense(indices)
    call.dense(gradient)
    if count <= _MOST_UNSORTED_INDICES and not hasattr(call, "offsets"):
        call.outputs()
        return
    call.take(index_bytes)
    call.take(index_bytes)
    call.briefly(index_bytes, 2 * index_bytes)  # the radix sort's spare keys and values
    call.outputs()
    call.take(index_bytes)
    call.briefly(index_bytes)
    rows = min(count, call.num_weights)
    partial_sums = count // _ROWS_PER_PARTIAL_SUM + rows
    for entries in (rows, rows, partial_sums):
        call.take(entries * indices.element_size())
    call.take(partial_sums * gradient.shape[-1] * max(4, gradient.element_size()))


@kernel("index_put", "index_put_", "_index_put_impl_")
def _index_put(call: Launch) -> None:
    """Accumulating sorts one linear index, and reads dense values."""
    indices = [index for index in call.indices if index is not None]
    if call.accumulate and all(index.dtype == torch.int64 for index in indices):
        linear = 8 * torch.broadcast_shapes(*(index.shape for index in indices)).numel()
        call.take(linear)
        call.dense(call.values)
        call.briefly(linear, linear, linear, 2 * linear)
