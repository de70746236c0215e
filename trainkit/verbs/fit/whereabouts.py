"""Which module is running, and which line outside torch, when memory is taken."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainkit.observers.frames import Frame, frame_at, is_user_file
from trainkit.observers.tracing.tracer import in_backward

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_TRAINKIT = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")
_STANDARD = os.path.dirname(os.__file__)
_LOOP = os.path.join(os.path.dirname(__file__), "training.py")
site_at = cache(frame_at)


@cache
def is_model_code(filename: str) -> bool:
    """The user's code, or a model library's."""
    ours = filename.startswith((_TORCH, _TRAINKIT, "<")) or os.path.dirname(filename) == _STANDARD
    return is_user_file(filename) or not ours


def innermost_site(frame: FrameType | None) -> Frame | None:
    while frame is not None and frame.f_code.co_filename != _LOOP:
        if is_model_code(frame.f_code.co_filename):
            return site_at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back
    return None


@contextmanager
def following_modules(
    model: nn.Module, tell: Callable[[str | None], None], returned: Callable[[Any], None]
) -> Iterator[None]:
    """Call `tell` with the path of the innermost running module, or None, whenever that changes.

    `returned` gets the output of each outermost call.
    """
    paths = {id(module): path for path, module in model.named_modules()}
    running: list[str | None] = [None]

    def enter(module: nn.Module, _: object) -> None:
        running.append(paths.get(id(module), running[-1]))
        tell(running[-1])

    def leave(_: nn.Module, __: object, output: Any) -> None:
        if len(running) > 1:
            running.pop()
        if len(running) == 1 and not in_backward():
            returned(output)
        tell(running[-1])

    hooks = nn.modules.module
    # A checkpoint ends its recomputation with an exception, which must also count as leaving.
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave, always_call=True):
        yield
