"""What a tool works with during a run. It starts the tool's jobs, and holds what the live view shows."""

import os
import pickle
import sys
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from trainkit.errors import BadInput
from trainkit.inject import user_paths
from trainkit.inject.loop.options import ChosenModel
from trainkit.report import Report
from trainkit.run import shipping, trial_copies
from trainkit.run.following import Follower, RunningJob, follow
from trainkit.run.history import History
from trainkit.run.job import JobHandle, OnSample
from trainkit.run.real_job import RealJob
from trainkit.run.records import Job, JobRecord, Protection, RankRecord, Ready
from trainkit.run.server import SupervisorLink
from trainkit.run.source import Source
from trainkit.run.supervisor import KernelState

_STOP_POLL_SECONDS = 0.05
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
        try:
            self.cwd = os.getcwd()
        except FileNotFoundError:
            raise BadInput("The working directory has been deleted. Change to one that exists.") from None
        payload, self._definitions = shipping.pack(ship)
        path = [entry for entry in sys.path if isinstance(entry, str)]
        self._outer = outer_session.get()
        self.allows_network: bool = allow_network or bool(self._outer and self._outer.allows_network)
        self.copies: trial_copies.TrialCopies = self._outer.copies if self._outer else trial_copies.TrialCopies()
        self.protections: list[Protection] = []  # of its trials
        store = self._outer.store() if self._outer and preload else None
        self._kernel: KernelState | None = KernelState(
            os.getpid(), self.cwd, dict(os.environ), path, payload, preload, tuple(preload_modules), store
        )
        self._warm = warm
        self._link: SupervisorLink | None = None
        self._connecting = threading.Lock()  # an inner run's thread asks for the store
        self._job: JobHandle | None = None  # the latest
        self._numbers = count()

    def run(self, job: Job, *, shown: bool = True) -> JobRecord:
        return self.follow(self.start(job, shown=shown), Follower())

    def start(self, job: Job, *, shown: bool = True, on_sample: OnSample | None = None) -> JobHandle:
        """Start a job, which must be followed to its end before the next.

        The ranks and curves of a `shown` one appear in the live view.
        """
        record = JobRecord(job, [RankRecord(rank) for rank in range(job.ranks)])
        if shown:
            self.shown = record
        link = self._connect(getattr(job.fn, "__module__", ""))
        record.job = replace(job, folder=job.folder or self.new_folder())
        if link and record.job.folder:
            link.send(pickle.dumps(record.job))
        elif self.stopping.is_set():
            link = None
        self._job = handle = JobHandle(record, link, self._definitions, self.history if shown else None, on_sample)
        if self.stopping.is_set():  # just now, so that the supervisor may have got the stop before the job
            handle.stop()
        return handle

    def follow(self, job: RunningJob, follower: Follower) -> JobRecord:
        record = follow(job, follower)
        self.environment |= ({"torch": record.torch_version} if record.torch_version else {}) | record.environment
        if record.protection:
            self.protections.append(record.protection)
            self.copies.last_trial = record
        return record

    def store(self) -> str | None:
        """The folder for the copies and downloads of the outermost run. None if that run has ended."""
        if self._outer:
            return self._outer.store()
        if (scratch := self._scratch()) is None:
            return None
        os.makedirs(store := str(scratch / user_paths.STORE), exist_ok=True)
        user_paths.register(store)
        return store

    def new_folder(self) -> Path | None:
        """An empty folder that goes with the run, even if the kernel is killed. None if the run has ended."""
        if (scratch := self._scratch()) is None:
            return None
        (folder := scratch / str(next(self._numbers))).mkdir()
        return folder

    def status(self, line: str) -> None:
        self.status_line = line

    def publish(self, partial_report: Report) -> None:
        self.partial = partial_report

    def first_answer(self, report: Report) -> None:
        """Publish it, and wait until it is this run's turn to try fixes or to search."""
        self.publish(report)
        self.has_first_answer.set()
        while not (self.stopping.is_set() or self.may_refine.wait(_STOP_POLL_SECONDS)):
            pass

    def stop(self) -> None:
        """End the jobs. A real job gets Ctrl-C, and a second call kills it."""
        if self.real_job:
            self.real_job.stop()
        self.stopping.set()
        if self._link:
            self._link.stop_job()

    def close(self) -> None:
        """Let the supervisor go. If the run was cut short, return only once its processes and files are gone."""
        is_cut_short = self.stopping.is_set() or bool(self._job and self._job.record.ending is None)
        with self._connecting:
            link, self._link, self._kernel, self._job = self._link, None, None, None
        if link:
            link.close(wait=is_cut_short)

    def _scratch(self) -> Path | None:
        link = self._connect()
        return link.scratch if link else None

    def _connect(self, needed_module: str = "") -> SupervisorLink | None:
        """The link to the run's supervisor, which the first call waits for. None if the run was stopped or closed."""
        with self._connecting:
            kernel, self._kernel = self._kernel, None  # it may hold a whole model
            # A server that was killed a moment ago takes a request with it. Nothing has run, so a new one is asked.
            for afresh in (False, True):
                if kernel is None or self.stopping.is_set():
                    break
                if self._link:
                    self._link.close(wait=False)
                ours = [module for module in (needed_module, *kernel.preload_modules) if module.startswith("trainkit.")]
                self._link, answer = SupervisorLink(kernel, self._warm, ours, afresh), None
                while not (answer or self.stopping.is_set()):
                    answer = self._link.receive(_STOP_POLL_SECONDS)
                if isinstance(answer, Ready):
                    break
            return None if self.stopping.is_set() else self._link
