"""How a report or a run shows itself without knowing the views. `trainkit/__init__` fills this in."""

from collections.abc import Callable
from typing import Any

forms: dict[str, Callable[..., Any]] = {}
