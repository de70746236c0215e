"""Records why a process exits or where it waits, for a job whose output cannot be read.

It uses no signal, so the job keeps its own signal handlers.
"""

import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from trainkit.inject import journal
from trainkit.inject.frames import Frame, crash_from, frame_at, is_trainkit
from trainkit.inject.patches import Patcher


def record_messages(patcher: Patcher) -> None:
    patcher.wrap(sys, "excepthook", _record_launcher_error)


def refuse_deepspeed(patcher: Patcher) -> None:
    """Its engine has its own gradients, optimizer and collectives, which no tool follows."""

    def refuse(deepspeed: Any) -> None:
        for name in ("initialize", "init_distributed"):
            patcher.replace(deepspeed, name, lambda *_, **__: journal.wait_to_be_ended("deepspeed"), optional=True)

    patcher.after_import("deepspeed", refuse)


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


LOOK_SECONDS = 0.5
_IDLE_SHARE = 0.05


@dataclass(frozen=True)
class Position:
    """How far a rank has come."""

    steps: int = 0
    batches: int = 0  # in its latest training epoch
    epoch_ended: bool = False
    last_collective: str = ""
    training: bool = True  # gradients are on, and the latest batch was for training
    epochs: int = 0  # that it has begun


@dataclass(frozen=True)
class Waiting:
    """The main thread has not moved since the last look."""

    stack: list[Frame]  # outermost first, without trainkit's own frames
    doing: str  # such as "is in `barrier`"; empty if it does not wait for other ranks
    idle: bool  # NCCL waits without going idle
    position: Position
    waits_for_gpu: bool = False  # NCCL's collectives return at once, so a rank hangs at any later line that waits


def report_waiting(position: Callable[[], Position], every: float = LOOK_SECONDS) -> None:
    """Tells the journal "waiting", with a `Waiting` when the main thread has stopped and None when it moves again."""
    threading.Thread(target=_watch, args=(position, every), name="trainkit-waiting", daemon=True).start()


def _watch(position: Callable[[], Position], every: float) -> None:
    main = threading.main_thread().ident or 0
    told: Waiting | None = None
    before, used = None, time.process_time()
    while main in sys._current_frames():
        places = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in _stack(main)]
        now, idle = (places, position()), time.process_time() - used < _IDLE_SHARE * every
        waiting = None
        if now == before:
            stack = [frame_at(*place) for place in reversed(places) if not is_trainkit(place[0])]
            waiting = Waiting(stack, _doing(places, stack), idle, now[1], _has_pending_gpu_work())
        if waiting != told:
            journal.tell("waiting", told := waiting)
        before, used = now, time.process_time()
        time.sleep(every)


def _has_pending_gpu_work() -> bool:
    """A stream that waits for a collective has not finished. Only the GPUs that this process uses are asked."""
    with suppress(Exception):
        torch = sys.modules["torch"]
        in_use = filter(
            torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count() * torch.cuda.is_initialized())
        )
        return not all(torch.cuda.default_stream(index).query() for index in in_use)
    return False


def _stack(thread: int) -> list[tuple[FrameType, int]]:
    frame = sys._current_frames().get(thread)
    return list(traceback.walk_stack(frame)) if frame else []


def _doing(places: list[tuple[str, int, str]], stack: list[Frame]) -> str:
    if any(is_trainkit(file) and function == "barrier" for file, _, function in places):
        return "has gone on to its next exchange"
    return doing(stack)


def doing(stack: list[Frame]) -> str:
    if not stack:
        return ""
    innermost = stack[-1]
    if any(frame.function == "init_process_group" for frame in stack):
        return "is in `init_process_group`"
    if re.search(r"torch.(autograd|_tensor)", innermost.file):
        return "is in backward"
    if re.search(r"torch.(distributed|nn.parallel|_ops)", innermost.file) or ".wait(" in innermost.code:
        return "is in a collective" if innermost.function.startswith(("_", "<")) else f"is in `{innermost.function}`"
    return ""
