"""Records why a process exits where that is otherwise only printed, since a terminal's output cannot be read."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainkit.inject import journal
from trainkit.inject.frames import crash_from
from trainkit.inject.patches import Patcher


def record_messages(patcher: Patcher) -> None:
    patcher.wrap(sys, "excepthook", _record_launcher_error)
    patcher.wrap(sys, "exit", _record_exit)


def _record_launcher_error(show: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
    """Only the launcher knows which signal killed a rank."""
    with suppress(Exception):
        if hasattr(error, "get_first_failure"):  # torchrun's. This is the line that it logs
            rank = error.get_first_failure()[1]
            line = f"failed (exitcode: {rank.exitcode}) local_rank: {rank.local_rank} (pid: {rank.pid})"
            journal.tell("exit-message", line)
        elif (crash := crash_from(error)).is_echo:
            journal.tell("exit-message", crash.traceback)
    show(kind, error, trace)


def _record_exit(leave: Callable[..., None], status: object = None, /) -> None:
    """Hydra, for example, catches the job's exception, prints it and calls `sys.exit(1)`."""
    with suppress(Exception):
        if status and isinstance(error := sys.exc_info()[1], Exception):
            if not (crash := crash_from(error)).is_echo:
                journal.tell("crash", crash)
        elif isinstance(status, str):
            journal.tell("exit-message", status)
    leave(status)
