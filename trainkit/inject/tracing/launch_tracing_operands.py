"""Walking an operator's arguments and results. Unlike pytrees, this makes no cycles that would keep tensors alive."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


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
