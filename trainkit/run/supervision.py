"""One job in the supervisor: its ranks, their output, its deadline and its end."""

import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from trainkit.run import children, imports, interpreter, rank
from trainkit.run.memory_guard import MemoryGuard
from trainkit.run.records import (
    KEPT_OUTPUT_BYTES,
    ON_LOOPBACK,
    Ended,
    Ending,
    Job,
    JobNews,
    Printed,
    RankStatus,
    Started,
)
from trainkit.run.shipping import Payload

BACKED_UP_AT = 200


class Outbox:
    def __init__(self, descriptor: int, close: Callable[[int], None]) -> None:
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._drain, args=(descriptor, close), name="trainkit-outbox", daemon=True
        )
        self._thread.start()

    @property
    def is_backed_up(self) -> bool:
        return self._queue.qsize() > BACKED_UP_AT

    def put(self, message: object) -> None:
        self._queue.put(message)

    def close(self, wait: float = 0) -> None:
        """The descriptor closes once what is queued has gone."""
        self._queue.put(None)
        self._thread.join(wait)

    def _drain(self, descriptor: int, close: Callable[[int], None]) -> None:
        try:
            while (message := self._queue.get()) is not None:
                interpreter.send(descriptor, message)
        except OSError:
            pass  # the reader has gone, which the other direction reports
        finally:
            close(descriptor)


OUTPUT_SECONDS = 0.25
DUMP_SECONDS = 0.5
COMMAND_EXIT_SECONDS = 1.0


class _SupervisedRank:
    """A child and the threads that listen to it."""

    def __init__(self, child: children.Child, dump_file: Path) -> None:
        self.child, self.dump_file = child, dump_file
        self.status: RankStatus | None = None  # a command has none, nor has a rank that is still starting
        self.exit_code: int | None = None
        self.threads: list[threading.Thread] = []  # the first reads the output
        self._lock = threading.Lock()
        self._output, self._output_bytes = b"", 0

    @property
    def outcome(self) -> str:
        return self.status.outcome if self.status else "running"

    @property
    def done(self) -> bool:
        return self.outcome != "running" or self.exit_code is not None

    def listen(self, wake: Callable[[], None]) -> None:
        def read_status(descriptor: int) -> None:
            for self.status in interpreter.messages(descriptor):
                wake()
            children.close(descriptor)

        def read_output(descriptor: int) -> None:
            while chunk := os.read(descriptor, 1 << 16):
                with self._lock:
                    self._output = (self._output + chunk)[-KEPT_OUTPUT_BYTES:]
                    self._output_bytes += len(chunk)
            children.close(descriptor)

        def await_exit() -> None:
            self.exit_code = self.child.wait()
            wake()

        self.threads = [threading.Thread(target=read_output, args=(self.child.output,), daemon=True)]
        self.threads.append(threading.Thread(target=await_exit, daemon=True))
        if self.child.status is not None:
            self.threads.append(threading.Thread(target=read_status, args=(self.child.status,), daemon=True))
        for thread in self.threads:
            thread.start()

    def take_output(self) -> tuple[bytes, int]:
        with self._lock:
            taken, self._output = self._output, b""
            return taken, self._output_bytes

    def dump(self) -> str:
        with suppress(OSError):
            return self.dump_file.read_text(errors="replace")
        return ""


class SupervisedJob:
    def __init__(
        self, number: int, job: Job, payload: Payload, scratch: Path, outbox: Outbox, wake: Callable[[], None]
    ) -> None:
        self._number, self._job, self._outbox = number, job, outbox
        self._started = time.monotonic()
        self._deadline = self._started + (job.timeout or float("inf"))
        self._grace_ends = float("inf")
        self._seen: set[psutil.Process] = set()
        self._ranks: list[_SupervisedRank] = []
        (folder := job.folder or scratch / f"job-{number}").mkdir(exist_ok=True)
        self._start_ranks(payload, scratch, folder)
        self.pids = [each.child.process.pid for each in self._ranks]
        names = [f"rank {index}" for index in range(job.ranks)] if job.ranks > 1 or job.process_group else ["main"]
        roots = dict(zip(self.pids, ["main"] if job.command and job.ranks == 1 else names, strict=True))
        self._guard = MemoryGuard(roots, job.memory_limit, job.sample_seconds)
        self._send(Started(self.pids, self._guard.limit, folder))
        for each in self._ranks:
            each.listen(wake)

    @property
    def due(self) -> float:
        return min(self._deadline, self._grace_ends, self._guard.due, time.monotonic() + OUTPUT_SECONDS)

    @property
    def imported(self) -> list[str]:
        """The installed modules that ranks had to import for themselves."""
        return [module for each in self._ranks if each.status for module in each.status.imported]

    def tend(self) -> Ending | None:
        """Pass on news, and say why the job should end, if it should."""
        if not self._outbox.is_backed_up:
            self._send_output()
        if all(each.done for each in self._ranks):
            return "exited"
        if sample := self._guard.look():
            if sample.processes and (self._guard.exceeded or not self._outbox.is_backed_up):
                self._send(sample)
            if sys.platform != "linux":  # elsewhere orphans are not handed to us, so remember them
                self._seen = {process for process in self._seen if process.is_running()} | children.family(self.pids)
        now = time.monotonic()
        if any(each.done and each.outcome != "finished" for each in self._ranks):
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
                self._send(sample)
        self._ask_for_stacks(running, 0.05 if ending == "memory-limit" else DUMP_SECONDS)
        if self._job.command and running and ending != "memory-limit":
            self._let_command_leave()
        was_signalled = {None, -signal.SIGTERM} if ending == "stopped" else {None}  # by Slurm, along with trainkit
        exit_codes = [None if e in running or e.exit_code in was_signalled else e.exit_code for e in self._ranks]
        if self._can_leave_ranks_dying():
            for each in self._ranks:
                with suppress(psutil.Error):
                    each.child.process.kill()
            listeners = [each.threads[0] for each in self._ranks]
        else:
            children.end_all(lambda: children.family(self.pids) | self._seen)
            listeners = [thread for each in self._ranks for thread in each.threads]
        for thread in listeners:
            thread.join(0.5)  # a daemon that escaped may hold a pipe open
        self._send_output()
        exits = tuple(zip(exit_codes, (each.dump() for each in self._ranks), strict=True))
        self._send(Ended(ending, "", seconds, self._guard.limit, exits))

    def _can_leave_ranks_dying(self) -> bool:
        """Tearing a process down takes as long as a small job. It can wait if nothing needs what they hold."""
        if not all(each.status and each.outcome != "running" and not each.status.uses_cuda for each in self._ranks):
            return False
        return len(children.family(self.pids) | self._seen) <= len(self._ranks) and self._guard.holds_little()

    def _start_ranks(self, payload: Payload, scratch: Path, folder: Path) -> None:
        job = self._job
        ranked = job.like_torchrun or (job.process_group and not job.command)
        shared_env = (_group_variables(job.ranks) if ranked else {}) | job.env
        forks = (
            not job.command
            and interpreter.can_fork()
            and _is_clean_to_fork()
            and interpreter.start_up_settings(os.environ | job.env) == interpreter.start_up_settings(os.environ)
        )
        start = children.fork_rank if forks else children.spawn_rank
        with children.descriptor_lock:
            for index in range(job.ranks):
                own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(index)) if ranked else {}
                local_rank = _inherited_local_rank() if job.ranks == 1 else index
                assignment = rank.Assignment(
                    job, index, payload, scratch, folder, own | shared_env, sys.path[:], local_rank
                )
                child = children.spawn_command(job.command, assignment.env) if job.command else start(assignment)
                self._ranks.append(_SupervisedRank(child, assignment.dump_file))

    def _ask_for_stacks(self, running: list[_SupervisedRank], patience: float) -> None:
        asked = [each for each in running if each.status and rank.DUMP_SIGNAL]
        for each in asked:
            with suppress(psutil.Error):
                each.child.process.send_signal(rank.DUMP_SIGNAL)  # type: ignore[arg-type]
        give_up = time.monotonic() + patience
        # The main thread is dumped last, and its outermost frame is the module that started the process.
        while time.monotonic() < give_up and not all(e.done or e.dump().endswith("in <module>\n") for e in asked):
            time.sleep(0.002)

    def _let_command_leave(self) -> None:
        """A launcher such as torchrun removes its own temporary files if it is asked first."""
        with suppress(psutil.Error):
            self._seen |= children.family(self.pids)
            self._ranks[0].child.process.terminate()
        give_up = time.monotonic() + COMMAND_EXIT_SECONDS
        while not self._ranks[0].done and time.monotonic() < give_up:
            time.sleep(0.01)

    def _send_output(self) -> None:
        for index, each in enumerate(self._ranks):
            output, total = each.take_output()
            if output:
                self._send(Printed(index, output, total))

    def _send(self, news: JobNews) -> None:
        self._outbox.put(("job", self._number, news))


def _is_clean_to_fork() -> bool:
    """Forking is pointless without torch loaded, and fatal once a preloaded library has started CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or torch.cuda.is_initialized() or imports.stopped_libraries:
        return False
    if not hasattr(torch._C, "_cuda_isInBadFork") or not imports.preloaded_libraries:
        return True
    # Where NVML cannot count the GPUs, as under MIG, `is_available` starts the driver. Only a child can tell.
    if (pid := interpreter.fork()) == 0:
        os._exit(torch._C._cuda_isInBadFork())
    return os.waitpid(pid, 0)[1] == 0


def _inherited_local_rank() -> int:
    """Under torchrun, each of its workers runs one rank of its own."""
    number = os.environ.get("LOCAL_RANK", "")
    return int(number) if number.isdigit() else 0


def _group_variables(ranks: int) -> dict[str, str]:
    """What torchrun sets. The group meets through a private file; the port is for code that reads it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks))
    variables |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "ROLE_NAME": "default"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return variables | ON_LOOPBACK
