"""Signals a real job, and ends one that has reached a limit. The job gets the time that it needs to save."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trainkit.run import children, host_meter_tree, stalls_activity

SAVE_PATIENCE = 60.0  # a signal of trainkit's own waits this long for a checkpoint to be closed
LONGEST_SECONDS, LONGEST_IDLE_SECONDS = 600.0, 60.0  # from that signal until the job is killed
LEFTOVER_IDLE_SECONDS = 2.0


class WindDown:
    """The job may share trainkit's process group, so each of its processes is signalled by its id."""

    def __init__(self, pid: int) -> None:
        self.has_ended_it = False  # trainkit has killed the job, or sent a signal of its own
        self._leader = psutil.Process(pid)
        self._seen, self._terminated = {self._leader}, {self._leader}
        self._began: float | None = None
        self._sent: set[int] = set()
        self._idle = stalls_activity.IdleClock()
        self._has_exited = False

    def living(self) -> set[psutil.Process]:
        """The job's processes. One whose parent has died is among them if an earlier call saw it."""
        self._seen = set(filter(children.is_alive, self._seen))
        for pid, _ in host_meter_tree.walk(process.pid for process in self._seen):
            with suppress(psutil.Error):
                self._seen.add(psutil.Process(pid))
        return set(filter(children.is_alive, self._seen))

    def send(self, number: int) -> None:
        """A terminal's signals go to the job's group, and others to one process. Workers would die of a SIGTERM."""
        self._sent.add(number)
        others = self.living() - {self._leader}
        with suppress(psutil.Error):
            if psutil.POSIX:
                self._leader.send_signal(number)
            elif number != signal.SIGINT:  # the console has delivered Ctrl-C already, and there is no gentler signal
                self._leader.terminate()
        for process in others if psutil.POSIX and number in (signal.SIGINT, signal.SIGHUP) else ():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) in (self._leader.pid, os.getpgrp()):
                    process.send_signal(number)

    def kill(self) -> None:
        self.has_ended_it = True
        children.end_all(self.living)

    def advance(self) -> None:
        """Call this repeatedly to end the job."""
        self._began = self._began or time.monotonic()
        waited, living = time.monotonic() - self._began, self.living()
        if self.has_ended_it:
            if waited > LONGEST_SECONDS or self._idle.seconds(living) > LONGEST_IDLE_SECONDS:
                self.kill()
        elif living and (waited > SAVE_PATIENCE or not stalls_activity.is_saving(living)):
            self.has_ended_it, self._idle = True, stalls_activity.IdleClock()
            self.send(_signal_it_handles(living))

    def is_over(self, exit_code: int) -> bool:
        """Call this once the command has exited. If trainkit signalled it, its other processes may still be saving."""
        was_cut_off = -exit_code in self._sent
        if not (was_cut_off or self.has_ended_it):
            return True
        if not self._has_exited:
            self._has_exited, self._idle = True, stalls_activity.IdleClock()
        left = {process for process in self.living() if not host_meter_tree.is_janitor(process)}
        if exit_code == -signal.SIGTERM:  # a shell dies of it, and passes nothing on
            pids = {process.pid for process in left}
            for process in left - self._terminated:
                with suppress(psutil.Error):
                    if process.ppid() not in pids:
                        self._terminated.add(process)
                        process.terminate()
        is_late = self._began is not None and time.monotonic() - self._began > LONGEST_SECONDS
        patience = LONGEST_IDLE_SECONDS if was_cut_off else LEFTOVER_IDLE_SECONDS
        if left and self._idle.seconds(left) < patience and not is_late:
            return False
        if self.has_ended_it:
            self.kill()
        return True


def _signal_it_handles(family: set[psutil.Process]) -> int:
    """SIGTERM, unless the job has no handler for it: Python then runs `finally` and `with` only for SIGINT."""
    caught = 0
    for process in family:
        with suppress(OSError):
            if not host_meter_tree.is_forked_or_spawned(process):  # DataLoader workers have a handler of torch's
                status = Path(f"/proc/{process.pid}/status").read_text()
                caught |= int(status.partition("SigCgt:")[2].split()[0], 16)
    handled = [number for number in (signal.SIGTERM, signal.SIGINT) if caught >> (number - 1) & 1]
    return handled[0] if handled else signal.SIGTERM
