"""The call stacks in a snapshot: storing each once, and picking the line that a person would recognise."""

import re
from typing import Any

from trainkit.inject.frames import Frame, is_model_code, is_user_file

_NATIVE_FILE = re.compile(r"^\?*$|\.(c|cc|cpp|cxx|h|hpp|cu|cuh|inc|tcc|S|so[.0-9]*|dll)$")  # ??, Ops.cpp, libc.so.6
# The MmBackward0 of "torch::autograd::generated::MmBackward0::apply"
_TELLING_NATIVE_FRAME = re.compile(r"\w+Backward\d*(?=::apply)|AccumulateGrad|emptyCache")
_LONGEST_TEXT = 300


Stack = tuple[Frame, ...]  # innermost first; files have forward slashes, and C++ frames have none


class StackTable:
    """Numbers the distinct stacks. Number 0 is the empty one.

    PyTorch shares one dict between all uses of a frame, so identity finds most repeats without reading them.
    """

    def __init__(self) -> None:
        self._numbers: dict[Stack, int] = {(): 0}
        self._by_identity: dict[tuple[int, ...], int] = {}
        self._frames: dict[tuple[str, int, str], Frame | None] = {}

    def number(self, frames: list[dict[str, Any]] | None) -> int:
        """`frames` must stay alive for as long as this table is in use."""
        if not frames:
            return 0
        identity = tuple(map(id, frames))
        number = self._by_identity.get(identity)
        if number is None:
            stack = tuple(filter(None, map(self._frame, frames)))
            number = self._by_identity[identity] = self._numbers.setdefault(stack, len(self._numbers))
        return number

    def stacks(self) -> list[Stack]:
        return list(self._numbers)

    def _frame(self, raw: dict[str, Any]) -> Frame | None:
        key = raw.get("filename", ""), raw.get("line", 0), raw.get("name", "")
        if key not in self._frames:
            file, line, function = key
            if line and not _NATIVE_FILE.search(file):
                file = _tidy(file.replace("\\", "/"))
                self._frames[key] = Frame(file, int(line), _tidy(function), "", is_user_file(file))
            else:
                telling = _TELLING_NATIVE_FRAME.search(function[:_LONGEST_TEXT])
                self._frames[key] = Frame("", 0, telling[0], "", False) if telling else None
        return self._frames[key]


def _tidy(text: str) -> str:
    return "".join(char if char.isprintable() and char != "`" else "?" for char in text[-_LONGEST_TEXT:])


def name_of(frame: Frame) -> str:
    if not frame.file:
        return frame.function
    return f"{'/'.join(frame.file.split('/')[-2:])}:{frame.line} in {frame.function}"


def site(stack: Stack) -> Frame | None:
    """The innermost line outside torch and Python itself, or failing that the innermost frame."""
    outside = (frame for frame in stack if frame.file and is_model_code(frame.file))
    return next(outside, stack[0] if stack else None)


def own_line(stack: Stack) -> Frame | None:
    """The innermost line that is in no installed library."""
    return next((frame for frame in stack if frame.is_user), None)


def empties_cache(stack: Stack) -> bool:
    return any(frame.function in ("empty_cache", "emptyCache") for frame in stack)


def in_module(stack: Stack) -> bool:
    """Whether this ran while a module was being called or moved, where a loop may be over its layers."""
    return any(frame.file.endswith("torch/nn/modules/module.py") for frame in stack)


def in_optimizer(stack: Stack) -> bool:
    return any(frame.function == "wrapper" and frame.file.endswith("torch/optim/optimizer.py") for frame in stack)
