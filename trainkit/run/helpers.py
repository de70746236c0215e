"""Two small processes that run beside a real job. The job depends on neither, and both end when trainkit does."""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any


def _signals(*names: str) -> tuple[int, ...]:
    return tuple(int(getattr(signal, name)) for name in names if hasattr(signal, name))


ENDING_SIGNALS = _signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
JOB_SIGNALS = ENDING_SIGNALS + _signals("SIGUSR1", "SIGUSR2")  # Slurm warns with these that time is short

# It tries again because the job may create a journal while the folder is being removed.
_CLEANER = "import sys; sys.stdin.read(); import shutil; [shutil.rmtree(sys.argv[1], True) for _ in range(3)]"
_WITNESS = f"""import json, signal, sys, time
seen = {{}}
for number in {JOB_SIGNALS}:
    if signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, lambda number, _: seen.update({{number: time.time()}}))
signal.pthread_sigmask(signal.SIG_SETMASK, [])
for _ in sys.stdin:
    print(json.dumps(list(seen.items())), flush=True)"""


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder that is removed even if this process, or its whole group, is killed."""
    folder = tempfile.mkdtemp(prefix="trainkit-")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(_helper(_CLEANER, [folder], start_new_session=True))
        yield Path(folder)


class SignalWitness(ExitStack):
    """Tells whether a signal was sent to more processes than trainkit, and so has reached the job already.

    A terminal and `timeout` signal the process group, and Slurm signals every process. `kill PID` and `docker stop`
    signal trainkit alone. The receiver cannot tell these apart, but a second process in the group can. It has the
    job's words as its arguments, as trainkit does, so that `pkill -f train.py` matches it too.
    """

    def __init__(self, command: Sequence[str], shares_terminal: bool) -> None:
        super().__init__()
        is_needed = shares_terminal and sys.platform != "win32"
        self._process = self.enter_context(_helper(_WITNESS, command)) if is_needed else None

    def last_seen(self) -> dict[int, float]:
        """When each signal last came, by `time.time`."""
        with suppress(OSError, ValueError):  # it was killed
            if self._process and self._process.stdin and self._process.stdout:
                self._process.send_signal(signal.SIGCONT)  # after Ctrl-Z, someone may have resumed only trainkit
                self._process.stdin.write(b"\n")
                return dict(json.loads(self._process.stdout.readline()))
        return {}


@contextmanager
def _helper(code: str, arguments: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """It starts with the job's signals blocked, so that none of them can end it."""
    with ExitStack() as masked:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
            masked.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([sys.executable, "-I", "-S", "-c", code, *arguments], bufsize=0, **options)
    with process:
        try:
            yield process
        finally:
            process.kill()
