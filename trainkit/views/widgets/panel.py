"""Controls that re-run something, with the result underneath. The cell that shows them does not block."""

import inspect
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle, display

from trainkit.errors import BadInput, require_callable
from trainkit.report import Report
from trainkit.report.exhibits import Exhibit, Listing, Note
from trainkit.runner.run import Run
from trainkit.views.render import html
from trainkit.views.widgets import live
from trainkit.views.widgets.run_widget import RunWidget

Result = Run | Report | Exhibit | Sequence[Exhibit] | None

_WITHOUT_KERNEL = "Run this cell to get its controls."
# Reopened without its kernel, a widget is a bare "model not found". The result under it still reads well.
_HIDE_DEAD_CONTROLS = (
    '<span class="tk-panel-result"></span><style>.jp-OutputArea:has(.tk-panel-result) '
    ".jp-OutputArea-output.jupyter-widgets:not(:has(*)){display:none}</style>"
)


class Panel:
    """Shows what `compute()` returns, and computes again at each `refresh()`. Only the latest request counts."""

    def __init__(self, controls: Sequence[widgets.Widget], compute: Callable[[], Result]) -> None:
        self.controls = list(controls)
        self._compute = compute
        self._busy = widgets.Label(style={"text_color": "#7b838d"})
        layout = {"flex_flow": "row wrap", "align_items": "center", "max_width": "878px", "grid_gap": "2px 14px"}
        self._box = widgets.Box([*controls, self._busy], layout=layout).add_class("tk-panel")
        self._handles: list[DisplayHandle] = []
        self._data: dict[str, Any] = live.NOTHING
        self._widget: RunWidget | None = None
        self._result: Any = None
        self._error: Exception | None = None
        self._run: Run | None = None
        self._lock = threading.RLock()
        self._wanted, self._idle = False, threading.Event()
        self._idle.set()
        self.refresh()

    def refresh(self, *_: object) -> None:
        with self._lock:
            self._wanted = True
            if self._run is not None:
                self._run.session.stop()
            if self._idle.is_set():
                self._idle.clear()
                self._busy.value = "working…"
                threading.Thread(target=self._work, name="trainkit-panel", daemon=True).start()

    def wait(self, timeout: float | None = None) -> Any:
        """The result for the controls as they stand: a run's report, or whatever else was computed."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        try:
            while not self._idle.wait(0.05):
                if time.monotonic() > deadline:
                    raise TimeoutError("the panel is still working")
                if widget := self._widget:
                    widget.repaint()
        except KeyboardInterrupt:
            if run := self._run:
                run.stop()
            raise
        self._show(self._data)  # again from this thread, for front ends that ignore the others
        if self._error is not None:
            raise self._error
        return self._result

    def settings(self) -> str:
        """The controls' values in words, kept with the result for when the controls are gone."""
        return ""

    def _ipython_display_(self) -> None:
        fallback = {"text/plain": _WITHOUT_KERNEL, "text/html": html.card(html.small(_WITHOUT_KERNEL), None)}
        display(self._box._repr_mimebundle_() | fallback, raw=True)
        with self._lock:
            self._handles.append(DisplayHandle())
            self._handles[-1].display(self._data, raw=True)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._wanted:
                    self._busy.value = ""
                    self._idle.set()
                    return
                self._wanted = False
            settings = self.settings()
            try:
                self._result, self._error = self._finish(self._compute()), None
                data = html.bundle(_showable(self._result))
            except Exception as error:
                self._result, self._error = None, error
                problem = Note(str(error)) if isinstance(error, BadInput) else Listing(traceback.format_exc())
                data = html.bundle([problem])
            if not self._wanted:
                data["text/html"] = _HIDE_DEAD_CONTROLS + html.card(html.small(settings), None) + data["text/html"]
                self._show(data)
            if self._widget is not None:
                self._widget.close()
                self._widget = None

    def _finish(self, result: Result) -> Any:
        if not isinstance(result, Run):
            return result
        with self._lock:
            self._run = result
            if self._wanted:
                result.session.stop()
        if not result.done.wait(live.QUIET_SECONDS) and not self._wanted:
            self._widget, data = live.new_widget(result)
            self._show(data)
        while not result.done.wait(live.TICK_SECONDS):
            if self._widget is not None:
                self._widget.repaint()
        self._run = None
        return result.report

    def _show(self, data: dict[str, Any]) -> None:
        with self._lock:
            self._data = data
            for handle in self._handles:
                handle.update(data, raw=True)


class KeywordPanel(Panel):
    """A panel with one control for each keyword of a function."""

    def __init__(self, fn: Callable[..., Result], controls: dict[str, Any]) -> None:
        self._named = controls
        self._setting = False
        for control in controls.values():
            control.observe(self._on_change, "value")
        super().__init__(list(controls.values()), lambda: fn(**self.values))

    @property
    def values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self._named.items()}

    def set(self, **values: Any) -> "KeywordPanel":
        """Move controls from code, and compute once for all of them."""
        if unknown := sorted(set(values) - set(self._named)):
            raise BadInput(f"The panel has no control {unknown[0]!r}. It has {', '.join(self._named)}.")
        self._setting = True
        try:
            for name, value in values.items():
                self._named[name].value = value
        finally:
            self._setting = False
            self.refresh()
        return self

    def settings(self) -> str:
        shown = {name: getattr(control, "label", None) or control.value for name, control in self._named.items()}
        return " · ".join(f"{name} = {value}" for name, value in shown.items())

    def _on_change(self, _: object) -> None:
        if not self._setting:
            self.refresh()


def panel(fn: Callable[..., Result], /, **controls: Any) -> KeywordPanel:
    """Controls for `fn`'s keywords, over the run, report or exhibits that it returns.

    As with `ipywidgets.interact`, a bool is a check box, `(low, high)` a slider and a list a menu.
    """
    require_callable("fn", fn)
    parameters = inspect.signature(fn).parameters
    made = {}
    for name, short_form in controls.items():
        default = parameters[name].default if name in parameters else inspect.Parameter.empty
        control = widgets.interactive.widget_from_abbrev(short_form, default)
        if not isinstance(control, widgets.DOMWidget):
            raise BadInput(f"{name} must be a bool, a (low, high) pair, a list or a widget, not {short_form!r:.80}")
        if control is not short_form:
            _tidy(control)
        control.description = control.description or name
        made[name] = control
    return KeywordPanel(fn, made)


def _tidy(control: Any) -> None:
    control.style.description_width = "initial"
    control.layout.width = "260px" if control.has_trait("readout") else "max-content"
    for trait in ("continuous_update", "indent"):
        if control.has_trait(trait):
            setattr(control, trait, False)


def _showable(result: Any) -> Report | list[Exhibit]:
    if isinstance(result, Report):
        return result
    parts = [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
    return [
        part if isinstance(part, Exhibit) else Listing(part if isinstance(part, str) else repr(part)) for part in parts
    ]
