"""A slider over a snapshot's timeline, with the segment map at the chosen event."""

import re
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from typing import Any

import ipywidgets as widgets

from trainkit.exhibits import Exhibit, Mark, Table
from trainkit.gpu_memory.replay.recording import Recording
from trainkit.gpu_memory.replay.report import moment, timeline
from trainkit.gpu_memory.replay.tool import choose_device, load_recordings
from trainkit.views.plots import ShortCurves, ShortLanes
from trainkit.views.widgets.panel import Panel

MOST_ROWS = 3  # so that the slider, both pictures and the table fit on one screen


class Scrubber(Panel):
    shows_every_result = True

    def __init__(self, recording: Recording) -> None:
        self._recording, self._timeline = recording, timeline(recording, [])
        stops = {"peak allocated": recording.peak_event, "peak reserved": recording.reserved_peak_event}
        if recording.failures:
            stops = {"out of memory": recording.failures[-1].event, **stops}
        first = next(iter(stops.values())) + 1
        self.slider = widgets.IntSlider(first, 0, recording.events, readout=False, layout={"flex": "1 1 200px"})
        self.slider.observe(self._on_slide, "value")
        # The slider's own readout would read "1,200" as 1.
        look = {"style": {"description_width": "initial"}, "layout": {"width": "120px"}}
        self._typed = widgets.Text(f"{first:,}", description="event", continuous_update=False, **look)
        self._typed.observe(self._on_type, "value")
        jumps = [self._jump(name, event + 1) for name, event in stops.items()]
        super().__init__([self.slider, self._typed, *jumps] if recording.events else [], self._draw)

    def _on_slide(self, _: object) -> None:
        self._typed.value = f"{self.slider.value:,}"
        self.refresh()

    def _on_type(self, _: object) -> None:
        with suppress(ValueError):
            self.slider.value = int(re.sub(r"[,，\s]", "", self._typed.value))
        self._typed.value = f"{self.slider.value:,}"

    def _jump(self, name: str, position: int) -> widgets.Button:
        button = widgets.Button(description=name, tooltip=f"Go to event {position:,}", layout={"width": "max-content"})
        button.on_click(lambda _: setattr(self.slider, "value", position))
        return button

    def _draw(self) -> list[Exhibit]:
        position = self.slider.value
        state = moment(self._recording, position - 1)
        if not self._recording.events:
            return state
        segments, *tables = state
        untitled: dict[str, Any] = {"title": "", "basis": None, "x_label": "", "marks": [Mark(position, "here")]}
        shown: list[Exhibit] = [ShortCurves(**vars(self._timeline) | untitled)]
        shown.append(replace(ShortLanes(**vars(segments)), caption=""))
        for table in tables:
            assert isinstance(table, Table)
            shown.append(replace(table, rows=table.rows[:MOST_ROWS], caption=""))
            if len(table.rows) > MOST_ROWS:
                shown.append(replace(table, title="More lines", rows=table.rows[MOST_ROWS:], folded=True))
        return shown


def scrubber(snapshot_path: str | PathLike[str], *, device: int | None = None) -> Scrubber:
    """Step through a file from `torch.cuda.memory._dump_snapshot`. `device` is as for `replay`."""
    return Scrubber(choose_device(load_recordings(snapshot_path), device))
