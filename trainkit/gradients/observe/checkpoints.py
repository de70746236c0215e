"""Sees every call of torch's `checkpoint`, and can switch it to non-reentrant or off."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.utils.checkpoint as torch_checkpoint

from trainkit.gradients.observe.passes import RoundRecorder
from trainkit.gradients.records import Checkpointing, Region

_NON_REENTRANT_ONLY = ("context_fn", "debug")


def _trampoline(*args: Any, **kwargs: Any) -> Any:
    return globals()["_trainkit_checkpoint"](*args, **kwargs)  # these are torch's globals by the time it runs


class _Body:
    """The checkpointed function, which tells the observer each time it runs."""

    def __init__(self, function: Callable[..., Any], observer: RoundRecorder, number: int) -> None:
        self.function, self.observer, self.number = function, observer, number
        self.runs = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.runs += 1
        with self.observer.inside(self.number, again=self.runs > 1):
            return self.function(*args, **kwargs)


def intercept(mode: Checkpointing, observer: RoundRecorder) -> None:
    """Replace the code of `checkpoint` itself, since from-imports and stored partials keep the function object."""
    target = inspect.unwrap(torch_checkpoint.checkpoint)
    signature = inspect.signature(target)
    options = {*signature.parameters, "preserve_rng_state"} - {"function", "args", "kwargs"}
    original = FunctionType(target.__code__, target.__globals__, target.__name__, target.__defaults__)
    original.__kwdefaults__ = target.__kwdefaults__
    original_apply = torch_checkpoint.CheckpointFunction.apply

    def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asked = kwargs.get("use_reentrant")
        reentrant = asked is None or bool(asked)
        extra = {name: value for name, value in kwargs.items() if name not in options}
        region = Region(
            "reentrant" if reentrant else "non-reentrant",
            implicit=asked is None,
            keywords=[*extra, *(name for name in _NON_REENTRANT_ONLY if kwargs.get(name))],
        )
        body = _Body(function, observer, observer.open(region, function))
        if mode == "off":
            return body(*args, **extra)
        if mode == "non-reentrant":
            kwargs["use_reentrant"] = False
        with observer.randomness(region, torch_restored=kwargs.get("preserve_rng_state", True)):
            output = original(body, *args, **kwargs)
        if reentrant and mode == "as-written":
            observer.close(body.number, args, output)
        return output

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if isinstance(function, _Body):
            return original_apply(function, preserve_rng_state, *args)
        return checkpoint(function, *args, use_reentrant=True, preserve_rng_state=preserve_rng_state)

    target.__globals__["_trainkit_checkpoint"] = checkpoint
    target.__signature__ = signature
    target.__code__ = _trampoline.__code__
    torch_checkpoint.CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
