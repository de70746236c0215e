"""Getting a keeper for a run: forked by the warm server, or else a fresh interpreter."""

import atexit
import os
import socket
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress

from trainkit.runner import interpreter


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

    def retire(self) -> None:
        """It serves the requests that it already has, and leaves. Its keepers carry on."""
        if self.owner == os.getpid():
            with suppress(OSError):
                self.requests.shutdown(socket.SHUT_WR)
            _reap_later(self.process)
        self.requests.close()


_server: _Server | None = None
_lock = threading.Lock()


def open_keeper(env: Mapping[str, str], warm: bool, modules: list[str], inherited: int | None) -> tuple[int, int]:
    """Descriptors to write to the keeper and to read from it.

    The server keeps `modules` loaded for later runs. The keeper gets the descriptor `inherited` under the same number.
    """
    keeper_reads, we_write = os.pipe()
    we_read, keeper_writes = os.pipe()
    try:
        if warm and inherited is None and interpreter.can_fork():
            _request_fork(env, modules, [keeper_reads, keeper_writes])
        else:
            streams = {"stdin": keeper_reads, "stdout": keeper_writes, "stderr": subprocess.DEVNULL}
            kept = () if inherited is None else (inherited,)
            _reap_later(interpreter.start("keeper", env=env, pass_fds=kept, **streams))
    except OSError:
        os.close(we_write)
        os.close(we_read)
        raise
    finally:
        os.close(keeper_reads)
        os.close(keeper_writes)
    return we_write, we_read


def _request_fork(env: Mapping[str, str], modules: list[str], descriptors: list[int]) -> None:
    global _server
    with _lock:
        if _server is None or not _server.suits(env):
            if _server is not None:
                _server.retire()
            _server = _Server(env)
        socket.send_fds(_server.requests, [" ".join(["", *modules, ""]).encode()], descriptors)


def _reap_later(process: "subprocess.Popen[bytes]") -> None:
    threading.Thread(target=process.wait, name="trainkit-reaper", daemon=True).start()


@atexit.register
def _end_server() -> None:
    if _server is not None and _server.owner == os.getpid():
        _server.process.kill()
        _server.process.wait()
        _server.requests.close()
