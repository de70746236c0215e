"""Showing a run in a notebook: a widget while it runs, and static output in the same place afterwards."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from IPython.display import display

from trainkit.run import machine
from trainkit.run.handle import Run
from trainkit.views import html
from trainkit.views.widgets import view_widgets_front_end
from trainkit.views.widgets.live_widgets_run_widget import CUT_SHORT, RunWidget
from trainkit.views.widgets.view import NOTHING, Bundle, View

TICK_SECONDS = 0.25
QUIET_SECONDS = 0.6  # a run that ends sooner needs no live view, which would only flicker


class LiveView:
    """One output that follows a run, until the report takes its place."""

    def __init__(self, run: Run, keeps_report: bool = True) -> None:
        self._run, self._keeps_report = run, keeps_report
        self._view = View(CUT_SHORT)
        self._widget = RunWidget(run, self._view.keep)
        self._widget.repaint()
        self._view.fill([self._widget.box])
        self._view.display()
        self._lock = threading.Lock()
        self._final: Bundle | None = None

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
            self._widget.freeze()
            self._view.end(self._final)
            view_widgets_front_end.close(self._widget.box)


def show(run: Run) -> None:
    if not machine.in_kernel():
        print(repr(run))
    elif run.report is not None:
        display(run.report)
    else:
        view = LiveView(run)
        run.views.append(view)
        if view_widgets_front_end.threads_can_paint():
            threading.Thread(target=view.follow, name="trainkit-view", daemon=True).start()
        else:
            run.wait()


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
        view_widgets_front_end.receive()
        for view in (*run.views, *passing):
            view.repaint()

    try:
        with view_widgets_front_end.brief_interrupt():
            yield repaint
    finally:
        if run.done.is_set():
            passing += run.views
            run.views.clear()
        for view in passing:
            view.settle()
