"""Getting a supervisor for a run: forked by the warm server, or else a fresh interpreter."""

import atexit
import os
import socket
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress

import psutil

from trainkit.run import host_meter, interpreter


class _Server:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.settings = interpreter.start_up_settings(env)
        self.owner = os.getpid()
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = interpreter.start(
                "server",
                str(self.owner),
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def suits(self, env: Mapping[str, str]) -> bool:
        alive = self.owner == os.getpid() and self.process.poll() is None
        return alive and self.settings == interpreter.start_up_settings(env)

    def resume(self) -> None:
        """If it, or the supervisor that it has ready, has been stopped."""
        with suppress(psutil.Error):
            if self.owner == os.getpid() and self.process.poll() is None:
                for pid in (
                    self.process.pid,
                    *(pid for pid, parent in host_meter.walk([self.process.pid]) if parent == self.process.pid),
                ):
                    if (process := psutil.Process(pid)).status() == psutil.STATUS_STOPPED:
                        process.resume()

    def retire(self) -> None:
        """It serves the requests that it already has, and leaves. Its supervisors carry on."""
        if self.owner == os.getpid():
            with suppress(OSError):
                self.requests.shutdown(socket.SHUT_WR)
            _reap_later(self.process)
        self.requests.close()


_server: _Server | None = None
_lock = threading.Lock()


def open_supervisor(env: Mapping[str, str], warm: bool, modules: list[str], afresh: bool) -> tuple[int, int]:
    """Descriptors to write to the supervisor and to read from it.

    The server keeps `modules` loaded for later runs. With `afresh`, the server is not trusted, and a new one
    is started.
    """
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


def _request_fork(env: Mapping[str, str], modules: list[str], descriptors: list[int], afresh: bool) -> None:
    global _server
    with _lock:
        if _server is not None:
            _server.resume()
        if _server is None or afresh or not _server.suits(env):
            if _server is not None:
                _server.retire()
            _server = _Server(env)
        with suppress(ConnectionError):  # it has just died: the caller finds that no supervisor answers
            socket.send_fds(_server.requests, [" ".join(["", *modules, ""]).encode()], descriptors)


def _reap_later(process: "subprocess.Popen[bytes]") -> None:
    threading.Thread(target=process.wait, name="trainkit-reaper", daemon=True).start()


@atexit.register
def _end_server() -> None:
    if _server is not None and _server.owner == os.getpid():
        _server.process.kill()
        _server.process.wait()
        _server.requests.close()
