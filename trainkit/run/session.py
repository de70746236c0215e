"""A tool's connection to its supervisor. It starts jobs, and gives the live view their status."""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from trainkit.errors import BadInput
from trainkit.inject import user_paths
from trainkit.inject.loop.options import ChosenModel
from trainkit.inject.sandbox.settings import Sandbox, Sharing
from trainkit.report import Report
from trainkit.run import children, interpreter, shipping, starting, trial_copies
from trainkit.run.following import Follower, RunningJob, follow
from trainkit.run.history import History
from trainkit.run.job import JobHandle, OnSample
from trainkit.run.real_job import RealJob
from trainkit.run.records import Ended, Job, JobNews, JobRecord, Protection
from trainkit.run.source import Source
from trainkit.run.supervision import Outbox
from trainkit.run.supervisor import KernelState

CLOSING_SECONDS = 15.0
# A run that another run starts shares its downloads, and its permission to use the network.
outer_session: ContextVar["Session | None"] = ContextVar("outer_session", default=None)


class Session:
    def __init__(
        self,
        ship: dict[str, Any] | Source,
        *,
        warm: bool,
        preload: bool,
        preload_modules: Sequence[str],
        allow_network: bool = False,
    ) -> None:
        self.stopping = threading.Event()
        self.history = History()
        self.status_line = ""
        self.partial: Report | None = None
        self.shown: JobRecord | None = None
        self.environment: dict[str, str] = {}
        self.failed = False
        self.chosen: ChosenModel | None = None  # for a model that came with no data
        self.has_first_answer, self.may_refine = threading.Event(), threading.Event()
        if not getattr(outer_session.get(), "takes_turns", False):
            self.may_refine.set()
        self.takes_turns = False  # its inner runs each give a first answer before any of them refines it
        self.real_job: RealJob | None = None  # the command of `watch --`, which the supervisor knows nothing of
        self.error: Exception | None = None  # raised by a tool's callback
        try:
            cwd = os.getcwd()
        except FileNotFoundError:
            raise BadInput("The working directory has been deleted. Change to one that exists.") from None
        payload, self._definitions = shipping.pack(ship)
        path = [entry for entry in sys.path if isinstance(entry, str)]
        self._outer, self._cwd = outer_session.get(), cwd
        self.allows_network: bool = allow_network or bool(self._outer and self._outer.allows_network)
        self.copies: trial_copies.TrialCopies = self._outer.copies if self._outer else trial_copies.TrialCopies()
        self.protections: list[Protection] = []  # of its trials
        store = self._outer.store() if self._outer and preload else None
        self._kernel: KernelState | None = KernelState(
            os.getpid(), cwd, dict(os.environ), path, payload, preload, tuple(preload_modules), store
        )
        self._warm = warm
        self._lock = threading.RLock()
        self._numbers = count()
        self._jobs: dict[int, JobHandle] = {}
        self._outbox: Outbox | None = None
        self._scratch: str | None = None  # known once the supervisor is ready
        self._closed = threading.Event()
        self._problem = ""  # why the supervisor has gone
        self._supervisor: psutil.Process | None = None
        self._unanswered: list[object] = []  # what was sent to a supervisor that is not ready yet

    def run(self, job: Job, *, shown: bool = True) -> JobRecord:
        return self.follow(self.start(job, shown=shown), Follower())

    def start(self, job: Job, *, shown: bool = True, on_sample: OnSample | None = None) -> JobHandle:
        """Start a job, which must then be followed. The ranks and curves of a `shown` one appear in the live view."""
        number, pickled = next(self._numbers), pickle.dumps(job)
        history = self.history if shown else None
        handle = JobHandle(job, partial(self._stop_job, number), self._definitions, history, on_sample)
        with self._lock:
            if self.stopping.is_set():
                handle.receive(Ended("stopped"))
            elif self._closed.is_set():
                handle.receive(Ended("lost", self._problem))
            else:
                self._jobs[number] = handle
                self._connect(job)
                self._send(("start", number, pickled))
            if shown:
                self.shown = handle.record
        return handle

    def follow(self, job: RunningJob, follower: Follower) -> JobRecord:
        record = follow(job, follower)
        self.environment |= ({"torch": record.torch_version} if record.torch_version else {}) | record.environment
        if record.protection:
            self.protections.append(record.protection)
            self.copies.last_trial = record
        return record

    def sandboxed(self, job: Job, words: Sequence[str], sharing: Sharing) -> Job:
        """`job` as a trial, in a new copy of the working folder. The run's earlier trials must have ended.

        `words` are the job's command, or its script and arguments.
        """
        sandbox = Sandbox(str(job.folder), self.store() or "", self._cwd, sharing, self.allows_network)
        if not sandbox.store:
            self.stop()  # the outer run has ended, and the job must not start without its sandbox
            return job
        return self.copies.sandboxed(job, sandbox, words)

    def store(self) -> str | None:
        if self._outer:
            return self._outer.store()
        if (folder := self.new_folder()) is None:
            return None
        os.makedirs(store := str(folder.with_name(user_paths.STORE)), exist_ok=True)
        user_paths.register(store)
        return store

    def new_folder(self) -> Path | None:
        """An empty folder that goes with the run, even if the kernel is killed. None if the run has ended."""
        with self._lock:
            if not self.stopping.is_set():
                self._connect(Job())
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

    def first_answer(self, report: Report) -> None:
        """Publish it, and wait until it is this run's turn to try fixes or to search."""
        self.publish(report)
        self.has_first_answer.set()
        while not (self.stopping.is_set() or self.may_refine.wait(0.05)):
            pass

    def stop(self) -> None:
        """End the jobs. A real job gets Ctrl-C, and a second call kills it."""
        if self.real_job:
            self.real_job.stop()
        with self._lock:
            self.stopping.set()
            with suppress(psutil.Error):
                if self._supervisor and self._supervisor.status() == psutil.STATUS_STOPPED:
                    self._supervisor.resume()
            for number in list(self._jobs):
                self._stop_job(number)

    def close(self) -> None:
        """Let the supervisor go. If the run was cut short, return only once its processes and files are gone."""
        with self._lock:
            self._kernel, self._unanswered = None, []
        if self._outbox is not None:
            self._outbox.put(("quit",))
            self._outbox.close()
            if self._scratch is not None and (self.stopping.is_set() or self._jobs):
                self._closed.wait(CLOSING_SECONDS)

    def _stop_job(self, number: int) -> None:
        with self._lock:
            if number in self._jobs and self._outbox is not None:
                self._outbox.put(("stop", number))
                if self._scratch is None:  # nothing has started, and Stop should not wait for torch to load
                    self._jobs.pop(number).receive(Ended("stopped"))

    def _send(self, message: object) -> None:
        assert self._outbox is not None
        self._outbox.put(message)
        if self._scratch is None:
            self._unanswered.append(message)

    def _connect(self, first: Job) -> None:
        if self._outbox is None:
            assert self._kernel is not None
            modules = [getattr(first.fn, "__module__", ""), *self._kernel.preload_modules]
            ours = [module for module in modules if module.startswith("trainkit.")]
            open_supervisor = partial(starting.open_supervisor, self._kernel.env, self._warm, ours)
            self._open(open_supervisor, may_retry=True)
            self._send(self._kernel)
            self._kernel = None  # it may hold a whole model

    def _open(self, open_supervisor: Callable[..., tuple[int, int]], may_retry: bool) -> None:
        outgoing, incoming = open_supervisor(afresh=not may_retry)
        self._outbox = Outbox(outgoing, os.close)
        retry = partial(self._open, open_supervisor, may_retry=False) if may_retry else None
        threading.Thread(target=self._listen, args=(incoming, retry), name="trainkit-listener", daemon=True).start()

    def _listen(self, incoming: int, retry: Callable[[], None] | None) -> None:
        problem, has_closed = "trainkit's supervising process ended unexpectedly", False
        try:
            for kind, *details in interpreter.messages(incoming):
                if has_closed := kind == "closed":
                    break
                if kind == "ready":
                    with self._lock, suppress(psutil.Error):
                        self._scratch, self._unanswered = details[0], []
                        self._supervisor = psutil.Process(details[1])
                elif kind == "failed":
                    problem = details[0]
                else:
                    self._deliver(*details)
        finally:
            os.close(incoming)
            if has_closed or not self._has_retried(retry):
                self._finish(problem)

    def _has_retried(self, retry: Callable[[], None] | None) -> bool:
        """A server that was killed a moment ago takes a request with it. Nothing has run, so it is asked again."""
        with self._lock, suppress(OSError, RuntimeError):
            if retry and self._unanswered and self._outbox and not self.stopping.is_set():
                self._outbox.close()
                retry()
                for message in self._unanswered:
                    self._outbox.put(message)
                return True
        return False

    def _finish(self, problem: str) -> None:
        """The supervisor has cleaned up, unless it was killed."""
        with self._lock:
            leaders = [each for job in self._jobs.values() for each in job.processes]
        children.end_all(partial(children.left_behind, leaders))
        if self._scratch is not None:
            trial_copies.remove_tree(self._scratch)
        with self._lock:
            self._problem = problem
            while self._jobs:
                self._jobs.popitem()[1].receive(Ended("lost", problem))
            self._closed.set()

    def _deliver(self, number: int, news: JobNews) -> None:
        with self._lock:
            handle = self._jobs.pop(number, None) if isinstance(news, Ended) else self._jobs.get(number)
        try:
            if handle is not None:
                handle.receive(news)
        except Exception as error:
            self.error = self.error or error
            self.stop()
