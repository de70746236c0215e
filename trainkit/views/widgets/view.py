"""A widget, and under it a static copy of what it shows.

Each covers for the other. A reloaded page gets its widgets back from the kernel, but no more updates to static output.
A saved notebook keeps static output, but no widgets. The copy is hidden for as long as the widget is on the page.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle

from trainkit.views import html
from trainkit.views.widgets import view_widgets_front_end

Bundle = dict[str, Any]

MOST_ENDED = 20  # each holds a whole report
_ended: deque[widgets.Widget] = deque()

NOTHING: Bundle = {"text/plain": "", "text/html": ""}
# ipywidgets gives a widget the class `jupyter-widgets-disconnected` when its kernel goes.
_STYLE = """<style>
.tk-copy-ID, .jp-OutputArea-child:has(.tk-copy-ID), .output_area:has(.tk-copy-ID), .tk-orphaned,
.tk-view.jupyter-widgets-disconnected .tk-needs-kernel, .tk-view .jupyter-widgets-disconnected::before,
.tk-view.jupyter-widgets-disconnected::before {display: none !important}
.tk-view.jupyter-widgets-disconnected .tk-orphaned {display: block !important}
.tk-view .widget-html, .tk-view .widget-html-content {margin: 0; line-height: normal; min-width: 0}
.tk-view a {color: #3d86d8}
.tk-view .tk-status {opacity: 0}
.tk-view.tk-stale .tk-status {opacity: 0.7; transition: opacity 0.1s 0.3s}
.tk-view.tk-stale .tk-result {opacity: 0.25; transition: opacity 0.1s 0.3s}
</style>"""
_HIDE_MODEL_NOT_FOUND = (
    "<style>.jp-OutputArea-child:has(> .jupyter-widgets.jp-OutputArea-output):not(:has(.jupyter-widgets > *))"
    ":has(+ * .tk-copy) {display: none}</style>"
)


class View:
    def __init__(self, without_kernel: str) -> None:
        """`without_kernel` tells the reader what they are looking at, once the kernel has gone."""
        self._notice = html.card(html.badge("not live", "warn") + html.prose(without_kernel), None)
        self.box = widgets.VBox(layout={"max_width": "878px"}).add_class("tk-view")
        self._id = self.box.model_id
        self._style = _STYLE.replace("ID", self._id)
        self._head = widgets.HTML(f'{self._style}<div class="tk-orphaned">{self._notice}</div>')
        self._copy = NOTHING
        self._handles: list[tuple[DisplayHandle, DisplayHandle]] = []

    def fill(self, parts: Sequence[widgets.Widget]) -> None:
        self.box.children = (self._head, *parts)

    def display(self) -> None:
        model = {"version_major": 2, "version_minor": 0, "model_id": self._id}
        widget, copy = DisplayHandle(), DisplayHandle()
        widget.display(NOTHING | {"application/vnd.jupyter.widget-view+json": model}, raw=True)
        copy.display(self._copy, raw=True)
        self._handles.append((widget, copy))

    def keep(self, shown: Bundle) -> None:
        """Set what a saved notebook shows."""
        body = (
            f'<div class="tk-copy tk-copy-{self._id}">{_HIDE_MODEL_NOT_FOUND}{self._notice}{shown["text/html"]}</div>'
        )
        self._copy = shown | {"text/html": body}
        for _, copy in self._handles:
            copy.update(self._copy, raw=True)

    def end(self, shown: Bundle) -> None:
        """Become static output. A page that was reloaded misses that, so the latest widgets stay and show the same."""
        if self.box not in _ended and self.box.comm is not None:
            _ended.append(self.box)
        if len(_ended) > MOST_ENDED:
            view_widgets_front_end.close(_ended.popleft())
        self._head.value = self._style + shown["text/html"]
        self.fill([])
        for widget, copy in self._handles:
            copy.update(NOTHING, raw=True)
            widget.update(shown, raw=True)
