"""How a run gets its supervisor, and talks to it.

On Linux, a warm server imports torch once, runs no tensor operation, and forks a supervisor for each run.
Elsewhere, and for a run that needs no torch, the supervisor is a new interpreter.
"""

import atexit
import gc
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil

from trainkit.run import children, imports, interpreter, supervisor, trial_copies
from trainkit.run.records import THREAD_REFUSED, Ended, JobNews, Ready, Started

CLOSING_SECONDS = 15.0
LONGEST_REQUEST = 4096
_CLOSED = b"-"


class SupervisorLink:
    """The kernel's end of the pipes to one supervisor."""

    def __init__(self, kernel: supervisor.KernelState, warm: bool, modules: Sequence[str], afresh: bool) -> None:
        """The server keeps `modules` loaded for later runs. With `afresh`, a new server is started."""
        self.scratch: Path | None = None  # the run's folder, for as long as the supervisor is ready
        self._process: psutil.Process | None = None
        self._news: queue.SimpleQueue[Ready | JobNews] = queue.SimpleQueue()
        self._loss: Ended | None = None
        outgoing, incoming = _open_pipes(kernel.env, warm, modules, afresh)
        self._outbox = interpreter.Outbox(outgoing)
        self._listener = threading.Thread(target=self._listen, args=(incoming,), name="trainkit-listener", daemon=True)
        self._listener.start()
        self.send(kernel)

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def receive(self, within: float) -> Ready | JobNews | None:
        """The next message, if one comes in time. Once the supervisor has gone, every job ends as "lost"."""
        loss = self._loss
        try:
            return self._news.get(timeout=0 if loss else within)
        except queue.Empty:
            return loss

    def stop_job(self) -> None:
        with suppress(psutil.Error):
            if self._process and self._process.status() == psutil.STATUS_STOPPED:
                self._process.resume()
        self.send(supervisor.STOP)

    def close(self, wait: bool) -> None:
        """Let the supervisor go. With `wait`, return only once its processes and files are gone."""
        self.send(supervisor.QUIT)
        self._outbox.close()
        if wait and self._process:
            self._listener.join(CLOSING_SECONDS)

    def _listen(self, incoming: int) -> None:
        problem = "trainkit's supervising process ended unexpectedly"
        ranks: set[psutil.Process] = set()
        try:
            for message in interpreter.messages(incoming):
                if isinstance(message, str):  # why it cannot go on
                    problem = message
                    continue
                if isinstance(message, Ready):
                    self.scratch = message.scratch
                    with suppress(psutil.Error):
                        self._process = psutil.Process(message.pid)
                elif isinstance(message, Started | Ended):
                    ranks = children.with_ids(message.pids) if isinstance(message, Started) else set()
                self._news.put(message)
            # The supervisor has done this itself, unless it was killed.
            children.end_all(partial(children.left_behind, ranks))
            if self.scratch:
                trial_copies.remove_tree(self.scratch)
        finally:
            os.close(incoming)
            self.scratch, self._loss = None, Ended("lost", problem)
            self._news.put(self._loss)


def _open_pipes(env: Mapping[str, str], warm: bool, modules: Sequence[str], afresh: bool) -> tuple[int, int]:
    """Descriptors to write to a new supervisor and to read from it."""
    supervisor_reads, we_write = os.pipe()
    we_read, supervisor_writes = os.pipe()
    try:
        if warm and interpreter.can_fork():
            _request_fork(env, modules, [supervisor_reads, supervisor_writes], afresh)
        else:
            streams = {"stdin": supervisor_reads, "stdout": supervisor_writes, "stderr": subprocess.DEVNULL}
            _reap_later(interpreter.start("supervisor", env=env, **streams))
    except OSError:
        os.close(we_write)
        os.close(we_read)
        raise
    finally:
        os.close(supervisor_reads)
        os.close(supervisor_writes)
    return we_write, we_read


class _Server:
    """The warm server, as the kernel sees it."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.settings = interpreter.start_up_settings(env)
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            arguments = str(os.getpid()), str(theirs.fileno())
            self.process = interpreter.start("server", *arguments, pass_fds=[theirs.fileno()], env=env, **streams)

    def suits(self, env: Mapping[str, str]) -> bool:
        return self.process.poll() is None and self.settings == interpreter.start_up_settings(env)

    def retire(self) -> None:
        """It serves the requests that it already has, and leaves. Its supervisors carry on."""
        with suppress(OSError):
            self.requests.shutdown(socket.SHUT_WR)
        self.process.send_signal(signal.SIGCONT)
        self.requests.close()
        _reap_later(self.process)


_servers: dict[int, _Server] = {}  # by the kernel's process id, since a forked child must not use its parent's
_lock = threading.Lock()


def _request_fork(env: Mapping[str, str], modules: Sequence[str], descriptors: list[int], afresh: bool) -> None:
    with _lock:
        server = _servers.get(os.getpid())
        if server and not afresh and server.suits(env):
            os.killpg(server.process.pid, signal.SIGCONT)  # it may have been stopped, or its spare supervisor
        elif server:
            _servers.pop(os.getpid()).retire()
        if os.getpid() not in _servers:
            _servers[os.getpid()] = _Server(env)
        with suppress(ConnectionError):  # it has just died: the caller finds that no supervisor answers
            socket.send_fds(_servers[os.getpid()].requests, [" ".join(["", *modules, ""]).encode()], descriptors)


def _reap_later(process: "subprocess.Popen[bytes]") -> None:
    threading.Thread(target=process.wait, name="trainkit-reaper", daemon=True).start()


@atexit.register
def _end_server() -> None:
    if server := _servers.get(os.getpid()):
        server.process.kill()
        server.process.wait()
        server.requests.close()


def main() -> None:
    """The entry point of the warm server."""
    owner, requests = int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    try:
        threading.Thread(target=_leave_with, args=(owner,), daemon=True).start()
        _warm_up()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors are reaped without being waited for
        while _hand_out_supervisor(requests):
            pass
    except (OSError, RuntimeError, KeyboardInterrupt) as error:  # the last is how OpenBLAS takes a refused thread
        for outgoing in socket.recv_fds(requests, LONGEST_REQUEST, 2)[1][1:]:
            supervisor.refuse(outgoing, error if isinstance(error, Exception) else RuntimeError(THREAD_REFUSED))
    os._exit(0)


def _hand_out_supervisor(requests: socket.socket) -> bool:
    """Fork a supervisor ahead of need, and wait until a run has taken it. False once no more runs will come.

    A request names trainkit's modules that the run needs, so that the next run of that tool finds them loaded.
    """
    news, news_end = os.pipe()
    server = os.getpid()
    if interpreter.fork() == 0:
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            children.die_with_parent(True)
            request, descriptors, *_ = (
                socket.recv_fds(requests, LONGEST_REQUEST, 2) if os.getppid() == server else (b"", [])
            )
            children.die_with_parent(False)  # from here on it has cleaning up to do
            os.write(news_end, request or _CLOSED)
            os.close(news)
            requests.close()
            supervisor.own_descriptors.append(news_end)
            if descriptors:
                supervisor.serve(*descriptors)
        finally:
            os._exit(1)
    os.close(news_end)
    request = os.read(news, LONGEST_REQUEST)
    if request != _CLOSED:
        # Work now would slow the run and shift its share of memory, so wait until it ends or another one asks.
        select.select([requests.fileno(), news], [], [])
        imports.preload_before_fork([(module, ()) for module in request.decode().split()], None)
    os.close(news)
    return request != _CLOSED


def _warm_up() -> None:
    gc.disable()
    temporary_files = set(os.listdir(tempfile.gettempdir()))
    # DDP and the optimizers import torch._dynamo on first use, which would cost each rank a second.
    for module in ("torch", "torch.distributed", "torch._dynamo", "torch.utils.checkpoint", "numpy.random"):
        with suppress(Exception):  # a rank meets the same error and reports it
            import_module(module)
    imports.preload([("trainkit.run.devices", ())], None)
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
    if os.path.dirname(cache) == tempfile.gettempdir() and os.path.basename(cache) not in temporary_files:
        with suppress(OSError):
            os.rmdir(cache)  # that import made it; torch makes it again if it ever compiles
    tempfile.tempdir = None
    gc.freeze()  # a collection in a child would otherwise copy every page that holds an object
    gc.enable()


def _leave_with(owner: int) -> None:
    """End of file is not enough: the kernel's own forked children keep its sockets open."""
    while os.getppid() == owner:
        time.sleep(0.2)
    os._exit(0)
