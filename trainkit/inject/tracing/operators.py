"""Works out an operator's outputs and the order of its allocations, by the rules in `kernels` and `attention`.

Meta kernels are slow, so each answer is remembered.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C import _get_cudnn_enabled as _cudnn_enabled

from trainkit.inject.tracing.records import Chip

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


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, list | tuple):
                found += tensors_in(item)
    return found


def replace(value: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """A copy of `value` with `change` applied to everything of type `kind`."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([replace(item, change, kind) for item in value])
    if type(value) is dict:
        return {name: replace(item, change, kind) for name, item in value.items()}
    return value


# (output, its position among the results), (take, bytes), (free, the position of that `take`), (cublas, 0)
Action = tuple[Literal["output", "take", "free", "cublas"], int]
_chip = [Chip()]


def chip() -> Chip:
    """The GPU whose kernels are being modelled."""
    return _chip[0]


def model_kernels_of(new: Chip) -> None:
    _chip[0] = new


class KernelCall:
    """One call. Its arguments are attributes, under their names in the operator's schema.

    Outputs that a description does not place come first, and scratch memory that it does not free goes last.
    """

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        declared = operator._schema.arguments
        given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
        arguments = {argument.name: given.get(argument.name, argument.default_value) for argument in declared}
        self.__dict__.update(arguments)
        self.arguments = list(arguments.values())
        self.results = list(result) if isinstance(result, list | tuple) else [result]
        self._actions: list[Action] = []

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def outputs(self, *positions: int) -> None:
        wanted = positions or range(len(self.results))
        self._actions += [("output", at) for at in wanted if at < len(self.results) and tensors_in(self.results[at])]

    def take(self, size: int) -> int | None:
        if not size:
            return None
        self._actions.append(("take", size))
        return len(self._actions) - 1

    def free(self, *scratch: int | None) -> None:
        self._actions += [("free", at) for at in scratch if at is not None]

    def briefly(self, *sizes: int) -> None:
        self.free(*reversed([self.take(size) for size in sizes]))

    def dense(self, tensor: Tensor | None, layout: torch.memory_format = torch.contiguous_format) -> int | None:
        """The copy that `.contiguous()` would make."""
        if tensor is None or tensor.is_contiguous(memory_format=layout):
            return None
        return self.take(tensor.nbytes)

    def cublas(self) -> None:
        self._actions.append(("cublas", 0))

    def actions(self) -> list[Action]:
        taken = [at for at, (verb, _) in enumerate(self._actions) if verb == "take"]
        self.free(*(at for at in reversed(taken) if ("free", at) not in self._actions))
        placed = {at for verb, at in self._actions if verb == "output"}
        first: list[Action] = [("output", at) for at in range(len(self.results)) if at not in placed]
        return first + [(verb, at + len(first) if verb == "free" else at) for verb, at in self._actions]


KERNELS: dict[str, Callable[[KernelCall], None]] = {}
SHAPES: dict[str, Callable[..., Any]] = {}


def _register(rules: dict[str, Any], *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        rules.update(dict.fromkeys(names, rule))
        return rule

    return register


kernel = partial(_register, KERNELS)  # decorates what these operators allocate on CUDA
shape_rule = partial(_register, SHAPES)  # decorates their outputs, if torch has no meta kernel or CUDA's differ


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def layout_of(*tensors: Tensor) -> torch.memory_format:
    """Channels-last if any of the tensors looks that way."""
    layouts = map(torch._prims_common.suggest_memory_format, tensors)
    return next((layout for layout in layouts if layout != torch.contiguous_format), torch.contiguous_format)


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
        return result, KernelCall(operator, args, kwargs, result).actions()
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
    call = KernelCall(operator, args, kwargs, result)
    if name in KERNELS:
        KERNELS[name](call)
    return result, call.actions()
