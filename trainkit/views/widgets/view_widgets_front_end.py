"""What it takes for a widget to hear a click while a cell runs, and to be seen where threads cannot paint."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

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
