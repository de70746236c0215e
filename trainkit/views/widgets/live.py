"""Shows a run in a notebook: a widget with its ranks, curves, output and Stop, and then its report."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from trainkit.exhibits import Listing
from trainkit.run import machine
from trainkit.run.handle import Run
from trainkit.run.records import JobRecord, RankRecord
from trainkit.units import format_seconds
from trainkit.views import html, outline
from trainkit.views.widgets.view import (
    NOTHING,
    Bundle,
    View,
    brief_interrupt,
    close,
    on_arrival,
    receive,
    threads_can_paint,
)

CUT_SHORT = "This run had not ended when the page lost its kernel. To repeat it,"
DRAWING_SHARE = 0.025  # of a core
SHORTEST_FRAME, LONGEST_FRAME = 0.25, 2.0
COPY_SECONDS = 2.0
FRAME_SHARE_OF_AGE, COPY_SHARE_OF_AGE = 0.05, 0.25  # the longest pause, as a share of the run's time so far
OUTPUT_LINES, OUTPUT_CHARACTERS = 6, 1500
MOST_RANKS = 8
_STATE_TONES: dict[str, Any] = {"finished": "good", "failed": "bad"}


class RunWidget:
    def __init__(self, run: Run, keep: Callable[[Bundle], None]) -> None:
        """`keep` is given the results so far now and then, for a notebook that is saved during the run."""
        self._run, self._keep = run, keep
        self._status = widgets.HTML(layout={"flex": "1 1 auto"})
        self._stop = widgets.Button(description="Stop", icon="stop", layout={"width": "auto", "flex": "0 0 auto"})
        self._stop.on_click(self._on_stop)
        if not on_arrival(self._stop, self._on_stop):
            self._stop.description = "Stop (while a cell runs, use Interrupt)"
        self._ranks, self._pictures, self._findings, self._output = (widgets.HTML() for _ in range(4))
        header = widgets.HBox([self._status, self._stop], layout={"align_items": "center"})
        progress = widgets.VBox([header, self._ranks]).add_class("tk-needs-kernel")
        self.box = widgets.VBox([progress, self._findings, self._pictures, self._output]).add_class("tk-live")
        self._lock = threading.Lock()
        self._is_frozen = False
        self._next_frame, self._drawn_version = 0.0, -1
        self._next_copy, self._copied = 0.0, ""
        self._shown_partial: object = None

    def repaint(self) -> None:
        """Safe to call often and from any thread. Pictures are redrawn only as often as they are affordable."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._is_frozen:
                self._paint_status_and_report()
                self._paint_history()
                self._copy()
        finally:
            self._lock.release()

    def freeze(self) -> None:
        """No repainting is under way, or will follow, once this returns."""
        with self._lock:
            self._is_frozen = True

    def _on_stop(self, *_: object) -> None:
        stop_once(self._run)

    def _paint_status_and_report(self) -> None:
        session = self._run.session
        record = session.shown
        is_starting = record is not None and record.ranks[0].pid is None
        doing = session.status_line or ("starting (the first run waits for torch to load)" if is_starting else "")
        elapsed = int(self._run.seconds)
        clock = format_seconds(elapsed).replace(".0", "") if elapsed else ""
        words = " · ".join(filter(None, [self._run.verb, clock, doing]))
        self._stop.disabled = session.stopping.is_set()
        state = "stopping" if self._stop.disabled else "running"
        self._status.value = html.card(html.badge(state, "quiet") + html.prose(words), None)
        if record is not None:
            self._ranks.value = html.card("".join(_rank_row(record, r) for r in record.ranks[:MOST_RANKS]), None)
            self._output.value = html.render([*_output_tails(record)])
        if session.partial is not self._shown_partial and (partial := session.partial) is not None:
            self._shown_partial = partial
            found = outline.outline(partial, background=False)[1:]
            self._findings.value = html.card(html.blocks([b for b in found if not isinstance(b, outline.Lesson)]), None)

    def _paint_history(self) -> None:
        history = self._run.session.history
        if time.monotonic() < self._next_frame or history.version == self._drawn_version:
            return
        started, self._drawn_version = time.thread_time(), history.version
        self._pictures.value = html.card("".join(html.picture(each, live=True) for each in history.exhibits()), None)
        # Redraw often at first. In a long run, one new point changes little.
        affordable = (time.thread_time() - started) / DRAWING_SHARE
        self._next_frame = time.monotonic() + max(
            SHORTEST_FRAME, min(self._run.seconds * FRAME_SHARE_OF_AGE, max(affordable, LONGEST_FRAME))
        )

    def _copy(self) -> None:
        so_far = html.card("", None) + self._findings.value + self._pictures.value + self._output.value
        if so_far != self._copied and time.monotonic() >= self._next_copy:
            self._copied = so_far
            self._next_copy = time.monotonic() + min(self._run.seconds * COPY_SHARE_OF_AGE, COPY_SECONDS)
            self._keep({"text/html": so_far, "text/plain": repr(self._run)})


def stop_once(run: Run) -> None:
    """A click arrives twice, and a second stop would kill a job that is saving its checkpoint."""
    if not run.session.stopping.is_set():
        run.session.stop()


def _rank_row(record: JobRecord, rank: RankRecord) -> str:
    name = f"rank {rank.rank}" if len(record.ranks) > 1 or record.job.process_group else "job"
    words = f"{name}: {rank.state}"
    if rank.step is not None:
        words += f", step {rank.step:,}" + (f" of {rank.steps:,}" if rank.steps else "")
    if rank.crash:
        words += f" with `{rank.crash.type}`"
    share = 1.0 if rank.state == "finished" else min(1.0, max(0.0, (rank.step or 0) / (rank.steps or float("inf"))))
    color = f"rgb({html.TONES[_STATE_TONES[rank.state]]})" if rank.state in _STATE_TONES else "#3d86d8"
    track = "display:inline-block;width:160px;height:7px;margin-right:10px;background:rgba(128,128,128,0.25)"
    fill = f"display:block;height:7px;width:{share:.0%};background:{color}"
    bar = f'<span style="{track}"><span style="{fill}"></span></span>'
    return f'<div style="font-size:12px">{bar}{html.prose(words)}</div>'


def _output_tails(record: JobRecord) -> list[Listing]:
    return [
        Listing("\n".join(tail.strip("\n").split("\n")[-OUTPUT_LINES:]), f"Output of rank {rank.rank}")
        for rank in record.ranks[:MOST_RANKS]
        if (tail := rank.output[-OUTPUT_CHARACTERS:]).strip()
    ]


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
            close(self._widget.box)


def show(run: Run) -> None:
    if not machine.in_kernel():
        print(repr(run))
    elif run.again:
        from trainkit.views.widgets.fit_panel import model_panel

        display(model_panel(run))
    elif run.report is not None:
        display(run.report)
    else:
        view = LiveView(run)
        run.views.append(view)
        if threads_can_paint():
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
        receive()
        for view in (*run.views, *passing):
            view.repaint()

    try:
        with brief_interrupt():
            yield repaint
    finally:
        if run.done.is_set():
            passing += run.views
            run.views.clear()
        for shown in passing:
            shown.settle()
