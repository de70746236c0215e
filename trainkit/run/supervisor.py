"""The supervisor: one process for each run. It starts the run's jobs one after another.

It passes on their output, enforces their limits and ends them. It outlives the kernel just long enough to clean up.
"""

import ctypes
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from trainkit.inject import user_paths
from trainkit.inject.sandbox import downloads
from trainkit.run import children, imports, interpreter, rank, trial_copies
from trainkit.run.host_meter import MemoryGuard
from trainkit.run.records import KEPT_OUTPUT_BYTES, ON_LOOPBACK, Ended, Ending, Job, Printed, RankStatus, Ready, Started
from trainkit.run.shipping import Payload

STOP, QUIT, _WAKE = "stop", "quit", "wake"  # the kernel sends its state, and then pickled jobs, STOP or QUIT
LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path must fit in about 100 bytes
OUTPUT_SECONDS = 0.25
DUMP_SECONDS = 0.5
COMMAND_EXIT_SECONDS = 1.0

own_descriptors: list[int] = []  # a forked rank closes these, or nobody would see their end of file


@dataclass(frozen=True)
class KernelState:
    """The kernel as it was at the launch."""

    owner: int
    cwd: str
    env: dict[str, str]
    path: list[str]
    payload: Payload
    preload: bool
    preload_modules: tuple[str, ...]
    store: str | None  # for the trials' copies, if an outer run has one


def main() -> NoReturn:
    """The entry point of a spawned supervisor."""
    serve(*interpreter.take_standard_streams())


def serve(incoming: int, outgoing: int) -> NoReturn:
    for descriptor in (incoming, outgoing):
        os.set_inheritable(descriptor, False)
        own_descriptors.append(descriptor)
    kernel = next(interpreter.messages(incoming), None)
    if kernel is not None:
        try:
            _Supervisor(kernel, incoming, outgoing).run()
        except RuntimeError as error:  # its own threads were refused
            refuse(outgoing, error)
    os._exit(0)


def refuse(outgoing: int, error: Exception) -> None:
    """Tell a run why it gets no supervisor."""
    with suppress(OSError):
        interpreter.send(outgoing, _in_words(error))


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class _Supervisor:
    def __init__(self, kernel: KernelState, incoming: int, outgoing: int) -> None:
        self._kernel, self._incoming = kernel, incoming
        self._outbox = interpreter.Outbox(outgoing)
        self._inbox: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()
        self._wanted: list[imports.Import] = [(module, ()) for module in kernel.preload_modules]
        self._wanted += kernel.payload.imports if kernel.preload else []
        self._scratch: Path | None = None
        self._own_folders: list[str] = []
        self._has_job = self._preloading = self._quitting = False

    def run(self) -> None:
        children.adopt_orphans()
        # Slurm signals every process of a job, and the report so far still needs the supervisor's last messages.
        signal.signal(signal.SIGTERM, lambda *_: self._inbox.put(STOP) if self._has_job else self._quit())
        for target in (self._listen, self._watch_owner):
            threading.Thread(target=target, daemon=True).start()
        os.environ.clear()
        os.environ.update(self._kernel.env)
        os.chdir(self._kernel.cwd)
        sys.path[:] = self._kernel.path
        try:
            self._scratch = _make_scratch()
            self._own_folders.append(str(self._scratch))
            if self._kernel.preload:  # a library reads where its cache is as it loads
                os.makedirs(store := self._kernel.store or str(self._scratch / user_paths.STORE), exist_ok=True)
                user_paths.register(store)
                os.environ.update(downloads.cache_variables(store, os.environ), TMPDIR=str(self._scratch))
                self._own_folders.append(store)
            self._preload()
            self._outbox.put(Ready(self._scratch, os.getpid()))
            while not self._quitting:
                if isinstance(request := self._inbox.get(), bytes) and not self._quitting:
                    self._preload()
                    self._has_job = True
                    self._run_job(request)
                    self._has_job = False
        except Exception as error:
            self._outbox.put(_in_words(error))
        finally:
            self._clean_up()

    def _run_job(self, pickled_job: bytes) -> None:
        try:
            wake = partial(self._inbox.put, _WAKE)
            job = SupervisedJob(pickle.loads(pickled_job), self._kernel.payload, self._outbox, wake)
        except Exception as error:
            return self._outbox.put(Ended("lost", _in_words(error)))
        ending: Ending | None = None
        while ending is None:
            try:
                request = self._inbox.get(timeout=job.seconds_until_due)
            except queue.Empty:
                request = _WAKE
            if self._quitting:
                return
            ending = "stopped" if request == STOP else job.tend()
        job.end(ending)
        if self._kernel.preload:  # what the ranks imported late, such as transformers' lazy modules
            self._wanted += [(module, ()) for module in job.imported]

    def _preload(self) -> None:
        wanted, self._wanted = self._wanted, []
        if wanted and "torch" in sys.modules:  # without it, ranks are spawned and inherit nothing
            self._preloading = True
            if not self._quitting:
                imports.preload_harmlessly(wanted, self._kernel.payload.folder, self._own_folders)
            self._preloading = False

    def _listen(self) -> None:
        for message in interpreter.messages(self._incoming):
            if message == QUIT:
                break
            self._inbox.put(message)
        self._quit()

    def _watch_owner(self) -> None:
        """End of file is not enough: the kernel's own forked children keep its pipes open."""
        with suppress(psutil.Error):
            owner = psutil.Process(self._kernel.owner)
            while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        self._quit()

    def _quit(self) -> None:
        self._quitting = True
        if self._preloading:  # an import cannot be interrupted, so the main thread is left to it
            self._clean_up()
            os._exit(0)
        self._inbox.put(_WAKE)

    def _clean_up(self) -> None:
        children.end_all(children.family)
        children.reap_orphans()
        if self._scratch is not None:
            trial_copies.remove_tree(self._scratch)
        self._outbox.close(wait=0.2)


def _make_scratch() -> Path:
    is_short = len(tempfile.gettempdir()) <= LONGEST_SOCKET_FOLDER or not os.access("/tmp", os.W_OK)
    scratch = tempfile.mkdtemp(prefix="trainkit-", dir=None if is_short else "/tmp")
    tempfile.tempdir = None  # a job may have a TMPDIR of its own
    return Path(scratch).resolve()


class SupervisedJob:
    """One job: its ranks, their output, its limits and its end."""

    def __init__(self, job: Job, payload: Payload, outbox: interpreter.Outbox, wake: Callable[[], None]) -> None:
        self._job, self._outbox = job, outbox
        self._started = time.monotonic()
        self._deadline = self._started + (job.timeout or float("inf"))
        self._grace_ends = float("inf")
        self._seen: set[psutil.Process] = set()
        self._ranks = _start_ranks(job, payload)
        self._pids = [each.process.pid for each in self._ranks]
        has_numbers = job.ranks > 1 or (job.process_group and not job.command)
        roots = {pid: f"rank {index}" if has_numbers else "main" for index, pid in enumerate(self._pids)}
        self._guard = MemoryGuard(roots, job.memory_limit, job.sample_seconds)
        outbox.put(Started(self._pids, self._guard.limit))
        for each in self._ranks:
            each.listen(wake)

    @property
    def seconds_until_due(self) -> float:
        due = min(self._deadline, self._grace_ends, self._guard.due)
        return max(0, min(due - time.monotonic(), OUTPUT_SECONDS))

    @property
    def imported(self) -> list[str]:
        """The installed modules that ranks had to import for themselves."""
        return [module for each in self._ranks for module in each.status.imported]

    def tend(self) -> Ending | None:
        """Pass on news, and say why the job should end, if it should."""
        if not self._outbox.is_backed_up:
            self._send_output()
        if all(each.done for each in self._ranks):
            return "exited"
        if sample := self._guard.look():
            if sample.processes and (self._guard.exceeded or not self._outbox.is_backed_up):
                self._outbox.put(sample)
            if sys.platform != "linux":  # elsewhere orphans are not handed to us, so remember them
                self._seen = set(filter(children.is_alive, self._family()))
        now = time.monotonic()
        if any(each.has_failed for each in self._ranks):
            self._grace_ends = min(self._grace_ends, now + self._job.grace_seconds)
        if self._guard.exceeded:
            return "memory-limit"
        return "exited" if now >= self._grace_ends else "timeout" if now >= self._deadline else None

    def end(self, ending: Ending) -> None:
        seconds = time.monotonic() - self._started
        running = [each for each in self._ranks if not each.done]
        if running and self._job.sample_seconds is not None and ending != "memory-limit":
            sample = self._guard.sample()
            if sum(process.is_root for process in sample.processes) == len(self._ranks):
                self._outbox.put(sample)
        _ask_for_stacks(running, 0.05 if ending == "memory-limit" else DUMP_SECONDS)
        if self._job.command and running and ending != "memory-limit":
            self._let_command_leave()
        was_signalled = {None, -signal.SIGTERM} if ending == "stopped" else {None}  # by Slurm, along with trainkit
        exit_codes = [None if e in running or e.exit_code in was_signalled else e.exit_code for e in self._ranks]
        if self._can_leave_ranks_dying():
            for each in self._ranks:
                with suppress(psutil.Error):
                    each.process.kill()
            awaited = [each for each in self._ranks if each not in running]  # they have closed their output
        else:
            children.end_all(self._family)
            awaited = self._ranks
        for each in awaited:
            each.output_reader.join(0.5)  # a daemon that escaped may hold the pipe open
        self._send_output()
        exits = tuple(zip(exit_codes, (each.dump() for each in self._ranks), strict=True))
        self._outbox.put(Ended(ending, "", seconds, self._guard.limit, exits))

    def _family(self) -> set[psutil.Process]:
        return children.family(self._pids) | self._seen

    def _can_leave_ranks_dying(self) -> bool:
        """Tearing a process down takes as long as a small job. It can wait if nothing needs what they hold."""
        if any(each.status.may_hold_gpu for each in self._ranks):
            return False
        return len(self._family()) <= len(self._ranks) and self._guard.holds_little()

    def _let_command_leave(self) -> None:
        """A launcher such as torchrun removes its own temporary files if it is asked first."""
        self._seen = self._family()
        with suppress(psutil.Error):
            self._ranks[0].process.terminate()
        give_up = time.monotonic() + COMMAND_EXIT_SECONDS
        while not self._ranks[0].done and time.monotonic() < give_up:
            time.sleep(0.01)

    def _send_output(self) -> None:
        for index, each in enumerate(self._ranks):
            output, total = each.take_output()
            if output:
                self._outbox.put(Printed(index, output, total))


def _ask_for_stacks(running: list["_SupervisedRank"], patience: float) -> None:
    asked = [each for each in running if each.status.state != "starting" and rank.DUMP_SIGNAL]
    for each in asked:
        with suppress(psutil.Error):
            each.process.send_signal(rank.DUMP_SIGNAL)  # type: ignore[arg-type]
    give_up = time.monotonic() + patience
    # The main thread is dumped last, and its outermost frame is the module that started the process.
    while time.monotonic() < give_up and not all(e.done or e.dump().endswith("in <module>\n") for e in asked):
        time.sleep(0.002)


def _start_ranks(job: Job, payload: Payload) -> list["_SupervisedRank"]:
    is_ranked = job.like_torchrun or (job.process_group and not job.command)
    shared_env = (_group_variables(job.ranks) if is_ranked else {}) | job.env
    forks = (
        not job.command
        and interpreter.can_fork()
        and imports.is_clean_to_fork()
        and interpreter.start_up_settings(os.environ | job.env) == interpreter.start_up_settings(os.environ)
    )
    # Under torchrun, each of its workers runs one rank of its own.
    inherited = os.environ.get("LOCAL_RANK", "")
    ranks: list[_SupervisedRank] = []
    for index in range(job.ranks):
        own_env = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(index)) if is_ranked else {}
        local_rank = int(inherited) if job.ranks == 1 and inherited.isdigit() else index
        assignment = rank.Assignment(job, index, payload, own_env | shared_env, sys.path[:], local_rank)
        ranks.append(_SupervisedRank(assignment, forks, [pipe for each in ranks for pipe in each.pipes]))
    return ranks


def _group_variables(ranks: int) -> dict[str, str]:
    """What torchrun sets. The group meets through a private file; the port is for code that reads it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks))
    variables |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "ROLE_NAME": "default"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return variables | ON_LOOPBACK


class _SupervisedRank:
    """A child process, and the threads that listen to it."""

    def __init__(self, assignment: rank.Assignment, forks: bool, other_pipes: list[int]) -> None:
        self.status = RankStatus("starting")  # a command never tells another
        self.exit_code: int | None = None
        self.output_reader = threading.Thread(target=self._read_output, daemon=True)
        self._assignment, self._lock = assignment, threading.Lock()
        self._output, self._output_bytes = b"", 0
        (self._status_pipe, status_end), (self._output_pipe, output_end) = os.pipe(), os.pipe()
        self.pipes = [self._status_pipe, self._output_pipe]
        try:
            self._spawned = None if forks else _spawn(assignment, status_end, output_end)
            unused = [*own_descriptors, *other_pipes, *self.pipes]
            pid = self._spawned.pid if self._spawned else _fork(assignment, status_end, output_end, unused)
        finally:
            os.close(status_end)
            os.close(output_end)
        self.process = psutil.Process(pid)  # it refuses to signal an id that has been reused

    @property
    def done(self) -> bool:
        return self.status.state in ("finished", "failed") or self.exit_code is not None

    @property
    def has_failed(self) -> bool:
        """A function reports that it has finished. A command only exits."""
        return self.done and (self.exit_code != 0 if self._assignment.job.command else self.status.state != "finished")

    def listen(self, wake: Callable[[], None]) -> None:
        self.output_reader.start()
        for target in (self._read_status, self._await_exit):
            threading.Thread(target=target, args=(wake,), daemon=True).start()

    def take_output(self) -> tuple[bytes, int]:
        with self._lock:
            taken, self._output = self._output, b""
            return taken, self._output_bytes

    def dump(self) -> str:
        with suppress(OSError):
            return self._assignment.dump_file.read_text(errors="replace")
        return ""

    def _read_output(self) -> None:
        while chunk := os.read(self._output_pipe, 1 << 16):
            with self._lock:
                self._output = (self._output + chunk)[-KEPT_OUTPUT_BYTES:]
                self._output_bytes += len(chunk)
        os.close(self._output_pipe)

    def _read_status(self, wake: Callable[[], None]) -> None:
        if self._spawned and self._spawned.stdin:  # from here, since a large one waits for the rank to read it
            with suppress(OSError), self._spawned.stdin as pipe:
                interpreter.send(pipe.fileno(), self._assignment)
        for status in interpreter.messages(self._status_pipe):
            self.status = status
            wake()
        os.close(self._status_pipe)

    def _await_exit(self, wake: Callable[[], None]) -> None:
        if self._spawned:
            self.exit_code = self._spawned.wait()
        else:
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.process.pid, 0)[1])
        wake()


def _spawn(assignment: rank.Assignment, status: int, output: int) -> "subprocess.Popen[bytes]":
    """Start the job's command, or a new interpreter for `rank.main`."""
    command, env = assignment.job.command, os.environ | assignment.env
    if not command:
        return interpreter.start("rank", env=env, stdin=subprocess.PIPE, stdout=status, stderr=output)
    if sys.platform == "win32":  # the supervisor's own group is deaf to Ctrl-C, which a command must not inherit
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    nothing = subprocess.DEVNULL
    return subprocess.Popen(command, env=env, start_new_session=True, stdin=nothing, stdout=output, stderr=output)


def _fork(assignment: rank.Assignment, status: int, output: int, unused: list[int]) -> int:
    if pid := interpreter.fork():
        return pid
    try:
        os.setsid()
        children.die_with_parent(True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in (*unused, output):
            os.close(descriptor)
        rank.serve(assignment, status)
    finally:
        os._exit(1)
