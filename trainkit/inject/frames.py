"""Stacks and exceptions as plain records that keep a cell's own name and lines."""

import glob
import linecache
import os
import re
import site
import sys
import sysconfig
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import FrameType

from trainkit.errors import BadInput

SOURCE_MODULE = "trainkit_source"  # not "__main__", so that a script's guarded training loop stays idle
LONGEST_TEXT = 40_000
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LESSONS = os.path.join(_PACKAGE, "lessons", "")
# Found now, since finding them imports modules, and in a rank each import asks whose file it is.
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (*map(sysconfig.get_path, ("stdlib", "purelib", "scripts")), site.getusersitepackages())
)
# Paths are judged by their shape too, since those in a log or a snapshot come from another machine.
# Cython's frames have only a relative path, such as h5py/h5f.pyx, and torch.compile writes code of its own.
_INSTALLED = re.compile(
    r"(?:site|dist)-packages/|/(?:bin|Scripts)/(?:torchrun|accelerate|deepspeed|jupyter)\b|\.(?:pyx|pxi|pxd)$"
    r"|/torchinductor_"
)
# site-packages/torch/storage.py, or a checkout's torch/nn/modules/linear.py and torch/_tensor.py; not ~/torch/train.py
_TORCH = re.compile(
    r"(?:-packages|pytorch)/torch/|(?:^|/)torch/(?:_[a-z]|(?:functional|overrides|serialization|storage)\.py"
    r"|(?:amp|autograd|cuda|distributed|distributions|fx|jit|multiprocessing|nn|optim|utils/data)/"
    r"|utils/(?:_|checkpoint\.py))"
)
_PYTHON = re.compile(r"/lib(?:64)?/python[\d.]+t?/|^<?frozen |(?:^|/)runpy\.py")  # /usr/lib/python3.12/copy.py
_WINDOWS_PYTHON = re.compile(r"^[a-z]:.*/lib/(\w+)", re.IGNORECASE)  # C:/env/Lib/copy.py; not C:/proj/lib/model.py
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|remote process exited|NCCL communicator was aborted"
    r"|gloo/transport.{0,200}(Broken pipe|Read error|Socket (unexpectedly )?closed|Connection refused)"
)
_labels: dict[str, str] = {}


@dataclass(frozen=True)
class Frame:
    file: str  # a path, or "Cell In[3]"
    line: int
    function: str
    code: str
    is_user: bool


@dataclass(frozen=True)
class Crash:
    """An exception that ended a rank."""

    type: str
    message: str
    frames: list[Frame]  # outermost first, without the runner's own
    traceback: str  # as Python prints it, chained exceptions included
    time: float
    bad_input: bool = False  # it was a BadInput: the user's arguments are at fault, not their training

    @property
    def is_echo(self) -> bool:
        """Whether this is a launcher repeating that a rank has failed."""
        return self.type in ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")

    @property
    def lost_peer(self) -> bool:
        """Whether this is what a rank says when another has gone: a consequence, and not the cause."""
        return self.type.startswith(("RuntimeError", "Dist")) and _LOST_PEER.search(self.message) is not None


def remember_source(filename: str, label: str, lines: list[str]) -> None:
    """Make code that has no file here readable to tracebacks and `inspect`."""
    _labels[filename] = label
    site_at.cache_clear()
    lines = [line if line.endswith("\n") else line + "\n" for line in lines]
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def label_of(filename: str) -> str:
    """`Cell In[3]` for a cell, whose real file name is a hash, and otherwise the name itself."""
    shell = sys.modules["IPython"].get_ipython() if hasattr(sys.modules.get("IPython"), "get_ipython") else None
    # IPython 7 keeps no record of a cell's number.
    if shell is not None and (name := getattr(shell.compile, "format_code_name", lambda _: None)(filename)):
        return " ".join(name)
    return _labels.get(filename, filename)


@cache
def is_user_file(filename: str) -> bool:
    """False for the standard library, installed packages and trainkit, whose lesson code counts as the user's."""
    if filename.startswith(_LESSONS):
        return True
    if filename.startswith(("<eval_with_key", "<__array_function__", "<@beartype", _PACKAGE)) or filename == "<string>":
        return False
    is_installed = filename.startswith(_LIBRARIES) or _INSTALLED.search(filename.replace("\\", "/"))
    return not (is_installed or is_torch_or_python(filename) or filename.startswith(_pip_targets()))


@cache
def _pip_targets() -> tuple[str, ...]:
    """The packages that `pip install --target` has put into a folder on `PYTHONPATH`."""
    folders = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    found = set()
    for folder in folders:
        for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
            with suppress(OSError), open(record, errors="replace") as lines:
                found |= {
                    os.path.join(folder, top[0].replace("/", os.sep))
                    for line in lines
                    if (top := re.match(r"\w+(/|\.py)", line))
                }
    return tuple(found)


@cache
def is_model_code(filename: str) -> bool:
    """The user's code, or a model library's."""
    return is_user_file(filename) or not (filename.startswith(("<", _PACKAGE)) or is_torch_or_python(filename))


def is_torch_or_python(filename: str) -> bool:
    """Whether a file of this machine or another is torch's or the standard library's, and so no model's code."""
    path = filename.replace("\\", "/")
    on_windows = _WINDOWS_PYTHON.search(path)
    is_python = _PYTHON.search(path) or (on_windows and on_windows[1] in sys.stdlib_module_names)
    return bool(_TORCH.search(path) or (is_python and not _INSTALLED.search(path)))


def frame_at(filename: str, line: int, function: str = "") -> Frame:
    return Frame(label_of(filename), line, function, linecache.getline(filename, line).strip(), is_user_file(filename))


site_at = cache(frame_at)  # for lines that are asked about at every step


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames from `frame`, or from the caller, outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename)


def user_stack() -> Iterator[FrameType]:
    return filter(is_users, stack())


def site_of(frame: FrameType) -> Frame:
    return site_at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def user_site() -> Frame | None:
    """The user's innermost line that is running."""
    return next(map(site_of, user_stack()), None)


def user_frames() -> list[Frame]:
    return [site_of(frame) for frame in user_stack()]


def model_frames() -> list[Frame]:
    """The user's lines that are running. An installed command has none, and gets those of its library."""
    return user_frames() or [site_of(frame) for frame in stack() if is_model_code(frame.f_code.co_filename)]


def crash_from(error: BaseException) -> Crash:
    failed_at, caught = time.time(), error.__context__
    if (
        isinstance(error, SystemExit)
        and error.code
        and isinstance(caught, Exception)
        and type(caught).__module__ != "argparse"
    ):
        error = caught  # Hydra, for example, prints the job's exception and exits
    trace = error.__traceback__
    while trace and is_trainkit(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    trace = trace or error.__traceback__  # nothing but our own frames: then they are the evidence
    frames = [frame_at(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_tb(trace)]
    summary = traceback.TracebackException(type(error), error, trace)
    summary.stack[:-1] = [entry for entry in summary.stack[:-1] if not is_trainkit(entry.filename)]  # our patches
    text = "".join(summary.format())
    for filename, label in _labels.items():
        text = text.replace(f'File "{filename}"', f'File "{label}"')
    try:
        message = str(error)
    except Exception:
        message = "(the exception's __str__ failed)"
    name = type(error).__name__
    return Crash(name, _shorten(message), frames[-200:], _shorten(text), failed_at, isinstance(error, BadInput))


def parse_dump(dump: str) -> list[Frame]:
    """The stack in faulthandler's text, outermost first: the crashing thread's, or else the main thread's."""
    threads = re.split(r"^(?=(?:Current thread|Thread) 0x)", dump, flags=re.MULTILINE)
    crashed = [text for text in threads if text.startswith("Current") and "Fatal Python error" in dump]
    for text in (*crashed, threads[-1]):
        found = [(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(text)]
        while found and (is_trainkit(found[-1][0]) or found[-1][0] == "<string>"):
            found.pop()
        if found:
            return [frame_at(_unescape(file), line, _unescape(function)) for file, line, function in reversed(found)]
    return []


def _unescape(text: str) -> str:
    """faulthandler writes ASCII only."""
    if os.path.exists(text):
        return text
    return re.sub(r"\\(x[\da-f]{2}|u[\da-f]{4}|U[\da-f]{8})", lambda match: chr(int(match[1][1:], 16)), text)


def is_trainkit(filename: str) -> bool:
    return filename.startswith(_PACKAGE) and not filename.startswith(_LESSONS)


def _shorten(text: str) -> str:
    half = LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]}\n[…]\n{text[-half:]}"
