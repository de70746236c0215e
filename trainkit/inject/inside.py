"""What code running in a rank can tell the live view. Elsewhere these calls do nothing."""

import math
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.errors import BadInput
from trainkit.inject import journal

if TYPE_CHECKING:
    import torch

MOST_WAITING = 2000


@dataclass
class _Link:
    pid: int | None = None
    scratch: Path | None = None
    device: str = "cpu"
    epochs: int | None = None  # that the built-in script was asked to run
    progress: tuple[int, int | None] | None = None
    values: list[tuple[float, dict[str, float | None]]] = field(default_factory=list)
    lock: threading.RLock = field(default_factory=threading.RLock)


link = _Link()


def device() -> "torch.device":
    """The device that this rank was given, and the CPU outside a run."""
    import torch

    return torch.device(link.device)


def progress(step: int, steps: int | None = None) -> None:
    """Show that `step` of `steps` are done. It is cheap enough to call at every step."""
    link.progress = (int(step), None if steps is None else int(steps))


def mark(label: str = "") -> None:
    """Draw a line across the curves, such as at the start of an epoch."""
    if link.pid == os.getpid():
        journal.tell("mark", (time.time(), str(label)))


def record(**values: Any) -> None:
    """Add a point to a live curve for each keyword. Names that end in `_bytes` are drawn as sizes."""
    point: dict[str, float | None] = {}
    for name, value in values.items():
        try:
            number = math.nan if value is None else float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            raise BadInput(f"record() takes single numbers, and {name} is {value!r:.60}") from None
        point[name] = number if math.isfinite(number) else None
    if link.pid == os.getpid():
        with link.lock:
            link.values.append((time.time(), point))
            if len(link.values) >= MOST_WAITING:
                flush()


def scratch_dir() -> Path:
    """A folder that the run's processes share, removed when the run ends."""
    if link.scratch is None:
        raise RuntimeError("scratch_dir() exists only in a rank and in the workers that it forks")
    return link.scratch


def flush() -> None:
    """Send what `progress` and `record` have gathered."""
    with link.lock:
        latest, link.progress = link.progress, None
        values, link.values = link.values, []
        if latest is not None:
            journal.tell("progress", latest)
        if values:
            journal.tell("values", values)
