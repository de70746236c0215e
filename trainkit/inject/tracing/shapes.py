"""An operator's outputs and allocations for given shapes. Meta kernels are slow, so each answer is remembered."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C import _get_cudnn_enabled as _cudnn_enabled

from trainkit.inject.tracing import attention, kernels, reductions  # noqa: F401
from trainkit.inject.tracing.launch import (
    KERNELS,
    SHAPES,
    Action,
    KernelCall,
    chip,
    named_arguments,
    replace,
    tensors_in,
)

# These are written in terms of other operators on every device, so their own code shows what they allocate.
_SEE_THROUGH = {
    "_safe_softmax",
    "logsumexp",
    "binary_cross_entropy_with_logits",
    "_euclidean_dist",
    "_pack_padded_sequence",
    "_trilinear",
    "affine_grid_generator",
    "soft_margin_loss_backward",
}
_READING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# cuFFT and cuSOLVER choose their own workspaces, and sorting takes spare keys and values.
_UNMODELLED = re.compile(r"_?(fft|linalg_(?!vector_norm|cross|check)[a-z]+|sort$|topk$)")
_ALIASING_UNDECLARED = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "wait_tensor"}


@dataclass(frozen=True)
class Traits:
    name: str
    is_view: bool
    reshapes: bool  # it changes an argument's shape or storage
    writes: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes to
    is_collective: bool
    reads_values: bool  # its result, or the shape of it, may depend on values
    unmodelled_as: str  # the name under which the report says that its temporary memory is missing
    parts: DispatchKey | None  # the key of a kernel that only calls other operators


def is_composite(operator: Any) -> bool:
    """Whether autograd sees only the operators that this one calls."""
    has_kernel = operator.has_kernel_for_dispatch_key
    has_its_own = has_kernel(DispatchKey.CPU) or operator.overloadpacket.__name__ in SHAPES
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_its_own


@cache
def traits(operator: Any) -> Traits:
    name, declared, tags = operator.overloadpacket.__name__, operator._schema.arguments, operator.tags
    writes = tuple((at, item.name) for at, item in enumerate(declared) if item.alias_info and item.alias_info.is_write)
    parts = None
    if name in _SEE_THROUGH:
        keys = DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional
        parts = next(filter(operator.has_kernel_for_dispatch_key, keys), None)
    elif is_composite(operator):
        parts = DispatchKey.CompositeImplicitAutograd
    return Traits(
        name=name,
        is_view=operator.is_view or name in _ALIASING_UNDECLARED,
        reshapes=torch.Tag.inplace_view in tags or any(declared[at].kwarg_only for at, _ in writes),
        writes=writes,
        is_collective=operator.namespace == "c10d",
        # Other libraries' operators, such as torchvision's `nms`, do not say.
        reads_values=operator.namespace != "aten" or bool(_READING & {*tags}),
        unmodelled_as=f"`{found[1].replace('_', '.')}`" if (found := _UNMODELLED.match(name)) else "",
        parts=parts,
    )


class Blueprint(NamedTuple):
    """Enough to make another tensor like this one."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    elements: int  # of its storage

    @classmethod
    def of(cls, tensor: Tensor) -> "Blueprint":
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        return cls(tensor.shape, tensor.stride(), tensor.dtype, elements)

    def make(self) -> Tensor:
        if self.elements == self.shape.numel():
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        return torch.empty(self.elements, dtype=self.dtype, device="meta").as_strided(self.shape, self.strides)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.storage_offset() % 8
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    # A float never sets a shape, and learning rates would make every call new.
    return (float, value == 0) if isinstance(value, float) else (type(value), value)


_answers: dict[Any, tuple[Any, list[Action]]] = {}


def launch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Action]]:
    """The operator's result on meta tensors, and the order in which CUDA would allocate for it."""
    about = traits(operator)
    if about.reshapes:
        result = operator(*args, **kwargs)
        return result, KernelCall({}, result).actions()
    if about.writes and not operator._schema.returns:
        return None, []
    key = operator, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values())), _cudnn_enabled(), chip()
    if key not in _answers or about.name in ("arange", "range") or "sample" in about.name:
        result, actions = _work_out(operator, args, kwargs)
        given = {tensor.untyped_storage()._cdata for tensor in tensors_in(args)}
        if about.writes and result is args[0]:
            _answers[key] = ..., actions
        elif not any(tensor.untyped_storage()._cdata in given for tensor in tensors_in(result)):
            _answers[key] = replace(result, Blueprint.of), actions
        else:
            return result, actions
    blueprints, actions = _answers[key]
    return args[0] if blueprints is ... else replace(blueprints, Blueprint.make, Blueprint), actions


def _work_out(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Action]]:
    name = traits(operator).name
    if name.startswith("_foreach_") and name[9:] not in ("norm", "max", "powsum"):
        result: Any = [torch.empty_like(tensor) for tensor in next(arg for arg in args if isinstance(arg, list))]
    else:
        result = SHAPES.get(name, operator)(*args, **kwargs)
    call = KernelCall(named_arguments(operator, args, kwargs), result)
    if name in KERNELS:
        KERNELS[name](call)
    return result, call.actions()
