"""A widget with a static copy of its content, and the handling of clicks while a cell runs.

A reloaded page gets its widgets back from the kernel, but it gets no more updates to static output.
A saved notebook keeps static output, but no widgets. The copy is hidden while the widget is on the page.
"""

import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython
from IPython.display import DisplayHandle

from trainkit.views import html

_listeners: dict[str, Callable[[], object]] = {}  # by comm id


def threads_can_paint() -> bool:
    """Colab shows only what is sent while a cell or a widget's handler runs."""
    return "google.colab" not in sys.modules


def on_arrival(widget: widgets.Widget, callback: Callable[[], object]) -> bool:
    """Call back as soon as the page's message for `widget` arrives, if this kernel allows it.

    The kernel itself handles the message only after the running cell, and under Run All after every cell.
    """
    if _tapped_kernel() is None or widget.comm is None:
        return False
    _listeners[widget.model_id] = callback
    return True


def after_handling(widget: widgets.Widget, callback: Callable[[], object]) -> None:
    """Call back once the kernel has handled a message for `widget`, whether or not that changed anything."""

    def handle(message: Any) -> None:
        try:
            widget._handle_msg(message)
        finally:
            callback()

    widget.comm.on_msg(handle)


def receive() -> None:
    """Call this while waiting in a cell. Before ipykernel 7, no other thread reads the page's messages."""
    kernel = _tapped_kernel()
    if kernel is not None and getattr(kernel, "shell_channel_thread", None) is None:
        import zmq

        kernel.shell_stream.flush(zmq.POLLIN)


def descendants(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    yield widget
    for child in getattr(widget, "children", ()):
        yield from descendants(child)


def close(root: widgets.Widget) -> None:
    """ipywidgets keeps every widget, and its layout and style, until each is closed."""
    for widget in list(descendants(root)):
        if widget.comm is not None:
            _listeners.pop(widget.model_id, None)
        for part in (widget, getattr(widget, "layout", None), getattr(widget, "style", None)):
            if isinstance(part, widgets.Widget):
                part.close()


@contextmanager
def brief_interrupt() -> Iterator[None]:
    """Show Interrupt as one line. It still ends the cell, and with it Run All."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        vars(interrupt)["_render_traceback_"] = lambda: ["Interrupted: the run was stopped."]  # IPython's hook
        raise


@cache
def _tapped_kernel() -> Any:
    """The kernel, once its shell socket shows us each message. None is taken away or reordered."""
    kernel: Any = getattr(get_ipython(), "kernel", None)
    stream: Any = getattr(kernel, "shell_stream", None)
    deliver = getattr(stream, "_recv_callback", None)
    if deliver is None:
        return None

    def peek(frames: list[Any]) -> Any:
        with suppress(Exception):  # whatever happens here, the kernel must get its message
            parts = kernel.session.feed_identities(frames, copy=False)[1]
            message = kernel.session.deserialize(parts, content=False, copy=False)  # checks the signature
            if message["msg_type"] == "comm_msg":
                content = kernel.session.unpack(message["content"])
                if content["data"]["method"] in ("update", "custom") and content["comm_id"] in _listeners:
                    _listeners[content["comm_id"]]()
        return deliver(frames)

    stream._recv_callback = peek  # `on_recv` may be called only from the stream's own thread
    return kernel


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
.tk-unsaved {display: none; animation: tk-appear 0s 1.5s backwards}
[class*="tk-kept-"] .tk-unsaved {display: block}
@keyframes tk-appear {from {visibility: hidden; height: 0; overflow: hidden}}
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

# A new kernel has none of the earlier cells' variables, so running one cell would not be enough.
_HOW_TO_RESUME = "choose Run ▸ Run All Cells, or run the cells above and then this one."
_NOT_SAVED = (
    "The page was reloaded, so this result will not be saved with the notebook. To save it, run the cell again."
)
# JupyterLab opens a link in place only if it is in static output or Markdown, so a widget's link clicks one of those.
_OPEN_IN_PLACE = """document.addEventListener('click', event => {
    const link = event.target.closest('.tk-view a[href$=".ipynb"]');
    const selector = `.jp-RenderedHTMLCommon a[href*="${link?.getAttribute('href')}"]`;
    const same = link?.closest('.jp-Notebook')?.querySelector(selector);
    if (same) { event.preventDefault(); same.click(); }
})"""


def run_in_page(name: str, script: str) -> str:
    """HTML that runs `script` once in each page. A widget's <script> element would not run."""
    once = f"if (!window.{name}) {{ window.{name} = true; {script} }}"
    return f'<img src="data:," hidden style="display:none" onerror="{escape(once)}">'


class View:
    def __init__(self, without_kernel: str) -> None:
        """`without_kernel` is shown when the kernel has stopped. Instructions complete its last sentence."""
        self._notice = _notice("not live", f"{without_kernel} {_HOW_TO_RESUME}")
        self.box = widgets.VBox(layout={"max_width": "878px"}).add_class("tk-view")
        self._id = self.box.model_id
        unsaved = f'<div class="tk-unsaved tk-needs-kernel">{_notice("not saved", _NOT_SAVED)}</div>'
        self._preamble = _STYLE.replace("ID", self._id) + run_in_page("trainkitLinks", _OPEN_IN_PLACE) + unsaved
        self._head = widgets.HTML(f'{self._preamble}<div class="tk-orphaned">{self._notice}</div>')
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
        """Set what a saved notebook shows. The widget says "not saved" unless the page has this version of the copy."""
        version = f"tk-kept-{zlib.crc32(ascii((self._id, shown['text/html'])).encode())}"
        styles = f"{_HIDE_MODEL_NOT_FOUND}<style>.{version} .tk-unsaved {{display: none !important}}</style>"
        body = f'<div class="tk-copy tk-copy-{self._id}">{styles}{self._notice}{shown["text/html"]}</div>'
        self._copy = shown | {"text/html": body}
        for _, copy in self._handles:
            copy.update(self._copy, raw=True)
        self._head._dom_classes = (version,)

    def end(self, shown: Bundle) -> None:
        """Become static output. A page that was reloaded misses that, so the latest widgets stay and show the same."""
        if self.box not in _ended and self.box.comm is not None:
            _ended.append(self.box)
        if len(_ended) > MOST_ENDED:
            close(_ended.popleft())
        self._head.value = self._preamble + shown["text/html"]
        self._head._dom_classes = ("tk-kept-final",) if shown["text/html"] else ()
        self.fill([])
        for widget, copy in self._handles:
            copy.update(NOTHING, raw=True)
            widget.update(shown, raw=True)


def _notice(badge: str, text: str) -> str:
    return html.card(html.badge(badge, "warn") + html.prose(text), None)
