"""Traces a few steps line by line, to find memory that no Python object holds."""

import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainkit.host_memory.observe import gauges, objects
from trainkit.host_memory.records import TracedLine
from trainkit.inject.frames import is_user_file, label_of

TRACED_STEPS = 8
_MOST_EVENTS_PER_STEP = 3_000
_MOST_SECONDS_PER_STEP = 0.05  # of a real job's time
_Line = tuple[str, int, str]


class LineTracer(TorchFunctionMode):
    """Adds up how much each line of the user's code changes the heap, and records the tensor shapes that it makes.

    The function mode is used only in a trial, because it turns off some of torch's fast paths.
    """

    def __init__(self, first_step: int, is_trial: bool) -> None:
        super().__init__()
        self._steps = range(first_step, first_step + TRACED_STEPS)
        self._is_trial = is_trial
        self._kept: Counter[_Line] = Counter()
        self._touched: Counter[_Line] = Counter()
        self._shapes: defaultdict[tuple[_Line, int], set[tuple[int, ...]]] = defaultdict(set)
        self._calls: Counter[_Line] = Counter()
        self._lines: list[_Line] = []  # the user's stack
        self._known: set[int] = set()
        self._heap = self._resident = self._events = 0
        self._seconds = 0.0
        self._is_on = False

    @property
    def files(self) -> set[str]:
        return {file for file, _, _ in self._kept}

    def call(self, step: int, function: Callable[..., Any], *args: Any) -> Any:
        self.resume(step, None)
        try:
            return function(*args)
        finally:
            self.pause()

    def resume(self, step: int, frame: FrameType | None) -> None:
        """Start tracing, also in the running functions of `frame`. In a real job, a debugger is left undisturbed."""
        if step not in self._steps or (sys.gettrace() and not self._is_trial):
            return
        running = [found for found, _ in traceback.walk_stack(frame)] if frame else []
        running = [found for found in reversed(running) if is_user_file(found.f_code.co_filename)]
        self._lines, self._events, self._seconds, self._is_on = [], 0, 0.0, True
        for each in running:
            self._measure_line(each, None)
            each.f_trace = self._follow
        self._lines = [_line_of(each) for each in running]
        if self._is_trial:
            self.__enter__()
        sys.settrace(self._enter)

    def pause(self) -> None:
        if self._is_on:
            self._is_on = False
            sys.settrace(None)
            if torch.overrides._get_current_function_mode() is self:
                self.__exit__(None, None, None)
            for frame, _ in traceback.walk_stack(sys._getframe()):
                frame.f_trace = None

    def finish_step(self, step: int) -> list[TracedLine]:
        """Return the results after the last traced step, and an empty list after any other."""
        self._calls.clear()
        return [self._summary(line) for line in self._kept] if step == self._steps.stop else []

    def _summary(self, line: _Line) -> TracedLine:
        shapes = max((len(seen) for (at, _), seen in self._shapes.items() if at == line), default=0)
        kept, touched = self._kept[line] / TRACED_STEPS, self._touched[line] / TRACED_STEPS
        return TracedLine(label_of(line[0]), line[1], line[2], kept, touched, shapes)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self._note_shape(result)
        return result

    def _note_shape(self, value: Any) -> None:
        if self._lines and type(value) is torch.Tensor and not value.is_nested:
            # One line of a model makes many shapes, so each call is compared with the same call in other steps.
            self._calls[self._lines[-1]] += 1
            self._shapes[self._lines[-1], self._calls[self._lines[-1]]].add(tuple(value.shape))

    def _is_over_budget(self) -> bool:
        return self._events > _MOST_EVENTS_PER_STEP or (self._seconds > _MOST_SECONDS_PER_STEP and not self._is_trial)

    def _enter(self, frame: FrameType, event: str, value: Any) -> Any:
        if self._is_over_budget() or not is_user_file(frame.f_code.co_filename):
            return None
        self._measure_line(frame, None)
        self._lines.append(_line_of(frame))
        return self._follow

    def _follow(self, frame: FrameType, event: str, value: Any) -> Any:
        if self._lines and event == "return":
            self._measure_line(frame, value)
            self._lines.pop()
        elif self._lines and event == "line" and not self._is_over_budget():
            self._measure_line(frame, None)
            self._lines[-1] = _line_of(frame)
        return self._follow

    def _measure_line(self, frame: FrameType, returned: Any) -> None:
        started = time.thread_time()
        self._events += 1
        with suppress(Exception):  # an error here would be raised in the user's code
            heap, resident = _heap_bytes(), gauges.resident_bytes()
            found = [(value, buffer) for value in (*frame.f_locals.values(), returned) if (buffer := _buffer(value))]
            buffers = dict(buffer for _, buffer in found)
            if self._lines:
                in_variables = sum(size for address, size in buffers.items() if address not in self._known)
                self._kept[self._lines[-1]] += heap - self._heap - in_variables
                self._touched[self._lines[-1]] += resident - self._resident
                for value, (address, _) in found:
                    if address not in self._known and not torch._C._len_torch_function_stack():
                        self._note_shape(value)
            self._known, self._resident = set(buffers), resident
            self._heap = _heap_bytes()
        self._seconds += time.thread_time() - started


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
