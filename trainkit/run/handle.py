"""A tool at work in the background."""

import errno
import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from trainkit.errors import BadInput, require_flag
from trainkit.exhibits import Listing, Note
from trainkit.report import Finding, Report, storage
from trainkit.run import machine
from trainkit.run.records import THREAD_REFUSED
from trainkit.run.session import Session, outer_session
from trainkit.run.source import Source
from trainkit.run.trial_copies import state_protection
from trainkit.units import format_seconds

State = Literal["running", "finished", "failed", "stopped"]
_LIMITS: dict[object, str] = {
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "open files (`ulimit -n`)"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "disk space, probably in `TMPDIR`"),
    errno.EAGAIN: "processes and threads (`ulimit -u`)",
    errno.ENOMEM: "memory",
}


class Run:
    """Comes back at once, shows itself as a live widget, and turns into its report when it ends."""

    def __init__(
        self,
        drive: Callable[[Session], Report],
        *,
        verb: str,
        ship: dict[str, Any] | Source | None = None,
        warm: bool = True,
        preload: bool = False,
        preload_modules: Sequence[str] = (),
        allow_network: bool = False,
    ) -> None:
        self.verb = verb
        self.state: State = "running"
        self.report: Report | None = None
        require_flag("allow_network", allow_network)
        self.session = Session(
            ship or {}, warm=warm, preload=preload, preload_modules=preload_modules, allow_network=allow_network
        )
        self._started = time.monotonic()
        self.done = threading.Event()
        self.views: list[Any] = []
        self.source: Any = None  # the `Source` or `Program` that was handed over, for a panel
        self.again: Callable[..., Run] | None = None  # for a model alone: starts it again with other options
        self._shipped = ship if isinstance(ship, Source) else None
        self._job = {"job": os.path.basename(ship.filename)} if isinstance(ship, Source) else {}
        try:
            threading.Thread(target=self._work, args=(drive,), name=f"trainkit-{verb}", daemon=True).start()
        except RuntimeError as error:
            self._end(self._failure(error))

    @property
    def partial(self) -> Report | None:
        """What is known so far, for verbs that find things out as they go."""
        return self.report or self.session.partial

    @property
    def seconds(self) -> float:
        """Time since the launch."""
        return time.monotonic() - self._started

    def stop(self) -> None:
        """End the run, keeping what it has found. Returns once its processes are gone.

        A watched command gets Ctrl-C and the time to save. Interrupting this, or calling it again, kills it.
        """
        self.session.stop()
        try:
            self.done.wait(None if self.session.real_job else 30)
        except KeyboardInterrupt:
            self.session.stop()
            raise

    def wait(self, timeout: float | None = None) -> Report:
        """The report. Interrupting this stops the run; a TimeoutError leaves it running."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with ExitStack() as stack:
            try:
                repaint = stack.enter_context(self._watching())
                while not self.done.wait(max(0.0, min(0.2, deadline - time.monotonic()))):
                    if time.monotonic() >= deadline:
                        raise TimeoutError(f"{self.verb} is still running after {format_seconds(timeout)}")
                    if repaint:
                        repaint()
            except KeyboardInterrupt:
                self.stop()
                raise
        assert self.report is not None
        return self.report

    def wait_within(self, outer: Session, look: Callable[[], None] = lambda: None) -> Report:
        """The report, for a tool that runs another, or its first answer if it has to wait for its turn.

        Stopping the outer run stops this one.
        """
        while not self.done.wait(0.02):
            session = self.session
            if session.has_first_answer.is_set() and not session.may_refine.is_set() and session.partial:
                return session.partial
            outer.shown = self.session.shown
            look()
            if outer.stopping.is_set() and not self.session.stopping.is_set():
                self.session.stop()
        return self.wait()

    def save(self, path: str | PathLike[str]) -> None:
        """Wait for the report, and save it."""
        storage.require_destination(path)
        self.wait().save(path)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            hint = f", but its report has: write `run.wait().{name}`" if name in Report.__dataclass_fields__ else ""
            raise AttributeError(f"A run has no {name!r}{hint}")

    def __repr__(self) -> str:
        return repr(self.report) if self.report else f"<trainkit {self.verb}: running; .wait() gives the report>"

    def _ipython_display_(self) -> None:
        from trainkit.views.widgets.live import show

        show(self)

    def _watching(self) -> AbstractContextManager[Callable[[], None] | None]:
        if machine.in_kernel() and threading.current_thread() is threading.main_thread():
            from trainkit.views.widgets.live import watching

            return watching(self)
        return nullcontext()

    def _work(self, drive: Callable[[Session], Report]) -> None:
        outer_session.set(self.session)
        try:
            report = drive(self.session)
        except BaseException as error:
            report = self._failure(error)
        self._end(report)

    def _failure(self, error: BaseException) -> Report:
        self.session.failed = True
        if isinstance(error, BadInput):
            return Report(self.verb, "inconclusive", "", findings=[Finding("bad-input", str(error))])
        finding = Finding("internal-error", "trainkit itself failed, so this says nothing about your code")
        number = errno.EAGAIN if str(error) == THREAD_REFUSED else getattr(error, "errno", None)
        if limit := _LIMITS.get(number):
            finding = Finding("machine-limit", f"trainkit ran into this machine's limit on {limit}")
        finding.exhibits.append(Listing("".join(traceback.format_exception(error)), "Traceback"))
        return Report(self.verb, "inconclusive", "", findings=[finding], exhibits=[*self.session.history.exhibits()])

    def _end(self, report: Report) -> None:
        session = self.session
        stopped = session.stopping.is_set()
        session.close()
        report.environment = self._job | machine.describe() | session.environment | report.environment
        if warning := machine.untested_torch(report.environment.get("torch", "")):
            others = [exhibit for exhibit in report.exhibits if exhibit != Note(warning)]  # a joined report has several
            report.exhibits = [Note(warning), *others]
        if source := self._shipped:
            report.exhibits += [Note(text) for text in source.notes()]
            for name, text in source.parts if not source.folder or source.cells else ():
                numbered = "\n".join(f"{number:4}  {line}" for number, line in enumerate(text.split("\n"), 1))
                report.exhibits.append(Listing(numbered, name, folded=True))
        if session.protections:
            state_protection(report, session.protections)
        self.report = report
        self.state = "failed" if session.failed else "stopped" if stopped else "finished"
        self.done.set()
