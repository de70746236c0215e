"""Ending someone's real job as it would end alone: it gets the signal, and the time that it needs to save."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from trainkit.meters import activity, tree

REPEAT_SECONDS = 0.2  # `timeout` and `uv run` deliver one signal twice
BROADCAST_SECONDS = 0.1  # for a SIGTERM that was sent to every process to reach the keeper too
BROADCAST_PATIENCE = 60.0
SAVE_PATIENCE = 60.0  # a signal of trainkit's own waits this long for a checkpoint to be closed
LEFTOVER_IDLE_SECONDS = 2.0
# Where nobody is there to press Ctrl-C again.
UNATTENDED_SECONDS, UNATTENDED_IDLE_SECONDS = 600.0, 60.0


class WindDown:
    """Passes signals to a command, and says when it has ended or must be ended."""

    def __init__(self, leader: psutil.Process, family: Callable[[], set[psutil.Process]]) -> None:
        self.asked: float | None = None
        self.is_forced = False
        self._leader, self._family = leader, family
        self._is_unattended = False
        self._pending: int | None = None
        self._sent: int | None = None
        self._broadcast = False
        self._signalled = {leader}
        self._idle = activity.IdleClock()
        self._has_exited = False

    def ask(self, number: int | None) -> None:
        """`number` is the signal that trainkit received, or None where ending the job is trainkit's own doing."""
        if self.asked is None:
            self.asked, self._is_unattended, self._pending = time.monotonic(), number is None, number
            self._idle = activity.IdleClock()
        elif number == signal.SIGINT and time.monotonic() - self.asked > REPEAT_SECONDS:
            self.is_forced = True

    def note_broadcast(self) -> None:
        """Slurm and systemd signal every process. A second SIGTERM would run the job's handler inside its own save."""
        self._broadcast = True

    def is_over(self, exit_code: int | None) -> bool:
        if self.is_forced:
            return True
        if exit_code is not None:
            return self._leftovers_are_done(exit_code)
        if self.asked is None:
            return False
        waited = time.monotonic() - self.asked
        if self._sent is None and self._is_time_to_send(waited):
            self._sent = self._pending or _signal_it_handles(self._family())
            self.send(self._sent)
        if self._is_unattended and self._sent is not None:
            self.is_forced = waited > UNATTENDED_SECONDS or self._idle.seconds(self._family()) > UNATTENDED_IDLE_SECONDS
        return self.is_forced

    def send(self, number: int) -> None:
        """A terminal signals the whole group, and `kill` one process. Workers would die of a group's SIGTERM."""
        with suppress(psutil.Error, OSError):
            if not psutil.POSIX:  # its console has delivered Ctrl-C already, and there is no gentler signal
                if number != signal.SIGINT:
                    self._leader.terminate()
            elif number in (signal.SIGINT, signal.SIGHUP) and self._leader.is_running():
                os.killpg(self._leader.pid, number)
            else:
                self._leader.send_signal(number)

    def _is_time_to_send(self, waited: float) -> bool:
        if self._is_unattended:
            return waited > SAVE_PATIENCE or not activity.is_saving(self._family())
        return self._pending != signal.SIGTERM or waited > (
            BROADCAST_PATIENCE if self._broadcast else BROADCAST_SECONDS
        )

    def _leftovers_are_done(self, exit_code: int) -> bool:
        if not self._has_exited:
            self._has_exited, self._idle = True, activity.IdleClock()
        left = {process for process in self._family() if not tree.is_janitor(process)}
        was_cut_off = self.asked is not None and exit_code < 0
        if was_cut_off and self._sent == signal.SIGTERM:  # a shell dies of it, and passes nothing on
            pids = {process.pid for process in left}
            for process in left - self._signalled:
                with suppress(psutil.Error):
                    if process.ppid() not in pids:
                        self._signalled.add(process)
                        process.terminate()
        patience = UNATTENDED_IDLE_SECONDS if was_cut_off else LEFTOVER_IDLE_SECONDS
        return not left or self._idle.seconds(left) >= patience


def _signal_it_handles(family: set[psutil.Process]) -> int:
    """SIGTERM, unless the job has no handler for it: Python then runs `finally` and `with` only for SIGINT."""
    caught = 0
    for process in family:
        with suppress(OSError):
            if not tree.is_forked_or_spawned(process):  # DataLoader workers have a handler of torch's
                status = Path(f"/proc/{process.pid}/status").read_text()
                caught |= int(status.partition("SigCgt:")[2].split()[0], 16)
    handled = [number for number in (signal.SIGTERM, signal.SIGINT) if caught >> (number - 1) & 1]
    return handled[0] if handled else signal.SIGTERM
