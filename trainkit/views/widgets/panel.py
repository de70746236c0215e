"""Controls that re-run something, with the result underneath. The cell that shows them does not block."""

import inspect
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
from traitlets import TraitError

from trainkit.errors import BadInput, require_callable
from trainkit.exhibits import Curves, Exhibit, Listing, Note
from trainkit.report import Report
from trainkit.run import machine
from trainkit.run.handle import Run
from trainkit.run.history import HOST_MEMORY
from trainkit.views import html
from trainkit.views.widgets import live, view
from trainkit.views.widgets.live import RunWidget, stop_once
from trainkit.views.widgets.view import NOTHING, Bundle, View

Result = Run | Report | Exhibit | Sequence[Exhibit] | None

_POLL_SECONDS = 0.05
_SHORTEST_CHARTED_SECONDS = 5
_WITHOUT_KERNEL = "This is a stored result. To use the controls,"


class Panel:
    """Shows what `compute()` returns, and computes again at each `refresh()`.

    A result fades when it no longer matches the controls.
    """

    shows_picture_first = True  # near the controls
    shows_every_result = False  # even an outdated one, because it states its own position

    def __init__(self, controls: Sequence[widgets.Widget], compute: Callable[[], Result]) -> None:
        self.controls = list(controls)
        self._compute = compute
        self._status = widgets.Label().add_class("tk-status")
        layout = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "2px 14px"}
        self._bar = widgets.Box([*controls, self._status], layout=layout).add_class("tk-needs-kernel")
        self._shown = widgets.HTML().add_class("tk-result")
        self._view = View(_WITHOUT_KERNEL)
        self._view.box.add_class("tk-panel")
        self._data, self._kept, self._settings = NOTHING, NOTHING, ""
        self._result: Any = None
        self._error: Exception | None = None
        self._run: Run | None = None
        self._widget: RunWidget | None = None
        self._widget_run: Run | None = None
        self._lock, self._painting = threading.RLock(), threading.RLock()
        self._wanted = self._is_queued = self._is_displayed = False
        self._idle = threading.Event()
        self._idle.set()
        if machine.in_kernel():
            for control in (each for root in controls for each in view.descendants(root)):
                view.on_arrival(control, self._on_arrival)
                view.after_handling(control, self._on_handled)
        self.refresh()

    def refresh(self, *_: object) -> None:
        with self._lock:
            self._wanted = True
            if self._run is not None:
                stop_once(self._run)
            if self._idle.is_set():
                self._idle.clear()
                threading.Thread(target=self._work, name="trainkit-panel", daemon=True).start()
        self._paint_status()
        if self._is_displayed and not view.threads_can_paint():
            self._follow()

    def wait(self, timeout: float | None = None) -> Any:
        """The result for the controls as they stand: a run's report, or whatever else was computed."""
        self._follow(timeout)
        if self._error is not None:
            raise self._error
        return self._result

    def settings(self) -> str:
        """The controls' values in words, kept with the result for when the controls are gone."""
        return ""

    def _ipython_display_(self) -> None:
        self._paint()
        with self._painting:
            self._view.display()
            self._is_displayed = True
        if not view.threads_can_paint():
            self._follow()

    def _on_arrival(self) -> None:
        is_dragged = self.shows_every_result and not self._idle.is_set()  # fading at each move would cost frames
        if view.threads_can_paint() and not is_dragged:
            self._is_queued = True
            self._paint_status()

    def _on_handled(self) -> None:
        self._is_queued = False
        self._paint_status()

    def _follow(self, timeout: float | None = None) -> None:
        """Paint from this thread until the result is there, for front ends that ignore the others."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with view.brief_interrupt():
            try:
                while not self._idle.wait(_POLL_SECONDS):
                    if time.monotonic() > deadline:
                        raise TimeoutError("the panel is still working")
                    if threading.current_thread() is threading.main_thread():
                        view.receive()
                    self._paint()
            except KeyboardInterrupt:
                if run := self._run:
                    run.stop()
                    self._idle.wait(live.QUIET_SECONDS)
                raise
            finally:
                self._kept = NOTHING
                self._paint()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._wanted:
                    self._idle.set()
                    break
                self._wanted = False
            settings = self.settings()
            try:
                self._result, self._error = self._finish(self._compute()), None
                is_worth_showing = self.shows_every_result or not self._wanted
                data = _bundle(self._result, self.shows_picture_first) if is_worth_showing else None
            except Exception as error:
                self._result, self._error = None, error
                problem = Note(str(error)) if isinstance(error, BadInput) else Listing(traceback.format_exc())
                data = html.bundle([problem])
            with self._painting:
                self._run = None
                if data is not None:
                    self._data, self._settings = data, settings
            self._paint_from_thread()
        self._paint_from_thread()

    def _finish(self, result: Result) -> Any:
        if not isinstance(result, Run):
            return result
        with self._lock:
            self._run = result
            if self._wanted:
                stop_once(result)
        while not result.done.wait(live.TICK_SECONDS):
            self._paint_from_thread()
        return result.report

    def _paint_from_thread(self) -> None:
        if view.threads_can_paint():
            self._paint()

    def _paint(self) -> None:
        with self._painting:
            run = self._run
            run = run if run and run.seconds > live.QUIET_SECONDS else None
            leaving = self._widget if run is not self._widget_run else None
            if run is not self._widget_run:
                self._widget, self._widget_run = RunWidget(run, self._keep_unfinished) if run else None, run
            if self._widget:
                self._widget.repaint()
            self._shown.value = self._data["text/html"]
            self._view.fill([self._bar, self._widget.box if self._widget else self._shown])
            self._paint_status()
            if leaving:
                view.close(leaving.box)
            if self._idle.is_set() and self._kept is not self._data:
                self._keep(self._data, self._settings)

    def _paint_status(self) -> None:
        with self._lock:
            is_behind = self._is_queued or not (self._idle.is_set() or self.shows_every_result)
            if is_behind and not self.shows_every_result:
                self._status.value = "waiting for the running cell…" if self._is_queued else "working…"
            (self._view.box.add_class if is_behind else self._view.box.remove_class)("tk-stale")

    def _keep_unfinished(self, so_far: Bundle) -> None:
        self._keep(so_far, f"{self.settings()} (the run had not ended)")

    def _keep(self, data: Bundle, settings: str) -> None:
        self._kept = data
        self._view.keep(data | {"text/html": html.card(html.small(settings), None) + data["text/html"]})


class KeywordPanel(Panel):
    """A panel with one control for each keyword of a function."""

    def __init__(self, fn: Callable[..., Result], controls: dict[str, Any], shows_picture_first: bool = True) -> None:
        self._named, self.shows_picture_first = controls, shows_picture_first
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
        values = {name: _accepted(name, self._named[name], value) for name, value in values.items()}
        self._setting = True
        try:
            for name, value in values.items():
                self._named[name].value = value
        except TraitError as error:
            raise BadInput(f"{name} cannot be {value!r:.80}. {error}") from None
        finally:
            self._setting = False
            self.refresh()
        return self

    def settings(self) -> str:
        shown = {name: getattr(control, "label", None) or control.value for name, control in self._named.items()}
        return " · ".join(f"{name} = {value}" for name, value in shown.items() if value != "")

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


def _accepted(name: str, control: Any, value: Any) -> Any:
    """A menu's entry may be spelled with other case and spaces. A slider would silently move to its nearest end."""
    if control.has_trait("label"):
        entries = dict(zip(control._options_labels, control._options_values, strict=True))
        spelled = {label.replace(" ", "").lower(): entry for label, entry in entries.items()}
        if value in entries.values():
            return value
        if (key := str(value).replace(" ", "").lower()) in spelled:
            return spelled[key]
        raise BadInput(f"{name} must be one of {', '.join(map(repr, entries))}, not {value!r:.80}")
    if control.has_trait("max") and isinstance(value, int | float) and not control.min <= value <= control.max:
        raise BadInput(f"{name} must be from {control.min} to {control.max}, not {value}")
    return value


def _tidy(control: Any) -> None:
    control.style.description_width = "initial"
    control.layout.width = "220px" if control.has_trait("readout") else "max-content"
    for trait in ("continuous_update", "indent"):
        if control.has_trait(trait):
            setattr(control, trait, False)


def _bundle(result: Any, picture_first: bool) -> Bundle:
    """For `launch`, the error comes first, and a short run has no chart of its host memory."""
    if not isinstance(result, Report) or result.verb != "launch":
        return html.bundle(_showable(result), picture_first=picture_first)
    if (result.facts.get("seconds") or 0) < _SHORTEST_CHARTED_SECONDS:
        kept = [each for each in result.exhibits if not (isinstance(each, Curves) and each.title == HOST_MEMORY)]
        result = replace(result, exhibits=[*kept])
    facts = result.findings[0].facts if result.findings else {}
    data = html.bundle(result, picture_first=picture_first and not result.findings)
    if "exception" in facts and "message" in facts:
        error = html.bundle([Listing(f"{facts['exception']}: {facts['message']}")])
        data |= {kind: f"{error[kind]}\n{data[kind]}" for kind in error}
    return data


def _showable(result: Any) -> Report | list[Exhibit]:
    if isinstance(result, Report):
        return result
    parts = [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
    return [
        part if isinstance(part, Exhibit) else Listing(part if isinstance(part, str) else repr(part)) for part in parts
    ]
