"""Having torch's own C++ take the decisions that depend on the device: autocast's casts, fused dropout and RNN cells.

The CPU build contains that code, but cannot run autograd on a CUDA tensor. So the operator runs, without autograd,
on stand-ins that claim to be on CUDA, and whatever it calls is passed on to the meta tensors behind them.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from trainkit.inject.tracing.attention import choose_attention
from trainkit.inject.tracing.operators import is_composite, replace, tensors_in
from trainkit.inject.tracing.pretend import CUDA, META, is_gpu

aten = torch.ops.aten
_C: Any = torch._C
_AUTOCAST = DispatchKey.AutocastCUDA
_ASK_FOR_CUDA = (
    "dropout softmax.int log_softmax.int rms_norm lstm.input lstm.data gru.input gru.data lstm_cell gru_cell"
)
_callers: list[tuple[Any, Any]] = []  # the dispatcher's state at each call that is now running on stand-ins
adding_in_place: list[Any] = []  # the running operators whose additions allocate nothing on CUDA


class StandIn(Tensor):
    __torch_function__ = _C._disabled_torch_function_impl
    behind: Any

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator is aten.cudnn_is_acceptable.default:
            return False  # what cuDNN's RNNs allocate is for cuDNN to say, so the native cells are traced
        args, kwargs = replace((args, kwargs or {}), _behind)
        if is_gpu(kwargs.get("device")):
            kwargs["device"] = META
        with _C._ForceDispatchKeyGuard(*_callers[-1]):
            return replace(operator(*args, **kwargs), _stand_in)


def _stand_in(tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return tensor
    layout = {"strides": tensor.stride(), "storage_offset": tensor.storage_offset(), "dtype": tensor.dtype}
    stand_in = Tensor._make_wrapper_subclass(StandIn, tensor.shape, device=CUDA, **layout)  # type: ignore[arg-type]
    stand_in.behind = tensor
    return stand_in


def _behind(tensor: Tensor) -> Tensor:
    return tensor.behind if isinstance(tensor, StandIn) else tensor


def _argument(tensor: Tensor) -> Tensor:
    if not (tensor.is_meta and tensor.requires_grad and tensor.is_leaf and not tensor._is_view()):
        return _stand_in(tensor)
    # Autocast remembers its cast of a weight by identity, so a weight keeps one stand-in.
    stand_in: Any = tensor.__dict__.get("_stand_in")
    if stand_in is None:
        stand_in = tensor.__dict__["_stand_in"] = _stand_in(tensor).requires_grad_()
    stand_in.behind = tensor
    return stand_in


def _as_on_cuda(operator: Any, key: DispatchKey, *args: Any, **kwargs: Any) -> Any:
    _callers.append((_C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()))
    args, kwargs = replace((args, kwargs), _argument)
    try:
        with _C._AutoDispatchBelowAutograd(), _without_autocast():
            return replace(operator._op_dk(key, *args, **kwargs), _behind)
    finally:
        _callers.pop()
        for stand_in in tensors_in(args):
            if stand_in.requires_grad and isinstance(stand_in, StandIn) and not _callers:
                stand_in.behind = None  # a weight and its stand-in must not keep each other alive


def _without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_AUTOCAST))


def _autocasting(operator: Any, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _C._dispatch_tls_is_dispatch_key_excluded(_AUTOCAST):
        return plain(*args, **kwargs)
    with _without_autocast():
        return _as_on_cuda(operator, _AUTOCAST, *args, **kwargs)


def _adding_in_place(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """These add their bias or mask in place, unless a dispatch mode is watching."""
    adding_in_place.append(operator)
    try:
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        adding_in_place.pop()


def _batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
    """cuDNN takes the common cases, and keeps a dense copy of an input that is not dense."""
    if rest[-1] and weight is not None and bias is not None and x.dim() >= 3 and x.dtype != torch.bfloat16:
        x = x.contiguous(memory_format=torch._prims_common.suggest_memory_format(x))
    return aten.batch_norm.default._op_dk(DispatchKey.CompositeImplicitAutograd, x, weight, bias, *rest)


def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    """CUDA's kernel takes any layout, so no dense copy is kept for backward."""
    return aten.native_group_norm(x, weight, bias, *x.shape[:2], x.shape[2:].numel(), groups, eps)[0]


def _undivided(operator: Any, *args: Any) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return operator(*args)


def _operator(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet, None), overload or "default", None)


def _replacements() -> dict[Any, Callable[..., Any]]:
    asking = filter(None, map(_operator, _ASK_FOR_CUDA.split()))
    kernels: dict[Any, Callable[..., Any]] = {
        operator: partial(_as_on_cuda, operator, DispatchKey.CompositeImplicitAutograd) for operator in asking
    }
    for operator in (aten.linear.default, aten._scaled_dot_product_attention_math.default):
        kernels[operator] = partial(_adding_in_place, operator)
    return kernels | {
        aten.scaled_dot_product_attention.default: choose_attention,
        aten.batch_norm.default: _batch_norm,
        aten.group_norm.default: _group_norm,
    }


REPLACEMENTS = _replacements()


@contextmanager
def cuda_decisions() -> Iterator[None]:
    kernels = dict(REPLACEMENTS)
    names = _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    for operator in filter(None, (_operator(name) for name in names if name.startswith("aten::"))):
        key = DispatchKey.CompositeImplicitAutograd if is_composite(operator) else DispatchKey.Autograd
        if operator.has_kernel_for_dispatch_key(key):
            kernels[operator] = partial(_autocasting, operator, kernels.get(operator) or partial(operator._op_dk, key))
    # CUDA has one kernel for each of these, where on `meta` autograd would take them apart.
    kernels[aten.mish_backward.default] = partial(_undivided, aten.mish_backward.default)
    fused_norm = _operator("_fused_rms_norm")
    if fused_norm is not None and fused_norm.has_kernel_for_dispatch_key(DispatchKey.Autograd):
        kernels[fused_norm] = partial(fused_norm._op_dk, DispatchKey.Autograd)
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is overridden
        for operator, kernel in kernels.items():
            library.impl(operator, kernel, "AutogradMeta")
    try:
        yield
    finally:
        library._destroy()
