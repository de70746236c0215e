"""Starts a new Python for one of trainkit's own processes, and exchanges pickled messages with it.

The messages use plain descriptors. multiprocessing's Connection cannot wrap a child's standard streams on Windows,
and buffered files hold locks that a fork would inherit.
"""

import os
import pickle
import queue
import struct
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

# Read once, when Python, the C library or torch starts. Setting them in a forked child has no effect.
_START_UP_PREFIXES = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "TORCH", "PYTORCH_", "GLOG_", "THP_", "NPY_"),
)
_READ_LATER = (
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_CREATE_NEW_PROCESS_GROUP = 0x200  # `subprocess` names it only on Windows


def start_up_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Of the allocator's options, only `backend:cudaMallocAsync` and its like are read when torch is imported."""
    ours = {name: value for name, value in env.items() if name.startswith(_START_UP_PREFIXES)}
    return {name: value for name, value in ours.items() if name not in _READ_LATER or "backend:" in value}


def can_fork() -> bool:
    """macOS has fork, but its system libraries crash after one."""
    return sys.platform == "linux" and os.environ.get("TRAINKIT_START") != "spawn"


def fork() -> int:
    with warnings.catch_warnings():
        # Python warns of any fork beside a thread. Ours wait on pipes, and hold no lock that the child uses.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def importing_trainkit() -> str:
    """A line of Python that imports this very trainkit, also where there are two."""
    return f"import sys; sys.path.insert(0, {_HOME!r}); import trainkit; del sys.path[0]"


def start(module: str, *args: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Call `main()` of a runner module in a new session, out of reach of the signals that Jupyter sends."""
    # Without the working directory, a user's `random.py` cannot shadow what torch imports.
    path = [entry for entry in sys.path if isinstance(entry, str) and entry not in ("", os.getcwd())]
    set_path = f"import sys; sys.path[:] = {[*path, _HOME]!r}"
    code = f"{set_path}; {importing_trainkit()}; from trainkit.run.{module} import main; main()"
    executable = sys.executable
    if sys.platform == "win32":
        # A venv's python.exe only launches the real one, and would be measured in its place.
        executable = getattr(sys, "_base_executable", executable)
        options["env"] = {**options["env"], "__PYVENV_LAUNCHER__": sys.executable}
        options["creationflags"] = _CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen([executable, "-c", code, *args], start_new_session=True, bufsize=0, **options)


_LENGTH = struct.Struct("!Q")
_BACKED_UP_AT = 200


def send(descriptor: int, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    for part in (_LENGTH.pack(len(data)), data):
        rest = memoryview(part)
        while rest:
            rest = rest[os.write(descriptor, rest[: 1 << 24]) :]


class Outbox:
    """Sends messages from a thread, so that a slow reader holds up nothing else."""

    def __init__(self, descriptor: int) -> None:
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drain, args=(descriptor,), name="trainkit-outbox", daemon=True)
        self._thread.start()

    @property
    def is_backed_up(self) -> bool:
        return self._queue.qsize() > _BACKED_UP_AT

    def put(self, message: object) -> None:
        self._queue.put(message)

    def close(self, wait: float = 0) -> None:
        """The descriptor closes once what is queued has gone."""
        self._queue.put(None)
        self._thread.join(wait)

    def _drain(self, descriptor: int) -> None:
        with suppress(OSError):  # the reader has gone, which the other direction reports
            while (message := self._queue.get()) is not None:
                send(descriptor, message)
        os.close(descriptor)


def messages(descriptor: int) -> Iterator[Any]:
    """Each whole message, until the other end closes."""
    while (header := _read(descriptor, _LENGTH.size)) and (data := _read(descriptor, *_LENGTH.unpack(header))):
        yield pickle.loads(data)


def _read(descriptor: int, size: int) -> bytearray | None:
    data = bytearray()
    while len(data) < size:
        chunk = os.read(descriptor, min(size - len(data), 1 << 20))
        if not chunk:
            return None
        data += chunk
    return data


def take_standard_streams() -> tuple[int, int]:
    """Keep stdin and stdout for messages alone. Whatever is printed goes to stderr from here on."""
    incoming, outgoing = os.dup(0), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    return incoming, outgoing
