"""Reproduce, explain and fix PyTorch training failures."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainkit.diagnosing import diagnose as diagnose
    from trainkit.errors import BadInput as BadInput
    from trainkit.gpu_memory.allocator import Allocator as Allocator
    from trainkit.gpu_memory.fit.tool import fit as fit
    from trainkit.gpu_memory.replay.tool import replay as replay
    from trainkit.gradients.tool import check as check
    from trainkit.host_memory.report.curves import compare as compare
    from trainkit.host_memory.tool import watch as watch
    from trainkit.inject.inside import device as device
    from trainkit.inject.inside import mark as mark
    from trainkit.inject.inside import progress as progress
    from trainkit.inject.inside import record as record
    from trainkit.launching import launch as launch
    from trainkit.lessons.drills import drill as drill
    from trainkit.logs.tool import explain as explain
    from trainkit.report import Finding as Finding
    from trainkit.report import Fix as Fix
    from trainkit.report import Report as Report
    from trainkit.report.storage import load as load
    from trainkit.run.handle import Run as Run
    from trainkit.run.source import Source as Source
    from trainkit.views.widgets.fit_panel import fit_panel as fit_panel
    from trainkit.views.widgets.panel import panel as panel
    from trainkit.views.widgets.paste_box import paste_box as paste_box
    from trainkit.views.widgets.scrubber import scrubber as scrubber

__version__ = "0.1.0"

# Names load on first use, so `import trainkit` pays for no tool that goes unused.
_HOMES = {
    "check": "trainkit.gradients.tool",
    "diagnose": "trainkit.diagnosing",
    "explain": "trainkit.logs.tool",
    "fit": "trainkit.gpu_memory.fit.tool",
    "replay": "trainkit.gpu_memory.replay.tool",
    "watch": "trainkit.host_memory.tool",
    "Allocator": "trainkit.gpu_memory.allocator",
    "BadInput": "trainkit.errors",
    "Finding": "trainkit.report",
    "Fix": "trainkit.report",
    "Report": "trainkit.report",
    "Run": "trainkit.run.handle",
    "Source": "trainkit.run.source",
    "compare": "trainkit.host_memory.report.curves",
    "device": "trainkit.inject.inside",
    "drill": "trainkit.lessons.drills",
    "fit_panel": "trainkit.views.widgets.fit_panel",
    "launch": "trainkit.launching",
    "load": "trainkit.report.storage",
    "mark": "trainkit.inject.inside",
    "panel": "trainkit.views.widgets.panel",
    "paste_box": "trainkit.views.widgets.paste_box",
    "progress": "trainkit.inject.inside",
    "record": "trainkit.inject.inside",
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
