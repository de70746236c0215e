"""The supervisor: one process per run, parent of all its ranks. It outlives the kernel just long enough to clean up."""

import os
import pickle
import queue
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil

from trainkit.inject import user_paths
from trainkit.inject.sandbox import downloads
from trainkit.run import children, imports, interpreter, trial_copies
from trainkit.run.records import Ended
from trainkit.run.shipping import Payload
from trainkit.run.supervision import Outbox, SupervisedJob

LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path must fit in about 100 bytes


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
        children.supervisor_descriptors.add(descriptor)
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
        interpreter.send(outgoing, ("failed", f"{type(error).__name__}: {error}"))


class _Supervisor:
    def __init__(self, kernel: KernelState, incoming: int, outgoing: int) -> None:
        self._kernel, self._incoming = kernel, incoming
        self._outbox = Outbox(outgoing, children.close)
        self._inbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._jobs: dict[int, SupervisedJob] = {}
        self._wanted: list[imports.Import] = [(module, ()) for module in kernel.preload_modules]
        self._wanted += kernel.payload.imports if kernel.preload else []
        self._scratch: Path | None = None
        self._own_folders: list[str] = []
        self._preloading = self._quitting = False

    def run(self) -> None:
        children.adopt_orphans()
        signal.signal(signal.SIGTERM, lambda *_: self._terminated())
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
            self._outbox.put(("ready", str(self._scratch), os.getpid()))
            self._supervise(self._scratch)
        except Exception as error:
            self._outbox.put(("failed", f"{type(error).__name__}: {error}"))
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        children.end_all(children.family)
        children.reap_orphans()
        if self._scratch is not None:
            trial_copies.remove_tree(self._scratch)
        self._outbox.put(("closed",))  # sooner than end of file, which waits for this process to be torn down
        self._outbox.close(wait=0.2)

    def _preload(self) -> None:
        wanted, self._wanted = self._wanted, []
        if wanted and "torch" in sys.modules:  # without it, ranks are spawned and inherit nothing
            self._preloading = True
            if not self._quitting:
                imports.preload_harmlessly(wanted, self._kernel.payload.folder, self._own_folders)
            self._preloading = False

    def _supervise(self, scratch: Path) -> None:
        while self._jobs or not self._quitting:
            due = min((job.due for job in self._jobs.values()), default=None)
            try:
                kind, *details = self._inbox.get(timeout=None if due is None else max(0, due - time.monotonic()))
            except queue.Empty:
                kind, details = "wake", []
            if self._quitting:  # ahead of what is queued: a run that was stopped while torch loaded starts nothing
                return
            if kind == "start":
                self._start(scratch, *details)
            for number, job in list(self._jobs.items()):
                is_stopped = kind == "terminated" or (kind == "stop" and details[0] == number)
                if ending := "stopped" if is_stopped else job.tend():
                    self._jobs.pop(number).end(ending)
                    if self._kernel.preload:  # what the ranks imported late, such as transformers' lazy modules
                        self._wanted += [(module, ()) for module in job.imported]

    def _start(self, scratch: Path, number: int, pickled_job: bytes) -> None:
        if not self._jobs:  # a running job must not go untended
            self._preload()
        try:
            job = pickle.loads(pickled_job)
            wake = partial(self._inbox.put, ("wake",))
            self._jobs[number] = SupervisedJob(number, job, self._kernel.payload, scratch, self._outbox, wake)
        except Exception as error:
            self._outbox.put(("job", number, Ended("lost", f"{type(error).__name__}: {error}")))

    def _listen(self) -> None:
        for message in interpreter.messages(self._incoming):
            if message[0] == "quit":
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

    def _terminated(self) -> None:
        """Slurm signals every process of a job, and the report so far still needs the supervisor's last messages."""
        if self._jobs:
            self._inbox.put(("terminated",))
        else:
            self._quit()

    def _quit(self) -> None:
        self._quitting = True
        if self._preloading:  # an import cannot be interrupted, so the main thread is left to it
            self._clean_up()
            os._exit(0)
        self._inbox.put(("wake",))


def _make_scratch() -> Path:
    is_short = len(tempfile.gettempdir()) <= LONGEST_SOCKET_FOLDER or not os.access("/tmp", os.W_OK)
    scratch = tempfile.mkdtemp(prefix="trainkit-", dir=None if is_short else "/tmp")
    tempfile.tempdir = None  # a job may have a TMPDIR of its own
    return Path(scratch).resolve()
