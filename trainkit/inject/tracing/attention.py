"""Which kernel `scaled_dot_product_attention` gets on CUDA, and what the two fused ones allocate.

This choice is compiled only into CUDA builds and asks the GPU, so it cannot be left to torch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.inject.tracing.operators import KernelCall, ceil_div, chip, kernel, shape_rule
from trainkit.units import round_up

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
_VOLTA, _AMPERE = (7, 0), (8, 0)
_TILE_HEADER = 16  # bytes of lock and counter before each tile of the efficient kernel's workspace
# Older releases send unbatched inputs, and shared key heads outside flash attention, to the unfused path.
_WIDER_FUSION = torch.__version__ >= "2.13"


def choose_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    mask, scale = attn_mask, options.get("scale")
    if _WIDER_FUSION and query.dim() == key.dim() == value.dim() == 3:
        return choose_attention(query[None], key[None], value[None], mask, dropout_p, is_causal, **options)[0]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype, device="meta"))

    if _fusable(query, key, value, options.get("enable_gqa", False)):
        head = query.shape[-1]
        if _flash_takes(query, key, value, mask, is_causal):
            padded = [F.pad(tensor, (0, -head % 8)) if head % 8 else tensor for tensor in (query, key, value)]
            flash = aten._scaled_dot_product_flash_attention
            mixed = flash(*padded, dropout_p, is_causal, scale=scale or head**-0.5)[0]
            return mixed[..., :head] if head % 8 else mixed
        if _efficient_takes(query, key, value, mask):
            if mask is not None:
                if any(stride % 8 for stride in mask.stride()[:-1]):
                    mask = F.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
                mask = mask.expand(*query.shape[:3], key.shape[2])
            training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(query, key, value, mask, training, dropout_p, is_causal, scale=scale)[0]
    return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout_p, is_causal, **options)[0]


def _fusable(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    if not all(
        t.dim() == 4 and t.numel() and t.stride(-1) == 1 and t.dtype == query.dtype for t in (query, key, value)
    ):
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    shares = heads % key_heads == 0 and (grouped or (_WIDER_FUSION and key_heads == 1))
    same_batch = query.shape[0] == key.shape[0] and query.shape[3] == key.shape[3]
    return same_batch and key.shape[:3] == value.shape[:3] and (heads == key_heads or shares)


def _flash_takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> bool:
    suits = query.dtype in _HALF and mask is None and query.shape[3] == value.shape[3] <= 256
    suits = suits and chip().capability >= _AMPERE
    return torch.backends.cuda.flash_sdp_enabled() and suits and not (causal and query.shape[2] != key.shape[2])


def _efficient_takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if query.dtype == torch.bfloat16 and chip().capability < _AMPERE:
        return False
    on_tensor_cores = chip().capability >= (_VOLTA if query.dtype in _HALF else _AMPERE)
    aligned = not on_tensor_cores or all(t.shape[3] * t.element_size() % 16 == 0 for t in (query, value))
    suits = query.dtype in (*_HALF, torch.float32) and (_WIDER_FUSION or query.shape[1] == key.shape[1])
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled() and aligned and suits and (mask is None or mask.stride(-1) == 1)
    )


def _heads_inside(like: Tensor, head: int | None = None) -> Tensor:
    """A (batch, heads, length, head) tensor that is stored with the length outside the heads."""
    batch, heads, length, own_head = like.shape
    return like.new_empty(batch, length, heads, head or own_head).transpose(1, 2)


@shape_rule("_scaled_dot_product_flash_attention")
def _flash_outputs(query: Tensor, key: Tensor, *_: Any, **__: Any) -> tuple[Any, ...]:
    logsumexp = query.new_empty(query.shape[:3], dtype=torch.float32)
    seed, offset = query.new_empty(2, dtype=torch.int64), query.new_empty((), dtype=torch.int64)
    lengths = query.shape[2], key.shape[2]
    return torch.empty_like(query), logsumexp, None, None, *lengths, seed, offset, query.new_empty(0)


def flash_splits_keys(query: Tensor, key: Tensor) -> bool:
    """With too few queries to occupy the GPU, the kernel divides the keys, and keeps a result for each part."""
    batch, heads, length, _ = query.shape
    return key.shape[2] > 256 and batch * heads * ceil_div(length, 64) < 1.6 * chip().multiprocessors


@shape_rule("_scaled_dot_product_flash_attention_backward")
def _flash_gradients(_: Tensor, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(tensor) for tensor in (query, key, value))


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(call: KernelCall) -> None:
    call.dense(call.grad_out.transpose(1, 2))
    call.dense(call.out.transpose(1, 2))
    call.outputs()
    batch, heads, length, head = call.query.shape
    rows = 4 * batch * heads * round_up(length, 128)
    call.take(rows)
    call.take(rows * round_up(head, 32 if head <= 128 else 64))
    _gradients_per_query_head(call)


def _gradients_per_query_head(call: KernelCall) -> None:
    if (group := call.query.shape[1] // call.key.shape[1]) > 1:
        call.take(group * call.key.nbytes)
        call.take(group * call.value.nbytes)


@shape_rule("_scaled_dot_product_efficient_attention")
def _efficient_outputs(query: Tensor, _: Tensor, value: Tensor, __: Any, training: bool, *rest: Any, **___: Any) -> Any:
    batch, heads, length, _head = query.shape
    logsumexp = query.new_empty(batch, heads, round_up(length, 32) if training else 0, dtype=torch.float32)
    # With dropout, the generator's state stays on the host.
    seed, offset = (query.new_empty(0 if rest and rest[0] else (), dtype=torch.int64) for _unused in range(2))
    return _heads_inside(query, value.shape[3]), logsumexp, seed, offset


@kernel("_scaled_dot_product_efficient_attention")
def _efficient(call: KernelCall) -> None:
    call.outputs(2, 3, 0, 1)
    if call.query.dtype in _HALF and call.value.shape[3] > 128:
        call.take(4 * call.results[0].numel())


@shape_rule("_scaled_dot_product_efficient_attention_backward")
def _efficient_gradients(_: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Any, *rest: Any, **__: Any) -> Any:
    bias_gradient, wanted = None, rest[5]
    if bias is not None and wanted[3]:
        bias_gradient = bias.new_empty(*bias.shape[:-1], round_up(bias.shape[-1], 16))[..., : bias.shape[-1]]
    return _heads_inside(query), _heads_inside(key), _heads_inside(value), bias_gradient


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(call: KernelCall) -> None:
    call.dense(call.grad_out_.transpose(1, 2))
    call.outputs(0, 1, 2)
    _gradients_per_query_head(call)
    call.outputs(3)
    batch, heads, length, head = call.query.shape
    half, value_head, rows = call.query.dtype in _HALF, call.value.shape[3], 4 * batch * heads * length
    if half:
        delta = call.take(rows)
    else:
        product, summed, delta = call.take(rows * value_head), call.take(rows), call.take(rows)
        call.free(summed, product)

    widest = max(head, value_head)
    query_block, key_block = (64, 64) if widest <= 64 else (128, 128) if half and widest <= 128 else (128, 64)
    workspace = ceil_div(length, query_block) * ceil_div(head, key_block) * (_TILE_HEADER + 4 * query_block * key_block)
    if half and widest > 128:
        splits = max(1, min(ceil_div(call.key.shape[2], key_block), 200 // (batch * heads)))
        workspace += 4 * splits * key_block * (round_up(head, query_block) + round_up(value_head, query_block))
    call.free(delta, call.take(batch * heads * workspace))
