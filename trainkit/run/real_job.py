"""Runs the command of `watch --` as a plain child process, as `time` does, and samples its memory.

The job shares this process's terminal, process group and descriptors. There is no pipe from the job to trainkit, so
the job continues if trainkit is killed.

A notebook has no terminal, and it interrupts a cell by signalling the kernel's whole group. So in a notebook, the job
gets its own session and writes its output to a file.
"""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from trainkit.errors import BadInput
from trainkit.inject import startup
from trainkit.run import children, helpers, host_meter, machine, stalls
from trainkit.run.host_meter import MemoryGuard
from trainkit.run.records import KEPT_OUTPUT_BYTES, Ending, Job, JobRecord, RankRecord
from trainkit.run.samples import TreeSample
from trainkit.units import MiB

SAVING_SECONDS = 60.0  # before it sends a signal, trainkit waits this long for a checkpoint to be written
LONGEST_SECONDS, LONGEST_IDLE_SECONDS = 600.0, 60.0  # from that signal until the job is killed
LEFTOVER_IDLE_SECONDS = 2.0


class Shutdown:
    """Signals a job, or ends it after giving it time to save.

    The job may share trainkit's process group, so each of its processes is signalled by its id.
    """

    def __init__(self, pid: int) -> None:
        self.has_ended_it = False  # trainkit has killed the job, or sent a signal of its own
        self._leader = psutil.Process(pid)
        self._seen, self._terminated = {self._leader}, {self._leader}
        self._began: float | None = None
        self._sent: set[int] = set()
        self._idle = stalls.IdleClock()
        self._has_exited = False

    def living(self) -> set[psutil.Process]:
        """The job's processes. One whose parent has died is among them if an earlier call saw it."""
        self._seen = children.with_descendants(self._seen)
        return self._seen

    def send(self, number: int) -> None:
        """Send SIGINT and SIGHUP to the whole job, as a terminal does. Send other signals only to the first process."""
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
        elif living and (waited > SAVING_SECONDS or not stalls.is_saving(living)):
            self.has_ended_it, self._idle = True, stalls.IdleClock()
            self.send(_signal_it_handles(living))

    def is_over(self, exit_code: int) -> bool:
        """Call this once the command has exited. If trainkit signalled it, its other processes may still be saving."""
        was_cut_off = -exit_code in self._sent
        if not (was_cut_off or self.has_ended_it):
            return True
        if not self._has_exited:
            self._has_exited, self._idle = True, stalls.IdleClock()
        left = {process for process in self.living() if not host_meter.is_janitor(process)}
        if exit_code == -signal.SIGTERM:  # SIGTERM kills a shell, which does not pass it to its children
            pids = {process.pid for process in left}
            for process in left - self._terminated:
                with suppress(psutil.Error):
                    if process.ppid() not in pids:
                        self._terminated.add(process)
                        process.terminate()
        is_late = self._began is not None and time.monotonic() - self._began > LONGEST_SECONDS
        allowed = LONGEST_IDLE_SECONDS if was_cut_off else LEFTOVER_IDLE_SECONDS
        if left and self._idle.seconds(left) < allowed and not is_late:
            return False
        if self.has_ended_it:
            self.kill()
        return True


def _signal_it_handles(family: set[psutil.Process]) -> int:
    """SIGTERM, unless the job has no handler for it: Python then runs `finally` and `with` only for SIGINT."""
    caught = 0
    for process in family:
        with suppress(OSError):
            if not host_meter.is_forked_or_spawned(process):  # DataLoader workers have a handler of torch's
                status = Path(f"/proc/{process.pid}/status").read_text()
                caught |= int(status.partition("SigCgt:")[2].split()[0], 16)
    handled = [number for number in (signal.SIGTERM, signal.SIGINT) if caught >> (number - 1) & 1]
    return handled[0] if handled else signal.SIGTERM


FIRST_BYTES, MOST_BYTES = 16 * MiB, 64 * MiB  # of longer output, the first part and the end are read


@dataclass(frozen=True)
class JobOutput:
    """Reads a job's output from files. Output to a terminal or a pipe cannot be read."""

    starts: dict[Path, int] = field(default_factory=dict)  # each file, and where the job's part of it begins
    has_errors: bool = False  # standard error is among the files
    own_file: Path | None = None

    @classmethod
    def in_own_file(cls, path: Path) -> "JobOutput":
        """`path` is trainkit's, so it is cut when it grows long. The job must have it open for appending."""
        return cls({path: 0}, has_errors=True, own_file=path)

    @classmethod
    def inherited(cls, stdout: int, stderr: int) -> "JobOutput":
        """For descriptors that the job is about to share, such as Slurm's log. Only Linux can reopen them."""
        files, has_errors = {}, False
        for descriptor in (stdout, stderr):
            path = Path(f"/proc/self/fd/{descriptor}")
            with suppress(OSError):
                if stat.S_ISREG((status := path.stat()).st_mode) and os.access(path, os.R_OK):
                    files[status.st_dev, status.st_ino] = path, status.st_size
                    has_errors = descriptor == stderr
        return cls(dict(files.values()), has_errors)

    def update(self, rank: RankRecord, processes: Iterable[psutil.Process]) -> None:
        """Set the end of the output, and a count that changes whenever the job prints."""
        rank.output = self._read(0, KEPT_OUTPUT_BYTES)
        rank.output_bytes = sum(map(_bytes_written, processes)) + sum(map(_size, self.starts))
        if self.own_file and _size(self.own_file) > MOST_BYTES:
            with suppress(OSError), self.own_file.open("ab") as file:
                file.truncate(FIRST_BYTES)
                file.write(b"\n" + rank.output.encode())

    def text(self) -> str:
        return self._read(FIRST_BYTES, MOST_BYTES - FIRST_BYTES)

    def _read(self, first: int, last: int) -> str:
        parts = []
        for path, start in self.starts.items():
            with suppress(OSError), path.open("rb") as file:
                file.seek(start)
                parts.append(file.read(first))
                file.seek(max(file.tell(), _size(path) - last))
                parts.append(file.read(last))
        return b"".join(parts).decode(errors="replace")


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _bytes_written(process: psutil.Process) -> int:
    """The bytes that a process has written to any file, pipe or terminal. Only Linux counts them."""
    with suppress(psutil.Error, AttributeError, OSError, RuntimeError, ValueError):
        return process.io_counters().write_chars
    return 0


POLL_SECONDS = 0.05
BROADCAST_SECONDS = 0.5  # for a signal that is sent to each process in turn, as by Slurm, to reach them all
SAME_SIGNAL_SECONDS = 5.0  # the witness and trainkit may be this far apart in noticing one signal
REACTION_SECONDS = 60.0  # a job that fails this soon after Ctrl-C or SIGTERM was stopped by it
SAVING_ALLOWANCE = 1.25  # times its memory limit, for a job that has been asked to end


class RealJob:
    """One thread calls `running` and `has_ended`, which do all the work. Any thread may call `pass_on` and `stop`."""

    def __init__(
        self, command: tuple[str, ...], env: Mapping[str, str], seconds: float | None, memory_limit: int | None
    ) -> None:
        job = Job(command=command, process_group=False, timeout=seconds, memory_limit=memory_limit)
        self.record = JobRecord(job, [RankRecord(0)])
        self.folder: Path | None = None
        self.shares_terminal = not machine.in_kernel()
        self.output = JobOutput()
        self._env, self._cwd = {**os.environ, **env}, os.getcwd()
        self._stdout = 2 if sys.stdout is sys.stderr else 1  # `--json` keeps standard output for the report
        self._to_pass_on: dict[int, float] = {}  # each signal, and when trainkit received it
        self._stops: list[float] = []  # when `stop` was called
        self._stops_done = 0
        self._signalled: dict[int, float] = {}  # when the job last got each signal that usually ends a job
        self._limit: Ending | None = None  # the limit that it has reached

    @property
    def exit_status(self) -> int | None:
        """The status as a shell reports it. It is None if the job has not ended, or if trainkit ended it."""
        code = self.record.ranks[0].exit_code
        if code is None or self.record.ending in ("timeout", "memory-limit"):
            return None
        return code if code >= 0 else 128 - code

    @property
    def is_ending(self) -> bool:
        """Whether it has been asked to end. If it continues after Ctrl-C, as pdb does, this becomes false again."""
        return bool(self._limit or self._stops) or any(map(self.has_just_got, self._signalled))

    def has_just_got(self, number: int) -> bool:
        return time.time() - self._signalled.get(number, 0) < REACTION_SECONDS

    def pass_on(self, number: int) -> None:
        """Give the job a signal that trainkit received, unless the sender gave it to the job too."""
        self._to_pass_on.setdefault(number, time.time())

    def stop(self) -> None:
        """The first call is Ctrl-C, and the second kills the job. Neither repeats a Ctrl-C from the terminal."""
        self._stops.append(time.time())

    def say(self, text: str) -> None:
        """Print a message from trainkit in the job's terminal."""
        if self.shares_terminal:
            with suppress(OSError, ValueError):
                print(f"\ntrainkit: {text}", file=sys.stderr, flush=True)

    @contextmanager
    def running(self, config: startup.JobConfig, on_sample: Callable[[TreeSample], None]) -> Iterator[None]:
        """Start the job. If trainkit raises an error, the job still runs to its end."""
        job, rank = self.record.job, self.record.ranks[0]
        with ExitStack() as stack:
            self.folder = folder = stack.enter_context(helpers.temporary_folder())
            self._witness = stack.enter_context(helpers.SignalWitness(job.command, self.shares_terminal))
            streams: dict[str, Any]
            if self.shares_terminal:
                self.output = JobOutput.inherited(self._stdout, 2)
                streams = {"close_fds": False, "stdout": None if self._stdout == 1 else self._stdout}
            else:
                log = stack.enter_context(open(folder / "output", "ab"))
                self.output = JobOutput.in_own_file(folder / "output")
                streams = {"start_new_session": True, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            env = self._env | startup.write_config(config, folder, self._env)
            self._process = _start(job.command, env=env, cwd=self._cwd, **streams)
            stack.callback(self._wait_without_sampling)
            self._started, self._on_sample = time.monotonic(), on_sample
            rank.pid, rank.state = self._process.pid, "running"
            self._shutdown = Shutdown(rank.pid)
            self._guard = MemoryGuard({rank.pid: "main"}, job.memory_limit or sys.maxsize, job.sample_seconds)
            self.record.memory_limit = job.memory_limit
            yield

    def take(self, pid: int, kind: str, payload: Any) -> bool:
        return False  # it has no ranks of trainkit's, and no sandbox

    def conclude(self) -> None:
        """`has_ended` has completed the record."""

    def has_ended(self, within: float) -> bool:
        deadline = time.monotonic() + within
        while self.record.ending is None:
            self._deliver_signals()
            if (exit_code := self._process.poll()) is None:
                self._sample()
                self._enforce_limits()
            elif self._shutdown.is_over(exit_code):
                self._finish(exit_code)
                break
            if time.monotonic() >= deadline:
                self.output.update(self.record.ranks[0], self._shutdown.living())
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _wait_without_sampling(self) -> None:
        self._on_sample = lambda _: None
        try:
            self.has_ended(within=float("inf"))
        finally:
            self.record.ranks[0].exit_code = self._process.wait()

    def _deliver_signals(self) -> None:
        for number, received in self._to_pass_on.copy().items():
            if time.time() - received >= BROADCAST_SECONDS:
                del self._to_pass_on[number]
                if not self._reached_the_job(number, received):
                    self._shutdown.send(number)
        for called in self._stops[self._stops_done :]:
            self._stops_done += 1
            if self._reached_the_job(signal.SIGINT, called):
                continue
            if self._stops_done == 1:
                self._shutdown.send(signal.SIGINT)
            else:
                self._shutdown.kill()

    def _reached_the_job(self, number: int, received: float) -> bool:
        if number in helpers.ENDING_SIGNALS:
            self._signalled[number] = received
        return self._witness.last_seen().get(number, 0) > received - SAME_SIGNAL_SECONDS

    def _sample(self) -> None:
        if (sample := self._guard.look()) and sample.processes:
            self.record.peak_host_bytes = max(self.record.peak_host_bytes or 0, sample.total_bytes)
            self._on_sample(sample)

    def _enforce_limits(self) -> None:
        is_late = time.monotonic() - self._started >= (self.record.job.timeout or float("inf"))
        self._limit = self._limit or ("memory-limit" if self._guard.exceeded else "timeout" if is_late else None)
        if self._guard.total > SAVING_ALLOWANCE * self._guard.limit:
            self._shutdown.kill()
        elif self._limit:
            self._shutdown.advance()

    def _finish(self, exit_code: int) -> None:
        record, rank = self.record, self.record.ranks[0]
        seen = self._to_pass_on | self._witness.last_seen()
        self._signalled |= {number: when for number, when in seen.items() if number in helpers.ENDING_SIGNALS}
        was_stopped = any(self.has_just_got(n) or exit_code in (-n, 128 + n) for n in self._signalled)
        ending: Ending = "stopped" if self._stops or (exit_code and was_stopped) else "exited"
        if self._limit and self._shutdown.has_ended_it:
            ending = self._limit
        self.output.update(rank, ())
        rank.exit_code = exit_code
        rank.state = "stopped" if ending != "exited" else "failed" if exit_code else "finished"
        record.seconds, record.ending = time.monotonic() - self._started, ending


def _start(command: tuple[str, ...], **options: Any) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, **options)
    except OSError as error:
        if error.errno == errno.ENOEXEC and os.name == "posix":  # a script with no `#!` line, which a shell runs
            script = shutil.which(command[0], path=options["env"].get("PATH")) or command[0]
            return subprocess.Popen(["/bin/sh", script, *command[1:]], **options)
        if error.errno in (errno.ENOENT, errno.EACCES):
            raise BadInput(f"Cannot run {command[0]!r}, or the program in its `#!` line: {error.strerror}") from None
        raise
