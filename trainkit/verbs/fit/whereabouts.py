"""Which module is running, and which line outside torch, when memory is taken."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainkit.observers.frames import Frame, frame_at, is_user_file
from trainkit.observers.patches import Patcher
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
    paths: dict[int, str],
    tell: Callable[[str | None], None],
    called: Callable[[nn.Module, Any], None],
    returned: Callable[[Any], None],
) -> Iterator[None]:
    """Call `tell` with the path of the innermost running module, or None, whenever that changes.

    `paths` goes by the modules' ids. `called` and `returned` get the inputs and the output of each outermost call.
    """
    running: list[str | None] = [None]
    thread = threading.get_ident()

    def call(run: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread and not in_backward():
            return run(module, *args, **kwargs)
        is_outermost, output = len(running) == 1 and not in_backward(), None
        if is_outermost:
            called(module, (args, kwargs))
        running.append(paths.get(id(module), running[-1]))
        tell(running[-1])
        try:
            output = run(module, *args, **kwargs)
            return output
        finally:  # a checkpoint ends its recomputation with an exception
            running.pop()
            tell(running[-1])
            if is_outermost:
                returned(output)

    with Patcher() as patcher:
        patcher.wrap(nn.Module, "_call_impl", call)
        yield
