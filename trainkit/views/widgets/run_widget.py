"""The widget of a running run: its ranks, its curves, their output, and Stop."""

import threading
import time
from typing import Any

import ipywidgets as widgets

from trainkit.report.exhibits import Curves, Listing
from trainkit.runner.records import JobRecord, RankRecord
from trainkit.runner.run import Run
from trainkit.units import format_seconds
from trainkit.views.render import html, outline, plots

DRAWING_SHARE = 0.025  # of a core
SHORTEST_FRAME, LONGEST_FRAME = 0.25, 2.0
OUTPUT_LINES, OUTPUT_CHARACTERS = 6, 1500
MOST_RANKS = 8
_STATE_TONES: dict[str, Any] = {"finished": "good", "failed": "bad"}


class RunWidget:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._status = widgets.HTML(layout={"flex": "1 1 auto"})
        self._stop = widgets.Button(description="Stop", icon="stop", layout={"width": "84px", "flex": "0 0 auto"})
        self._stop.on_click(self._on_stop)
        self._ranks, self._findings, self._output = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._pictures = widgets.VBox()
        header = widgets.HBox([self._status, self._stop], layout={"align_items": "center"})
        edge = {"border_left": "4px solid #3d86d8", "padding": "0 0 0 12px", "max_width": "878px"}
        self.box = widgets.VBox([header, self._ranks, self._pictures, self._findings, self._output], layout=edge)
        self.box.add_class("tk-live")
        self._lock = threading.Lock()
        self._closed = False
        self._next_frame, self._drawn_version = 0.0, -1
        self._shown_partial: object = None

    def repaint(self) -> None:
        """Safe to call often and from any thread. Pictures are redrawn only as often as they are affordable."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._closed:
                self._paint_text()
                self._paint_pictures()
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            close_all(self.box)

    def _on_stop(self, button: widgets.Button) -> None:
        button.disabled = True
        self._run.session.stop()

    def _paint_text(self) -> None:
        session = self._run.session
        record = session.shown
        is_starting = record is not None and record.ranks[0].pid is None
        doing = session.status_line or ("starting; the first run loads torch" if is_starting else "")
        elapsed = int(self._run.seconds)
        words = " · ".join(
            filter(None, [self._run.verb, format_seconds(elapsed).replace(".0", "") * (elapsed > 0), doing])
        )
        state = "stopping" if session.stopping.is_set() else "running"
        self._status.value = html.card(html.badge(state, "quiet") + html.prose(words), None)
        if record is not None:
            self._ranks.value = html.card("".join(_rank_row(record, r) for r in record.ranks[:MOST_RANKS]), None)
            self._output.value = html.render([*_output_tails(record)])
        if session.partial is not self._shown_partial and (partial := session.partial) is not None:
            self._shown_partial = partial
            self._findings.value = html.card(html.blocks(outline.outline(partial, background=False)[1:-1]), None)

    def _paint_pictures(self) -> None:
        history = self._run.session.history
        if time.monotonic() < self._next_frame or history.version == self._drawn_version:
            return
        started, self._drawn_version = time.thread_time(), history.version
        found = history.exhibits()
        while len(self._pictures.children) < 2 * len(found):
            image = widgets.Image(format="png", layout={"width": f"{html.PICTURE_WIDTH}px", "max_width": "100%"})
            self._pictures.children += (widgets.HTML(), image)
        for index, curves in enumerate(found):
            self._paint_curves(curves, *self._pictures.children[2 * index : 2 * index + 2])
        # A young run is redrawn eagerly. In an old one, a new point barely shows.
        affordable = (time.thread_time() - started) / DRAWING_SHARE
        self._next_frame = time.monotonic() + max(
            SHORTEST_FRAME, min(self._run.seconds / 20, max(affordable, LONGEST_FRAME))
        )

    @staticmethod
    def _paint_curves(curves: Curves, title: widgets.HTML, image: widgets.Image) -> None:
        title.value = html.card(html.title(curves.title, curves.basis), None)
        image.value = plots.png(curves, live=True)


def close_all(widget: widgets.Widget) -> None:
    """ipywidgets keeps every widget, and its layout and style, until each is closed."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if isinstance(part, widgets.Widget):
            close_all(part)
    widget.close()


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
