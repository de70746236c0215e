"""Evidence as plain data. A tool describes a table or a picture here, and every view can draw it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Basis = Literal["measured", "recorded", "modelled"]
Unit = Literal["bytes", "seconds", "count", "number"]
Color = Literal["blue", "orange", "green", "red", "purple", "teal", "yellow", "pink", "brown", "grey", "pale"]
Tone = Literal["good", "bad", "warn", "quiet", ""]


class _Displayed:
    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        from trainkit.views.html import bundle

        return bundle([self])  # type: ignore[list-item]


@dataclass
class Note(_Displayed):
    """A paragraph. `Backticks` mark code; nothing else is markup."""

    text: str
    title: str = ""
    folded: bool = False


@dataclass
class Listing(_Displayed):
    """Text shown exactly as it is: source, a traceback, output, or with `diff` lines that start with + and -."""

    text: str
    title: str = ""
    diff: bool = False
    folded: bool = False


@dataclass
class Table(_Displayed):
    """Formatted cells, in which `backticks` mark code. `basis` is None only for a table without figures."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    basis: Basis | None
    tones: list[Tone] = field(default_factory=list)  # one per row, or none
    caption: str = ""
    folded: bool = False


@dataclass
class Line:
    """One curve. A None in `y` was not measured, and is drawn as a gap."""

    label: str
    x: list[float]
    y: list[float | None]
    color: Color | None = None
    dashed: bool = False


@dataclass
class Mark:
    """A labelled position on an axis."""

    at: float
    label: str = ""


@dataclass
class Curves(_Displayed):
    """Lines over time or steps, with `marks` across the x axis (epochs) and `levels` across y (limits)."""

    title: str
    lines: list[Line]
    basis: Basis
    x_label: str = "seconds"
    unit: Unit = "bytes"
    marks: list[Mark] = field(default_factory=list)
    levels: list[Mark] = field(default_factory=list)
    caption: str = ""
    folded: bool = False


@dataclass
class Span:
    """A stretch of a lane. `kind` is a key of the picture's legend; `label` is written inside if it fits."""

    start: float
    size: float
    kind: str
    label: str = ""


@dataclass
class Lane:
    label: str
    spans: list[Span]


@dataclass
class Lanes(_Displayed):
    """Rows of coloured spans: a segment map, a stacked bar, or with `dots` a timeline of events."""

    title: str
    lanes: list[Lane]
    legend: dict[str, Color]
    basis: Basis
    x_label: str = ""
    unit: Unit = "bytes"
    marks: list[Mark] = field(default_factory=list)
    dots: bool = False
    caption: str = ""
    folded: bool = False


Exhibit = Note | Listing | Table | Curves | Lanes
