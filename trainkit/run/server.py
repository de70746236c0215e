"""The warm server. It imports torch once, runs no tensor operation, and forks a supervisor for each run."""

import gc
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib import import_module

from trainkit.run import children, imports, interpreter, supervisor
from trainkit.run.records import THREAD_REFUSED

LONGEST_REQUEST = 4096
_CLOSED = b"-"


def main() -> None:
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
            children.supervisor_descriptors.add(news_end)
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
