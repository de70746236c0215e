"""A drill's ticket and its buttons."""

from collections.abc import Callable
from functools import partial
from html import escape
from typing import TYPE_CHECKING
from urllib.parse import quote

import ipywidgets as widgets
from IPython.display import display

from trainkit.report.exhibits import Note
from trainkit.views.render import html
from trainkit.views.widgets.panel import Panel, Result

if TYPE_CHECKING:
    from trainkit.lessons.drills import Drill


def show(drill: "Drill") -> None:
    link = f'<a href="{quote(drill.path.as_posix())}">{escape(str(drill.path))}</a>'
    ticket = html.blocks([Note(drill.ticket, drill.title)]) + f"<div>Edit and save {link}.</div>"
    display({"text/html": html.card(ticket, "quiet"), "text/plain": repr(drill)}, raw=True)

    actions: dict[str, Callable[[], Result]] = {
        "Run the job": drill.symptom,
        "Next hint": drill.hint,
        "Check my fix": drill.submit,
        "It needs no fix": partial(drill.submit, healthy=True),
    }
    buttons = [widgets.Button(description=name, layout={"width": "max-content"}) for name in actions]
    pressed = buttons[0]
    panel = Panel(buttons, lambda: actions[pressed.description]())

    def press(button: widgets.Button) -> None:
        nonlocal pressed
        pressed = button
        panel.refresh()

    for button in buttons:
        button.on_click(press)
    display(panel)
