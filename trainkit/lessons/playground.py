"""Buttons that allocate, free and empty the cache, over a map of the allocator's segments."""

from collections.abc import Callable

import ipywidgets as widgets

from trainkit.errors import BadInput
from trainkit.lessons.allocator import Move, play, without_failures
from trainkit.report import Report
from trainkit.units import MiB, format_bytes, parse_size
from trainkit.views.widgets.panel import Panel

SIZES = [MiB // 4, 4 * MiB, 30 * MiB, 100 * MiB, 250 * MiB, 400 * MiB, 600 * MiB, 800 * MiB]


class Playground(Panel):
    """Each method does what the control of that name does, and returns the playground."""

    def __init__(self) -> None:
        self._moves: list[Move] = []
        self._names: list[str] = []
        self._start: tuple[list[Move], list[str], bool] = ([], [], False)
        narrow = {"width": "max-content"}
        self._size = widgets.Dropdown(options=[(format_bytes(n), n) for n in SIZES], value=250 * MiB, layout=narrow)
        self._tensor = widgets.Dropdown(options=[], layout={"width": "70px"})
        self._expandable = widgets.Checkbox(description="expandable_segments", indent=False, layout=narrow)
        self._expandable.observe(self.refresh, "value")
        controls = [
            widgets.HBox([_button("allocate", lambda: self.allocate(self._size.value), "primary"), self._size]),
            widgets.HBox([_button("free", lambda: self._tensor.value and self.free(self._tensor.value)), self._tensor]),
            _button("empty_cache", self.empty_cache),
            _button("start over", self.start_over),
            self._expandable,
        ]
        super().__init__(controls, self._play)

    def allocate(self, size: int | str) -> "Playground":
        """Tensors are named t1, t2 and so on."""
        nbytes = parse_size(size)
        self._names = [*self._names, f"t{len(self._names) + 1}"]
        return self._move("allocate", self._names[-1], nbytes)

    def free(self, name: str) -> "Playground":
        if name not in self._names:
            raise BadInput(f"There is no tensor {name!r}. They are named t1, t2 and so on.")
        return self._move("free", name, 0)

    def empty_cache(self) -> "Playground":
        return self._move("empty_cache", "", 0)

    def expandable(self, ticked: bool) -> "Playground":
        self._expandable.value = ticked
        return self

    def start_over(self) -> "Playground":
        """Return to the state in which the playground was displayed."""
        self._moves, self._names, self._expandable.value = self._start
        self.refresh()
        return self

    def _ipython_display_(self) -> None:
        self._start = (self._moves, self._names, self._expandable.value)
        super()._ipython_display_()

    def _conf(self) -> str:
        return "expandable_segments:True" if self._expandable.value else ""

    def _move(self, action: str, name: str, size: int) -> "Playground":
        # A failed allocation is dropped. With other options it might succeed, and take the memory of a later one.
        self._moves = [*without_failures(self._moves, self._conf()), (action, name, size)]
        self.refresh()
        return self

    def _play(self) -> Report:
        report = play(self._moves, self._conf())
        chosen, names = self._tensor.value, report.facts.get("tensors", [])
        self._tensor.options = names
        self._tensor.value = chosen if chosen in names else names[0] if names else None
        return report


def _button(text: str, act: Callable[[], object], style: str = "") -> widgets.Button:
    button = widgets.Button(description=text, button_style=style, layout={"width": "max-content"})
    button.on_click(lambda _: act())
    return button
