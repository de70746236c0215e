"""A slider over a snapshot's timeline, with the segment map at the chosen event."""

from dataclasses import replace
from os import PathLike

import ipywidgets as widgets

from trainkit.exhibits import Exhibit, Mark
from trainkit.gpu_memory.replay.recording import Recording
from trainkit.gpu_memory.replay.report import moment, timeline
from trainkit.gpu_memory.replay.tool import choose_device, load_recordings
from trainkit.views.widgets.panel import Panel


class Scrubber(Panel):
    shows_every_result = True

    def __init__(self, recording: Recording) -> None:
        self._recording, self._timeline = recording, timeline(recording, [])
        stops = {"peak allocated": recording.peak_event, "peak reserved": recording.reserved_peak_event}
        if recording.failures:
            stops = {"out of memory": recording.failures[-1].event, **stops}
        first = next(iter(stops.values())) + 1
        self.slider = widgets.IntSlider(first, 0, recording.events, description="event", readout_format=",d")
        self.slider.layout.width, self.slider.style.description_width = "100%", "initial"
        self.slider.observe(self.refresh, "value")
        jumps = [self._jump(name, event + 1) for name, event in stops.items()]
        super().__init__([self.slider, *jumps] if recording.events else [], self._draw)

    def _jump(self, name: str, position: int) -> widgets.Button:
        button = widgets.Button(description=name, tooltip=f"Go to event {position:,}")
        button.on_click(lambda _: setattr(self.slider, "value", position))
        return button

    def _draw(self) -> list[Exhibit]:
        position = self.slider.value
        state = moment(self._recording, position - 1)
        return [replace(self._timeline, marks=[Mark(position, "here")]), *state] if self._recording.events else state


def scrubber(snapshot_path: str | PathLike[str], *, device: int | None = None) -> Scrubber:
    """Step through a file from `torch.cuda.memory._dump_snapshot`. `device` is as for `replay`."""
    return Scrubber(choose_device(load_recordings(snapshot_path), device))
