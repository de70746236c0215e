"""The building blocks with which `kernels` describes a CUDA kernel's arguments and the order of its allocations."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from trainkit.inject.tracing.records import Chip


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


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by its name in the schema, defaults included."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in declared}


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

    def __init__(self, arguments: dict[str, Any], result: Any) -> None:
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
        return self.take(size_of(tensor))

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


def kernel(*names: str) -> Callable[[Callable[[KernelCall], None]], Callable[[KernelCall], None]]:
    """Register what these operators allocate on CUDA."""

    def register(describe: Callable[[KernelCall], None]) -> Callable[[KernelCall], None]:
        KERNELS.update(dict.fromkeys(names, describe))
        return describe

    return register


def shape_rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the outputs of operators for which torch has no meta kernel, or one that differs from CUDA's."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        SHAPES.update(dict.fromkeys(names, rule))
        return rule

    return register


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def layout_of(*tensors: Tensor) -> torch.memory_format:
    """Channels-last if any of the tensors looks that way."""
    layouts = map(torch._prims_common.suggest_memory_format, tensors)
    return next((layout for layout in layouts if layout != torch.contiguous_format), torch.contiguous_format)
