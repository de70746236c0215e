"""The temporary memory of CUDA's reductions, and of the kernels that sort indices before they scatter."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainkit.inject.tracing.launch import KernelCall, ceil_div, chip, kernel, shape_rule, size_of

_WARP, _BLOCK_THREADS, _MULTIPROCESSOR_THREADS = 32, 512, 2048
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 256


def reduce(call: KernelCall, x: Tensor, dims: Iterable[int] | None = None, accumulator: int | None = None) -> None:
    """Follows the launch geometry in ATen's Reduce.cuh. `accumulator` is the size of one running result."""
    if x.numel() <= 1:
        return
    reduced = {dim % x.dim() for dim in dims} if dims else set(range(x.dim()))
    inner, outer = _runs(x, reduced), _runs(x, set(range(x.dim())) - reduced)
    inputs, outputs = (math.prod(size for _, size in runs) for runs in (inner, outer))
    if not inner:
        return
    along_fastest = not outer or inner[0][0] < outer[0][0]
    width, height, vector = (inputs, outputs, 1) if along_fastest else (outputs, inputs, 1)
    if along_fastest and inner[0][0] == 1 and inputs >= 128 and len(inner) == 1:
        width //= 8 if x.element_size() == 2 else 4
    elif not along_fastest and outer[0][0] == 1:
        vector = math.gcd(4, x.storage_offset(), outer[0][1], *(stride for stride, _ in inner + outer[1:]))
        width //= vector

    threads = _BLOCK_THREADS // vector
    width, height = (min(1 << (size.bit_length() - 1), threads) for size in (width, height))
    height = min(height, threads // min(width, _WARP))
    width = min(width, threads // height)
    per_thread = ceil_div(inputs, width * height if along_fastest else height)
    grid = outputs if along_fastest else ceil_div(outputs // vector, width)
    full_grid = chip().multiprocessors * (_MULTIPROCESSOR_THREADS // (width * height))
    if per_thread < _MOST_PER_THREAD or grid > full_grid:
        return
    blocks = min(ceil_div(full_grid, grid), ceil_div(per_thread, _LEAST_PER_THREAD))
    blocks = max(blocks, ceil_div(per_thread, _MOST_PER_THREAD))
    if blocks > 1:
        staging = (accumulator or max(4, x.element_size())) * outputs * blocks
        call.briefly(staging if along_fastest else staging * width * vector, 4 * grid)


def _runs(x: Tensor, dims: set[int]) -> list[tuple[int, int]]:
    """The (stride, size) of these dimensions, fastest first, with neighbours in memory merged."""
    runs: list[tuple[int, int]] = []
    for stride, size in sorted((x.stride(dim), x.shape[dim]) for dim in dims if x.shape[dim] > 1):
        if runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = runs[-1][0], runs[-1][1] * size
        else:
            runs.append((stride, size))
    return runs


def _dims(call: KernelCall) -> list[int] | None:
    dim = getattr(call, "dim", None)
    return [dim] if isinstance(dim, int) else dim


@kernel("sum", "mean", "prod", "linalg_vector_norm", "amax", "amin")
def _plain(call: KernelCall) -> None:
    x, dtype = call.arguments[0], call.results[0].dtype
    widens_as_it_reads = x.dtype in (torch.float16, torch.bfloat16) and dtype == torch.float32
    if x.dtype != dtype and not widens_as_it_reads and not x.is_complex():
        x = torch.empty_like(x, dtype=dtype)
        call.take(size_of(x))
    reduce(call, x, _dims(call))


@kernel("var", "std", "var_mean", "std_mean")
def _welford(call: KernelCall) -> None:
    reduce(call, call.arguments[0], _dims(call), accumulator=16)  # a mean, a sum of squares and two counts


@shape_rule("mse_loss", "smooth_l1_loss", "binary_cross_entropy")
def _loss_in_its_own_buffer(x: Tensor, target: Tensor, *rest: object, **_: object) -> Tensor:
    """These keep the unreduced loss's storage for their one number."""
    losses = x + target
    reduction = next((item for item in rest if isinstance(item, int)), 1)
    return losses.as_strided((), ()) if reduction else losses


@kernel("mse_loss", "smooth_l1_loss", "huber_loss")
def _elementwise_loss(call: KernelCall) -> None:
    if call.reduction:
        losses = call.arguments[0] + call.target
        call.take(size_of(losses))
        reduce(call, losses)


_MOST_UNSORTED_INDICES = 3072  # with more, an embedding's backward sorts them
_ROWS_PER_PARTIAL_SUM = 10


@shape_rule("_embedding_bag_dense_backward")
def _bag_gradient(gradient: Tensor, *rest: Any) -> Tensor:
    return gradient.new_empty(rest[4], gradient.shape[1])


@kernel("embedding_dense_backward", "_embedding_bag_backward", "_embedding_bag_dense_backward")
def _embedding_backward(call: KernelCall) -> None:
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
def _index_put(call: KernelCall) -> None:
    """Accumulating sorts one linear index, and reads dense values."""
    indices = [index for index in call.indices if index is not None]
    if call.accumulate and all(index.dtype == torch.int64 for index in indices):
        linear = 8 * torch.broadcast_shapes(*(index.shape for index in indices)).numel()
        call.take(linear)
        call.dense(call.values)
        call.briefly(linear, linear, linear, 2 * linear)
