"""A box to paste a log into, with its explanation underneath."""

import os
import textwrap

import ipywidgets as widgets

from trainkit.exhibits import Note
from trainkit.logs.tool import explain
from trainkit.report.masking import mask
from trainkit.units import MiB, format_bytes
from trainkit.views.widgets.panel import Panel, Result
from trainkit.views.widgets.view import run_in_page

LARGEST_PASTE = 8 * MiB  # Jupyter's server drops the connection at a message of 10 MiB
_INVITATION = "Paste a traceback or a whole log above, or type the path of a log file or folder."
_TOO_LONG = f"[That paste was over {format_bytes(LARGEST_PASTE)}]"
# Only the page can catch such a paste, since it would never reach the kernel.
_GUARD = f"""document.addEventListener('input', ({{target}}) => {{
    if (target.closest('.tk-paste') && new Blob([JSON.stringify(target.value)]).size > {LARGEST_PASTE})
        target.value = '{_TOO_LONG}';
}}, true)"""


class PasteBox(Panel):
    def __init__(self, text: str) -> None:
        layout = {"width": "100%", "max_width": "870px"}
        self._box = widgets.Textarea(text, placeholder="Paste the error here", rows=5, layout=layout)
        self._box.add_class("tk-paste").observe(self.refresh, "value")
        clear = widgets.Button(description="Clear", layout={"width": "max-content"})
        clear.on_click(lambda _: setattr(self._box, "value", ""))
        guard = widgets.HTML(run_in_page("trainkitPaste", _GUARD))
        super().__init__([self._box, clear, guard], self._explain)

    def settings(self) -> str:
        last_line = mask(self._box.value.strip().rpartition("\n")[2][:1000])
        return last_line and f"For the text that ends: {textwrap.shorten(last_line, 120, placeholder='…')}"

    def _explain(self) -> Result:
        text = self._box.value
        if _TOO_LONG in text:
            return Note("That text is too long to paste. Save it as a file, and type the file's path here.")
        if not text.strip():
            return Note(_INVITATION)
        if "\n" in text.strip():
            return explain(text)
        line = _without_quotes(text)
        # A path that is being typed passes through "/" and "/home".
        if os.path.isdir(os.path.expanduser(line)) and not text.endswith("\n"):
            return Note("That is a folder. Press Enter to read every log in it.")
        return explain(line)


def paste_box(text: str = "") -> Panel:
    """A text box that explains whatever is pasted into it. `text` fills it to begin with."""
    return PasteBox(text)


def _without_quotes(line: str) -> str:
    """File managers copy a path in quotes, and terminals with its spaces escaped."""
    bare = line.strip().strip("\"'“”‘’") or line
    unescaped = bare.replace("\\ ", " ")
    return unescaped if os.path.exists(os.path.expanduser(unescaped)) else bare
