"""How a report or a run shows itself without knowing the views. `_FORMS` in `trainkit/__init__` says who draws each."""

from collections.abc import Callable
from typing import Any

forms: dict[str, Callable[..., Any]] = {}
