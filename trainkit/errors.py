"""The error for input that trainkit cannot use, the argument checks that tools share, and how errors are quoted."""

import math
import textwrap
from collections.abc import Collection, Mapping
from numbers import Integral, Real

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


class BadInput(ValueError):
    """An argument or file cannot be used. The message names it, and the command exits with status 2."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: the message is the whole story, and trainkit's own frames would bury it.
        return [f"BadInput: {self}"]


def first_line(message: str) -> str:
    return textwrap.shorten(message.strip().partition("\n")[0], 200, placeholder=" …")


def require_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise BadInput(f"{name} must be a whole number, {least} or more, not {value!r:.80}")
    if most is not None and int(value) > most:
        raise BadInput(f"{name} is limited to {most:,}, and {value} is over that")
    return int(value)


def require_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise BadInput(f"{name} must be a positive number of seconds, not {value!r:.80}")
    return float(value)


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise BadInput(f"{name} must be True or False, not {value!r:.80}")


def require_callable(name: str, value: object) -> None:
    if not callable(value):
        raise BadInput(f"{name} must be a function, not {type(value).__name__}. Pass it without calling it.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise BadInput(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.80}")


def require_env(env: object) -> dict[str, str]:
    if env is None:
        return {}
    if not (isinstance(env, Mapping) and all(isinstance(part, str) for pair in env.items() for part in pair)):
        raise BadInput(f"env must map names to strings, not {env!r:.80}")
    return dict(env)


def require_dtype(option: str, value: object) -> str | None:
    """torch's name for a dtype, or None for "off". Autocast to float32 is no autocast."""
    name = str(value).lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name in ("off", "none", "false") or (name == "float32" and option != "weights"):
        return None
    if name not in _DTYPES.values():
        raise BadInput(f"{option} must be torch.bfloat16, torch.float16, torch.float32 or None, not {value!r:.80}")
    return name
