"""Reproduce, explain and fix PyTorch training failures."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainkit.allocator.model import Allocator as Allocator
    from trainkit.errors import BadInput as BadInput
    from trainkit.lessons.drills import drill as drill
    from trainkit.observers.inside import device as device
    from trainkit.observers.inside import mark as mark
    from trainkit.observers.inside import progress as progress
    from trainkit.observers.inside import record as record
    from trainkit.report import Finding as Finding
    from trainkit.report import Fix as Fix
    from trainkit.report import Report as Report
    from trainkit.report.storage import load as load
    from trainkit.runner.run import Run as Run
    from trainkit.runner.source import Source as Source
    from trainkit.verbs.check.verb import check as check
    from trainkit.verbs.diagnose.verb import diagnose as diagnose
    from trainkit.verbs.explain.verb import explain as explain
    from trainkit.verbs.fit.verb import fit as fit
    from trainkit.verbs.launch import launch as launch
    from trainkit.verbs.replay.verb import replay as replay
    from trainkit.verbs.watch.reporting.overlay import compare as compare
    from trainkit.verbs.watch.verb import watch as watch
    from trainkit.views.widgets.fit_panel import fit_panel as fit_panel
    from trainkit.views.widgets.panel import panel as panel
    from trainkit.views.widgets.paste_box import paste_box as paste_box
    from trainkit.views.widgets.scrubber import scrubber as scrubber

__version__ = "0.1.0"

# Names load on first use, so `import trainkit` pays for no verb that goes unused.
_HOMES = {
    "check": "trainkit.verbs.check.verb",
    "diagnose": "trainkit.verbs.diagnose.verb",
    "explain": "trainkit.verbs.explain.verb",
    "fit": "trainkit.verbs.fit.verb",
    "replay": "trainkit.verbs.replay.verb",
    "watch": "trainkit.verbs.watch.verb",
    "Allocator": "trainkit.allocator.model",
    "BadInput": "trainkit.errors",
    "Finding": "trainkit.report",
    "Fix": "trainkit.report",
    "Report": "trainkit.report",
    "Run": "trainkit.runner.run",
    "Source": "trainkit.runner.source",
    "compare": "trainkit.verbs.watch.reporting.overlay",
    "device": "trainkit.observers.inside",
    "drill": "trainkit.lessons.drills",
    "fit_panel": "trainkit.views.widgets.fit_panel",
    "launch": "trainkit.verbs.launch",
    "load": "trainkit.report.storage",
    "mark": "trainkit.observers.inside",
    "panel": "trainkit.views.widgets.panel",
    "paste_box": "trainkit.views.widgets.paste_box",
    "progress": "trainkit.observers.inside",
    "record": "trainkit.observers.inside",
    "scrubber": "trainkit.views.widgets.scrubber",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext trainkit`."""
    from trainkit.magic import register

    register(shell)
