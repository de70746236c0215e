"""What a verb drives: it starts jobs on the run's keeper, and tells the live view how things stand."""

import os
import pickle
import shutil
import signal
import sys
import threading
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from trainkit.errors import BadInput
from trainkit.observers import wire
from trainkit.report import Report
from trainkit.runner import shipping, starting
from trainkit.runner.history import History
from trainkit.runner.job_handle import JobHandle, OnEvent, OnOutput, OnSample
from trainkit.runner.keeper import Setting
from trainkit.runner.outbox import Outbox
from trainkit.runner.records import Console, Job, JobRecord
from trainkit.runner.source import Source

CLOSING_SECONDS = 15.0


class Session:
    def __init__(
        self, ship: dict[str, Any] | Source, *, warm: bool, preload: bool, preload_modules: Sequence[str]
    ) -> None:
        self.stopping = threading.Event()
        self.history = History()
        self.status_line = ""
        self.partial: Report | None = None
        self.shown: JobRecord | None = None
        self.environment: dict[str, str] = {}
        self.failed = False
        self.echoes = False  # a job's output goes to the terminal, which a status line would overwrite
        self.error: Exception | None = None  # raised by a verb's callback
        try:
            cwd = os.getcwd()
        except FileNotFoundError:
            raise BadInput("The working directory has been deleted. Change to one that exists.") from None
        parcel, self._definitions = shipping.pack(ship)
        path = [entry for entry in sys.path if isinstance(entry, str)]
        self._setting: Setting | None = Setting(
            os.getpid(), cwd, dict(os.environ), path, parcel, preload, tuple(preload_modules)
        )
        self._warm = warm
        self._lock = threading.RLock()
        self._numbers = count()
        self._jobs: dict[int, JobHandle] = {}
        self._outbox: Outbox | None = None
        self._scratch: str | None = None  # known once the keeper is ready
        self._closed = threading.Event()

    def start(
        self,
        job: Job,
        *,
        on_event: OnEvent | None = None,
        on_sample: OnSample | None = None,
        on_output: OnOutput | None = None,
        shown: bool = True,
    ) -> JobHandle:
        """Start a job. The ranks and curves of a `shown` one appear in the live view."""
        number, pickled = next(self._numbers), pickle.dumps(job)
        history = self.history if shown else None
        stop = partial(self._stop_job, number)
        handle = JobHandle(job, stop, self._definitions, history, on_event, on_sample, on_output)
        with self._lock:
            if self.stopping.is_set():
                handle.finish("stopped")
            elif self._closed.is_set():
                handle.finish("lost", "trainkit's supervising process has ended")
            else:
                self._jobs[number] = handle
                self._connect(job).put(("start", number, pickled))
            if shown:
                self.shown = handle.record
        return handle

    def run(self, job: Job, **options: Any) -> JobRecord:
        handle = self.start(job, **options)
        handle.wait()
        return handle.record

    def new_folder(self, console: Console | None = None) -> Path | None:
        """An empty folder that goes with the run, even if the kernel is killed. None if the run has ended.

        This starts the keeper, which has to know the `console` of the first job.
        """
        with self._lock:
            if not self.stopping.is_set():
                self._connect(Job(console=console))
        while self._scratch is None and not (self.stopping.is_set() or self._closed.is_set()):
            self.stopping.wait(0.005)
        if self._scratch is None or self._closed.is_set():
            return None
        folder = Path(self._scratch, str(next(self._numbers)))
        folder.mkdir()
        return folder

    def status(self, line: str) -> None:
        self.status_line = line

    def publish(self, partial_report: Report) -> None:
        self.partial = partial_report

    def stop(self, received: int | None = signal.SIGINT) -> None:
        """End the jobs. A patient command gets the signal `received`, and is killed by a second SIGINT."""
        with self._lock:
            self.stopping.set()
            for number in list(self._jobs):
                self._stop_job(number, received)

    def pass_on(self, received: int) -> None:
        """Give patient commands a signal that asks for no end, such as Slurm's warning that time is short."""
        if self._outbox is not None:
            self._outbox.put(("signal", received))

    def close(self) -> None:
        """Let the keeper go. If the run was cut short, return only once its processes and files are gone."""
        self._setting = None
        if self._outbox is not None:
            self._outbox.put(("quit",))
            self._outbox.close()
            if self._scratch is not None and (self.stopping.is_set() or self._jobs):
                self._closed.wait(CLOSING_SECONDS)

    def _stop_job(self, number: int, received: int | None = None) -> None:
        with self._lock:
            if number in self._jobs and self._outbox is not None:
                self._outbox.put(("stop", number, received))
                if self._scratch is None:  # nothing has started, and Stop should not wait for torch to load
                    self._jobs.pop(number).finish("stopped")

    def _connect(self, first: Job) -> Outbox:
        if self._outbox is None:
            assert self._setting is not None
            modules = [getattr(first.fn, "__module__", ""), *self._setting.preload_modules]
            ours = [module for module in modules if module.startswith("trainkit.")]
            stdin = first.console.stdin if first.console else None
            outgoing, incoming = starting.open_keeper(self._setting.env, self._warm, ours, stdin)
            self._outbox = Outbox(outgoing, os.close)
            self._outbox.put(self._setting)
            self._setting = None  # it may hold a whole model
            threading.Thread(target=self._listen, args=(incoming,), name="trainkit-listener", daemon=True).start()
        return self._outbox

    def _listen(self, incoming: int) -> None:
        try:
            for kind, *details in wire.messages(incoming):
                if kind == "closed":
                    break
                if kind == "ready":
                    self._scratch = details[0]
                else:
                    self._deliver(kind, *details)
        finally:
            os.close(incoming)
            if self._scratch is not None:  # the keeper removes it, unless it was killed
                shutil.rmtree(self._scratch, ignore_errors=True)
            with self._lock:
                while self._jobs:
                    self._jobs.popitem()[1].finish("lost", "trainkit's supervising process ended unexpectedly")
                self._closed.set()

    def _deliver(self, kind: str, number: int, *details: Any) -> None:
        with self._lock:
            handle = self._jobs.pop(number, None) if kind in ("ended", "lost") else self._jobs.get(number)
        if handle is not None:
            self.environment |= handle.environment
            try:
                handle.receive(kind, *details)
            except Exception as error:
                self.error = self.error or error
                self.stop(None)
                if kind == "ended":
                    handle.finish("lost", repr(error))
