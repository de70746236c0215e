"""What CUDA's kernels allocate besides their outputs: dense copies of operands, partial sums and sorted indices."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainkit.inject.tracing.operators import KernelCall, ceil_div, chip, kernel, layout_of, shape_rule

_WARP, _BLOCK_THREADS, _MULTIPROCESSOR_THREADS = 32, 512, 2048
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 256
_MOST_UNSORTED_INDICES = 3072  # with more, an embedding's backward sorts them
_ROWS_PER_PARTIAL_SUM = 10


@kernel("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_addmm_activation")
def _matrix_product(call: KernelCall) -> None:
    first, second = [argument for argument in call.arguments if isinstance(argument, Tensor)][-2:]
    for matrix in (second, first):
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        readable = (across == 1 and down >= columns) or (down == 1 and across >= rows) or matrix.is_contiguous()
        if not readable:
            call.take(matrix.nbytes)
    call.cublas()


@shape_rule("_grouped_mm")
def _grouped_product(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """torch's own rule takes only bfloat16, where CUDA has a fallback for the rest."""
    groups = () if a.dim() != b.dim() else (len(a if offs is None else offs),)
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])


@kernel("mv", "addmv", "dot")
def _vector_product(call: KernelCall) -> None:
    call.cublas()


def _convolution_layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    return layout_of(x, weight) if x.dim() > 3 and torch.backends.cudnn.enabled else torch.contiguous_format


def _unfolded_sample(call: KernelCall, output: Tensor) -> None:
    """Without cuDNN, a convolution multiplies each sample's patches by the weights."""
    if not torch.backends.cudnn.enabled and not call.groups == call.input.shape[1] > 1:
        positions = (call.input if call.transposed else output).shape[2:].numel()
        patches = call.take(call.weight[0].nbytes * positions)
        call.cublas()
        call.free(patches)


@shape_rule("convolution")
def _convolved(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    shape = torch.ops.aten.convolution(x, weight, *rest).shape
    return torch.empty(shape, dtype=x.dtype, device="meta", memory_format=_convolution_layout(x, weight))


@kernel("convolution")
def _convolution(call: KernelCall) -> None:
    layout = _convolution_layout(call.input, call.weight)
    call.dense(call.input, layout)
    call.outputs()
    call.dense(call.weight, layout)
    _unfolded_sample(call, call.results[0])


@shape_rule("convolution_backward")
def _convolution_gradients(gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    layout = _convolution_layout(x, weight)
    gradients = *(torch.empty_like(like, memory_format=layout) for like in (x, weight)), x.new_empty(gradient.shape[1])
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, rest[-1], strict=True))


@kernel("convolution_backward")
def _convolution_backward(call: KernelCall) -> None:
    layout = _convolution_layout(call.input, call.weight)
    x = call.dense(call.input, layout)
    gradient = call.dense(call.grad_output, layout)
    if call.groups == call.input.shape[1] > 1 and layout == torch.contiguous_format and not call.transposed:
        call.outputs(1)  # torch's own depthwise kernel, not cuDNN's
        call.free(gradient, x)
        call.outputs(0)
    else:
        call.outputs(0)
        call.free(call.dense(call.weight, layout) if call.output_mask[0] else None)
        call.outputs(1)
        _unfolded_sample(call, call.grad_output)
        call.free(gradient, x)
    call.outputs(2)
    if call.output_mask[2]:
        reduce(call, call.grad_output, [0, *range(2, call.input.dim())])


@shape_rule("native_batch_norm_backward")
def _batch_norm_gradients(gradient: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    of_x, *others = torch.ops.aten.native_batch_norm_backward(gradient, x, *rest)
    return None if of_x is None else torch.empty_like(x, memory_format=layout_of(x)), *others


@shape_rule("native_group_norm")
def _group_normed(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return torch.ops.aten.native_group_norm(x.contiguous(), *rest)


@kernel("native_batch_norm_backward")
def _batch_norm_backward(call: KernelCall) -> None:
    if call.train and call.weight is not None and call.input.dim() >= 3 and call.input.dtype != torch.bfloat16:
        call.dense(call.grad_out, layout_of(call.input))  # cuDNN
    call.outputs()


@kernel("native_layer_norm", "_fused_rms_norm", "_adaptive_avg_pool2d")
def _dense_input_first(call: KernelCall) -> None:
    x = call.arguments[0]
    call.dense(x, layout_of(x) if hasattr(call, "output_size") else torch.contiguous_format)
    call.outputs()


@kernel("native_layer_norm_backward", "_fused_rms_norm_backward")
def _layer_norm_backward(call: KernelCall) -> None:
    call.dense(call.input)
    call.outputs()
    call.dense(call.grad_out)
    rows = call.rstd.numel()
    width = call.input.numel() // max(rows, 1)
    if rows > 64 * 1024 and width // 32 < chip().multiprocessors // 2:  # tall and narrow: summed in two passes
        blocks = min(32 * 1024 // ceil_div(width, 32), ceil_div(rows, 32))
        partial_sums = [call.input.new_empty(blocks, width) for result in call.results[1:] if result is not None]
        for partial_sum in partial_sums:
            call.take(partial_sum.nbytes)
        for partial_sum in partial_sums:
            reduce(call, partial_sum, [0])


@shape_rule("_fused_rms_norm")
def _rms_normed(x: Tensor, shape: list[int], *_: Any) -> tuple[Tensor, Tensor]:
    rows = (*x.shape[: -len(shape)], *[1] * len(shape))
    return x.new_empty(x.shape), x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float32))


@shape_rule("_fused_rms_norm_backward")
def _rms_gradients(_: Tensor, x: Tensor, shape: list[int], __: Tensor, weight: Any, wanted: list[bool]) -> Any:
    return x.new_empty(x.shape) if wanted[0] else None, weight.new_empty(shape) if wanted[1] else None


@shape_rule("log_sigmoid_forward")
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty(0)  # only the CPU kernel keeps a buffer


@shape_rule("_thnn_fused_lstm_cell")
def _lstm_cell(gates: Tensor, _: Tensor, cell: Tensor, *__: Any) -> tuple[Tensor, ...]:
    return cell.new_empty(cell.shape), cell.new_empty(cell.shape), gates.new_empty(gates.shape)


@kernel("native_dropout", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")
def _last_output_first(call: KernelCall) -> None:
    call.outputs(len(call.results) - 1, *range(len(call.results) - 1))


@shape_rule("_thnn_fused_gru_cell")
def _gru_cell(_: Tensor, __: Tensor, state: Tensor, *___: Any) -> tuple[Tensor, ...]:
    return state.new_empty(state.shape), state.new_empty(state.shape[0], 5 * state.shape[1])


@shape_rule("_thnn_fused_gru_cell_backward")
def _gru_gradients(gradient: Tensor, _: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    batch, width = gradient.shape
    gates = [gradient.new_empty(batch, 3 * width) for _ in range(2)]
    biases = [gradient.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return *gates, gradient.new_empty(batch, width), *biases


@kernel("_thnn_fused_lstm_cell_backward_impl", "_thnn_fused_gru_cell_backward")
def _cell_backward(call: KernelCall) -> None:
    if call.has_bias:
        reduce(call, call.results[0], [0])


@kernel("_softmax", "_log_softmax", "cumsum", "reflection_pad1d", "reflection_pad2d", "native_group_norm")
@kernel("nll_loss_forward", "nll_loss2d_forward", "adaptive_max_pool2d", "upsample_nearest1d")
@kernel("_log_softmax_backward_data")
def _dense_input(call: KernelCall) -> None:
    call.dense(call.arguments[0])


@kernel("max_pool2d_with_indices", "avg_pool2d", "upsample_nearest2d", "max_pool3d_with_indices")
@kernel("upsample_nearest2d_backward", "upsample_bilinear2d_backward")
def _either_layout(call: KernelCall) -> None:
    call.dense(call.arguments[0], layout_of(call.arguments[0]))


@kernel("max_pool2d_with_indices_backward", "avg_pool2d_backward", "max_pool3d_with_indices_backward")
def _pooling_backward(call: KernelCall) -> None:
    layout = layout_of(call.arguments[1])
    call.dense(call.arguments[1], layout)
    call.dense(call.grad_output, layout)


@kernel("native_group_norm_backward")
def _group_norm_backward(call: KernelCall) -> None:
    call.dense(call.input)
    call.outputs()


@kernel("_softmax_backward_data")
def _softmax_backward(call: KernelCall) -> None:
    product = call.grad_output * call.output
    call.take(product.nbytes)
    call.dense(product)


@kernel("roll")
def _roll(call: KernelCall) -> None:
    """One dimension at a time, each into a new tensor."""
    x, previous = call.arguments[0], call.dense(call.arguments[0])
    for _ in call.dims[1:]:
        previous, earlier = call.take(x.nbytes), previous
        call.free(earlier)
    call.outputs()


@shape_rule("col2im")
def _folded(columns: Tensor, *rest: Any) -> Tensor:
    image = torch.ops.aten.col2im(columns, *rest)
    storage = columns.new_empty(max(columns.numel(), image.numel()))
    return storage[: image.numel()].view(image.shape)


@kernel("im2col", "col2im")
def _unfold_or_fold(call: KernelCall) -> None:
    """The output starts at the input's size and is then resized, so its storage may grow but never shrinks."""
    x = call.arguments[0]
    if call.results[0].numel() > x.numel():
        call.take(x.nbytes)
        call.dense(x)
        call.outputs()
    else:
        call.dense(x)


@kernel("_cdist_backward")
def _distance_backward(call: KernelCall) -> None:
    call.dense(call.arguments[0])
    call.outputs()
    call.take(call.cdist.nbytes * call.x1.shape[-1])  # each pair's difference, before they are summed


@kernel("gemm_4bit")
def _quantised_product(call: KernelCall) -> None:
    """At the sizes of training, bitsandbytes expands the weight and multiplies by that."""
    expanded = call.take(call.shapeB[0] * call.shapeB[1] * call.A.element_size())
    call.outputs()
    call.cublas()
    call.free(expanded)


@shape_rule("int8_vectorwise_quant")
def _quantised_rows(x: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """With no outlier columns, which are few."""
    scales = x.new_empty(x.shape[:-1].numel(), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.int8), scales, x.new_empty(0, dtype=torch.int64) if threshold else None


@kernel("where")
def _where(call: KernelCall) -> None:
    for choice in call.arguments[1:3]:
        if isinstance(choice, Tensor) and choice.dtype != call.results[0].dtype:
            call.take(choice.numel() * call.results[0].element_size())
    call.outputs()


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
        call.take(x.nbytes)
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
        call.take(losses.nbytes)
        reduce(call, losses)


@shape_rule("_embedding_bag_dense_backward")
def _bag_gradient(gradient: Tensor, *rest: Any) -> Tensor:
    return gradient.new_empty(rest[4], gradient.shape[1])


@kernel("embedding_dense_backward", "_embedding_bag_backward", "_embedding_bag_dense_backward")
def _embedding_backward(call: KernelCall) -> None:
    gradient, indices = call.arguments[:2]
    count, index_bytes = indices.numel(), indices.nbytes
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
