"""A box to paste a log into, with its explanation underneath."""

import os

import ipywidgets as widgets

from trainkit.report.exhibits import Note
from trainkit.verbs.explain.verb import explain
from trainkit.views.widgets.panel import Panel, Result

_INVITATION = "Paste a traceback or a whole log above, or type the path of a log file or folder."


def paste_box(text: str = "") -> Panel:
    """A text box that explains whatever is pasted into it. `text` fills it to begin with."""
    layout = {"width": "100%", "max_width": "870px"}
    box = widgets.Textarea(text, placeholder="Paste the error here", rows=8, layout=layout)
    clear = widgets.Button(description="Clear", layout={"width": "max-content"})

    def compute() -> Result:
        # A path that is being typed passes through "/" and "/home".
        if os.path.isdir(os.path.expanduser(box.value)):
            return Note("That is a folder. Press Enter to read every log in it.")
        return explain(box.value) if box.value.strip() else Note(_INVITATION)

    panel = Panel([box, clear], compute)
    box.observe(panel.refresh, "value")
    clear.on_click(lambda _: setattr(box, "value", ""))
    return panel
