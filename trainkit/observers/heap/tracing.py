"""Follows a few steps line by line, for memory that no Python object accounts for."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainkit.observers.frames import is_user_file, label_of
from trainkit.observers.heap import gauges, objects
from trainkit.observers.heap.recorder import Recorder
from trainkit.observers.heap.records import TracedLine

FIRST_STEP, LAST_STEP = 3, 10
_MOST_EVENTS_PER_STEP = 3_000
_Line = tuple[str, int, str]


class LineTracer(TorchFunctionMode):
    """Charges each change in the heap to the user's line that was running, and notes the shapes that it made."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._kept: Counter[_Line] = Counter()
        self._touched: Counter[_Line] = Counter()
        self._shapes: defaultdict[tuple[_Line, int], set[tuple[int, ...]]] = defaultdict(set)
        self._calls: Counter[_Line] = Counter()
        self._lines: list[_Line] = []  # the user's stack
        self._known: set[int] = set()
        self._heap = self._resident = self._events = 0

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if not FIRST_STEP <= self._recorder.steps <= LAST_STEP:
            return function(*args)
        self._events = 0
        sys.settrace(self._enter)
        try:
            with self:
                return function(*args)
        finally:
            sys.settrace(None)

    def finish_step(self) -> None:
        self._calls.clear()
        if self._recorder.steps != LAST_STEP:
            return
        self._recorder.send_sources({file for file, _, _ in self._kept})
        for line, kept in self._kept.items():
            shapes = max((len(seen) for (at, _), seen in self._shapes.items() if at == line), default=0)
            file, number, function = line
            steps = LAST_STEP - FIRST_STEP + 1
            self._recorder.journal.write(
                TracedLine(label_of(file), number, function, kept / steps, self._touched[line] / steps, shapes)
            )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._lines and type(result) is torch.Tensor and not result.is_nested:
            # One line of a model makes many shapes, so each call is compared with the same call in other steps.
            self._calls[self._lines[-1]] += 1
            self._shapes[self._lines[-1], self._calls[self._lines[-1]]].add(tuple(result.shape))
        return result

    def _enter(self, frame: FrameType, event: str, value: Any) -> Any:
        if self._events > _MOST_EVENTS_PER_STEP or not is_user_file(frame.f_code.co_filename):
            return None
        self._charge(frame, None)
        self._lines.append(_line_of(frame))
        return self._follow

    def _follow(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            self._charge(frame, value)
            self._lines.pop()
        elif event == "line" and self._events <= _MOST_EVENTS_PER_STEP:
            self._charge(frame, None)
            self._lines[-1] = _line_of(frame)
        return self._follow

    def _charge(self, frame: FrameType, returned: Any) -> None:
        self._events += 1
        heap, resident = _heap_bytes(), gauges.resident_bytes()
        buffers = dict(filter(None, map(_buffer, (*frame.f_locals.values(), returned))))
        if self._lines:
            in_variables = sum(size for address, size in buffers.items() if address not in self._known)
            self._kept[self._lines[-1]] += heap - self._heap - in_variables
            self._touched[self._lines[-1]] += resident - self._resident
        self._known, self._resident = set(buffers), resident
        self._heap = _heap_bytes()


def _line_of(frame: FrameType) -> _Line:
    code = frame.f_code
    return code.co_filename, frame.f_lineno, getattr(code, "co_qualname", code.co_name)


def _heap_bytes() -> int:
    return gauges.heap()[0] or gauges.resident_bytes()


def _buffer(value: Any) -> tuple[int, int] | None:
    if type(value) in (bytes, bytearray):
        return id(value), len(value)
    buffer = objects.buffer_of(value)
    return (buffer.address, buffer.bytes) if buffer else None
