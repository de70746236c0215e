"""Reading and writing sizes, durations and counts. Records hold plain bytes and seconds."""

import math
import re
from collections.abc import Iterable, Sequence
from numbers import Real

from trainkit.errors import BadInput

KiB, MiB, GiB, TiB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
BYTE_UNITS = (("TiB", TiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB), ("B", 1))
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def parse_size(value: object, name: str = "size") -> int:
    """Bytes from a number or from text such as "24GiB". GB means GiB, as it does on a GPU's box."""
    size = 0.0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        size = float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())
    elif isinstance(value, Real) and not isinstance(value, bool):
        size = float(value)
    if not 1 <= size < math.inf:
        raise BadInput(f'{name} must be a positive number of bytes or a size such as "24GiB", not {value!r:.80}')
    return round(size)


def byte_unit(size: float) -> tuple[str, int]:
    """The largest unit that `size` fills, and its bytes."""
    return next((unit for unit in BYTE_UNITS if abs(size) >= unit[1]), BYTE_UNITS[-1])


def format_bytes(size: float | None) -> str:
    if size is None:
        return "unknown"
    name, unit = byte_unit(size)
    scaled = size / unit
    decimals = 0 if unit == 1 or abs(scaled) >= 100 else 1 if abs(scaled) >= 10 else 2
    return f"{scaled:,.{decimals}f} {name}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    for name, unit in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.{1 if seconds < 10 * unit else 0}f} {name}"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def plural(count: int, noun: str, many: str | None = None) -> str:
    """`1 rank`, `2 ranks`."""
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0 and 1`, `ranks 0–7`."""
    *rest, last = sorted(ranks)
    if not rest:
        return f"rank {last}"
    if len(rest) > 2 and last - rest[0] == len(rest):
        return f"ranks {rest[0]}–{last}"
    return f"ranks {', '.join(map(str, rest))} and {last}"


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def listed(names: Sequence[str], most: int) -> str:
    """Such as "`a`, `b` and 3 more"."""
    shown = ", ".join(f"`{name}`" for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
