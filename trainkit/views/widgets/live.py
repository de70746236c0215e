"""Showing a run in a notebook: a widget while it runs, and static output in the same place afterwards."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from IPython.display import DisplayHandle, display

from trainkit.meters import machine
from trainkit.runner.run import Run
from trainkit.views.render import html

if TYPE_CHECKING:
    from trainkit.views.widgets.run_widget import RunWidget

TICK_SECONDS = 0.25
QUIET_SECONDS = 0.6  # a run that ends sooner needs no live view, which would only flicker
NOTHING = {"text/plain": "", "text/html": ""}


def new_widget(run: Run) -> tuple["RunWidget", dict[str, Any]]:
    """A live widget and its display data."""
    from trainkit.views.widgets.run_widget import RunWidget

    widget = RunWidget(run)
    widget.repaint()
    return widget, widget.box._repr_mimebundle_() | {"text/plain": repr(run)}


class LiveView:
    """One output that follows a run. A saved widget cannot be reopened, so the report takes its place."""

    def __init__(self, run: Run, keeps_report: bool = True) -> None:
        self._run, self._keeps_report = run, keeps_report
        self._widget, data = new_widget(run)
        self._handle = DisplayHandle()
        self._handle.display(data, raw=True)
        self._lock = threading.Lock()
        self._final: dict[str, Any] | None = None

    def repaint(self) -> None:
        self._widget.repaint()

    def follow(self) -> None:
        while not self._run.done.wait(TICK_SECONDS):
            self.repaint()
        self.settle()

    def settle(self) -> None:
        with self._lock:
            if self._final is None:
                report = self._run.report
                self._final = html.bundle(report) if report and self._keeps_report else NOTHING
            self._handle.update(self._final, raw=True)
            self._widget.close()


def show(run: Run) -> None:
    if not machine.in_kernel():
        print(repr(run))
    elif run.report is not None:
        display(run.report)
    else:
        view = LiveView(run)
        run.views.append(view)
        threading.Thread(target=view.follow, name="trainkit-view", daemon=True).start()


@contextmanager
def watching(run: Run) -> Iterator[Callable[[], None]]:
    """Repainting for `wait()`: Colab and nbclient ignore what a background thread sends.

    A run that is not on screen gets a view for as long as the wait lasts.
    """
    started = time.monotonic()
    passing: list[LiveView] = []

    def repaint() -> None:
        if not run.views and not passing and time.monotonic() - started > QUIET_SECONDS:
            passing.append(LiveView(run, keeps_report=False))
        for view in (*run.views, *passing):
            view.repaint()

    try:
        yield repaint
    finally:
        if run.done.is_set():
            passing += run.views
            run.views.clear()
        for view in passing:
            view.settle()
