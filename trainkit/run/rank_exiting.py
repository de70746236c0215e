"""What Python does when a script ends. A forked rank leaves through `os._exit`, which does none of it."""

import atexit
import ctypes
import gc
import io
import logging
import multiprocessing
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainkit.inject.frames import is_user_file

CRASH_PATIENCE = 30.0  # after an exception, a thread may wait for work that will never come


def as_a_script(give_up: Callable[[], object] | None) -> None:
    """Wait for threads and child processes, run exit functions, and close what was left open."""
    if give_up:
        timer = threading.Timer(CRASH_PATIENCE, _give_up, [give_up])
        timer.daemon = True
        timer.start()
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for child in multiprocessing.active_children():
        if not child.daemon:
            child.join()
    logging.shutdown()
    _close_files()


def _give_up(report: Callable[[], object]) -> None:
    _close_files()
    report()


def _close_files() -> None:
    """Each object is finalised before the file under it. What the warm server made is frozen, and is not listed."""
    objects = gc.get_objects()
    places = {kind: _place_in_order(kind) for kind in set(map(type, objects))}
    standard = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    kept = {id(part) for stream in standard for part in (stream, getattr(stream, "buffer", None))}
    found = [each for each in objects if places[type(each)] is not None and id(each) not in kept]
    for each in sorted(found, key=lambda each: places[type(each)] or 0):
        with suppress(Exception):
            if not isinstance(each, io.IOBase):
                each.__del__()
            elif each.writable():
                each.close()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def _place_in_order(kind: Any) -> int | None:
    if issubclass(kind, io.RawIOBase | io.BytesIO | io.StringIO):
        return None
    if issubclass(kind, io.BufferedWriter | io.BufferedRandom):
        return 3
    if issubclass(kind, io.IOBase):  # gzip and its like lie between the text and the file
        return 1 if issubclass(kind, io.TextIOBase) else 2
    code = next(
        (getattr(vars(base)["__del__"], "__code__", None) for base in kind.__mro__ if "__del__" in vars(base)), None
    )
    return 0 if code and (is_user_file(code.co_filename) or kind.__module__ in ("zipfile", "shelve", "wave")) else None
