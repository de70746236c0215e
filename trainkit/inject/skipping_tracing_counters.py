"""Makes a script believe that it has come far, so that `if step % 500 == 0: validate()` runs after a few steps."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from trainkit.inject.frames import is_user_file, user_stack


class _Due(int):
    """A remainder that is 0, and equal to whichever one the script waits for."""

    __hash__ = int.__hash__

    def __eq__(self, _: object) -> bool:
        return True

    def __ne__(self, _: object) -> bool:
        return False


class Count(int):
    """A loop's counter. Only the user's own code is ever misled by it."""

    is_due: Callable[[], bool] = staticmethod(lambda: False)  # then it is a multiple of every period
    is_over: Callable[[], bool] = staticmethod(lambda: False)  # then it is above every limit

    def __add__(self, other: Any) -> Any:
        return Count(int(self) + other) if isinstance(other, int) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return Count(int(self) - other) if isinstance(other, int) else NotImplemented

    def __mod__(self, period: Any) -> Any:
        return _Due() if _for_user(Count.is_due) else int(self) % period

    def __lt__(self, limit: Any) -> Any:
        return False if _for_user(Count.is_over) else int(self) < limit

    def __le__(self, limit: Any) -> Any:
        return False if _for_user(Count.is_over) else int(self) <= limit

    def __gt__(self, limit: Any) -> Any:
        return _for_user(Count.is_over) or int(self) > limit

    def __ge__(self, limit: Any) -> Any:
        return _for_user(Count.is_over) or int(self) >= limit


def _for_user(holds: Callable[[], bool]) -> bool:
    return holds() and is_user_file(sys._getframe(2).f_code.co_filename)


class Counters:
    """Finds the variables on the user's stack that count, and turns them into `Count`s."""

    def __init__(self) -> None:
        self._before: dict[tuple[object, str], int] = {}

    def update(self) -> None:
        for frame in user_stack():
            with _variables_of(frame) as variables:
                self._mark(frame.f_code, variables)
                self._mark(frame.f_code.co_filename, frame.f_globals)
                if type(attributes := getattr(variables.get("self"), "__dict__", None)) is dict:
                    self._mark(id(attributes), attributes)

    def _mark(self, owner: object, variables: Any) -> None:
        for name, value in [*variables.items()]:
            if type(value) is int:
                if value == self._before.get((owner, name), value) + 1:
                    variables[name] = Count(value)
                self._before[owner, name] = value


@contextmanager
def _variables_of(frame: FrameType) -> Iterator[Any]:
    variables = frame.f_locals
    yield variables
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # These are a copy, which has to be written back, and which would keep the function's tensors alive.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables.clear()
