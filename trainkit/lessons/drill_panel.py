"""A drill's description and its buttons."""

from collections.abc import Callable
from functools import partial
from html import escape
from typing import TYPE_CHECKING
from urllib.parse import quote

import ipywidgets as widgets
from IPython.display import display

from trainkit.exhibits import Note
from trainkit.run.handle import Run
from trainkit.views import html, outline
from trainkit.views.widgets.panel import Panel

if TYPE_CHECKING:
    from trainkit.lessons.drills import Drill


class DrillPanel(Panel):
    """The hints and the progress stand above the result, so that a new result does not erase them."""

    def __init__(self, drill: "Drill") -> None:
        self._drill = drill
        self._actions: dict[str, Callable[[], Run]] = {
            "Run the job": drill.symptom,
            "Check my fix": drill.submit,
            "It needs no fix": partial(drill.submit, healthy=True),
        }
        self._pressed = "Run the job"
        self._notes = widgets.HTML(layout={"width": "100%"})
        names = [*self._actions, "Next hint"]
        buttons = [widgets.Button(description=name, layout={"width": "max-content"}) for name in names]
        for button in buttons:
            button.on_click(self._press)
        super().__init__([self._notes, *buttons], lambda: self._actions[self._pressed]())

    def settings(self) -> str:
        return f"After “{self._pressed}”"

    def _press(self, button: widgets.Button) -> None:
        if button.description in self._actions:
            self._pressed = button.description
            self.refresh()
        else:
            self._drill.hint()
            self._paint()

    def _paint(self) -> None:
        solved = ", ".join(f"drill {number}" for number in self._drill.solved) or "none yet"
        hints = html.blocks(outline.exhibits(self._drill.hints))
        self._notes.value = html.card(html.small(f"Solved: {solved}") + hints, None)
        super()._paint()


def show(drill: "Drill") -> None:
    link = f'<a href="{quote(drill.path.as_posix())}">{escape(str(drill.path))}</a>'
    ticket = html.blocks([Note(drill.ticket, drill.title)]) + f"<div>Edit and save {link}.</div>"
    display({"text/html": html.card(ticket, "quiet"), "text/plain": repr(drill)}, raw=True)
    display(DrillPanel(drill))
