"""The scratch memory of CUDA kernels that sort indices before they scatter by them."""

from typing import Any

import torch
from torch import Tensor

from trainkit.inject.tracing.launch import Launch, kernel, shape_rule, size_of

_MOST_UNSORTED_INDICES = 3072  # with more, an embedding's backward sorts them
_ROWS_PER_PARTIAL_SUM = 10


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
