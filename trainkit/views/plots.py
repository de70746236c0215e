"""Curves and lanes as PNG pictures: transparent, in colours that read on a light page and on a dark one."""

import io
import re
import threading
from collections import OrderedDict
from dataclasses import replace
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from trainkit.exhibits import Curves, Lanes, Line, Mark, Unit
from trainkit.units import byte_unit
from trainkit.views.outline import printable

# Okabe and Ito's hues, which stay apart in the common forms of colour blindness. Shapes tell the rest apart.
COLORS = {
    "blue": "#3d86d8",
    "orange": "#e69f00",
    "green": "#009e73",
    "red": "#dc4a26",
    "purple": "#9a6fd6",
    "teal": "#56b4e9",
    "pink": "#cc79a7",
    "yellow": "#b5ad1e",
    "brown": "#a87b5a",
    "grey": "#8a9099",
    "pale": "#8a909947",
}
SHAPES = "os^DvP*<>h"
_DOT_SHAPES = {"red": "X", "teal": "D", "grey": "s"}
INK, GRID = "#828a94", "#80808033"
WIDTH, DPI = 7.5, 144  # inches, and half as many pixels again as the page shows
CHARACTER, LEGEND_ROW = 0.068, 0.19  # inches
MOST_LANES = 60
REMEMBERED = 32
MARKERS_PER_LINE = 7
CLOSE = 0.02  # of the height of the axes: lines that are nearer hide each other
NARROWEST_RANGE = 0.2  # of the highest value: zooming in any further would make noise look like growth
# Users' text is never TeX or mathtext, whatever it holds and whatever their matplotlibrc says.
_TEXT: dict[str, Any] = {"color": INK, "fontsize": 8.5, "family": "DejaVu Sans", "parse_math": False, "usetex": False}
_SMALL_TEXT: dict[str, Any] = _TEXT | {"fontsize": 7.5}
_ACROSS = {"left": "l", "center": "m", "right": "r"}  # matplotlib's alignments, as Pillow's anchors
_DOWN = {"top": "a", "center": "m", "center_baseline": "m", "baseline": "s", "bottom": "d"}

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")

Key = tuple[str, dict[str, Any]]  # a legend's label, and the style of its sample

_lock = threading.Lock()  # all pictures are drawn on one figure
_drawn: OrderedDict[str, bytes] = OrderedDict()


class ShortCurves(Curves):
    """Drawn at a small height, for a view that has several pictures on one screen."""


class ShortLanes(Lanes):
    """Drawn with narrow rows, for a view that has several pictures on one screen."""


def png(picture: Curves | Lanes, live: bool = False) -> bytes:
    """A `live` frame is encoded for speed. Any other is encoded for size, and remembered."""
    with _lock:
        if live:
            return _encode(_draw(picture), compress_level=1)
        key = repr(picture)
        if key not in _drawn:
            _drawn[key] = _encode(_draw(picture).quantize(128, Image.Quantize.FASTOCTREE))
            if len(_drawn) > REMEMBERED:
                _drawn.popitem(last=False)
        return _drawn[key]


def _encode(image: Image.Image, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "png", **options)
    return file.getvalue()


def _draw(picture: Curves | Lanes) -> Image.Image:
    picture = _with_stand_ins(picture)
    figure = _curves(picture) if isinstance(picture, Curves) else _lanes(picture)
    canvas = FigureCanvasAgg(figure)
    texts = [*figure.texts, *figure.axes[0].texts]
    for text in texts:
        text.set_visible(False)
    canvas.draw()
    image = Image.frombytes("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba()))
    for text in texts:
        _write(image, text)
    return image


def _write(image: Image.Image, text: Text) -> None:
    """With Pillow, since matplotlib would spend two fifths of a frame's time on its words."""
    x, y = text.get_transform().transform(text.get_unitless_position())
    anchor = _ACROSS[text.get_horizontalalignment()] + _DOWN[text.get_verticalalignment()]
    place = round(x), round(image.height - y)
    ImageDraw.Draw(image).text(place, text.get_text(), str(text.get_color()), _font(text.get_fontsize()), anchor)


@cache
def _font(points: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), round(points * DPI / 72))


def _curves(curves: Curves) -> Figure:
    taken = {line.color for line in curves.lines}
    spare = cycle([color for name, color in COLORS.items() if name not in {*taken, "grey", "pale"}] or [INK])
    colors = [COLORS[line.color] if line.color else next(spare) for line in curves.lines]
    styles: list[dict[str, Any]] = [
        {"color": color, "linestyle": "--" if line.dashed else "-", "marker": shape, "markersize": 4.5}
        for line, color, shape in zip(curves.lines, colors, cycle(SHAPES))
    ]
    keys = [(line.label, style) for line, style in zip(curves.lines, styles, strict=True)]
    figure, axes = _frame(0.6 if isinstance(curves, ShortCurves) else 1.75, 0.8, keys, curves.x_label)
    xs = [x for line in curves.lines for x in line.x] or [0]
    low, high = y_range(curves)
    for index, (line, style) in enumerate(zip(curves.lines, styles, strict=True)):
        covering = sum(_is_hidden(line, later, CLOSE * (high - low)) for later in curves.lines[index + 1 :])
        # Each line has its markers at other places, so they show where lines run together.
        stride = max(len(curves.lines), len(line.x) // MARKERS_PER_LINE) if len(line.x) > 12 else 1
        markers = (index * stride // len(curves.lines), stride)
        ys = np.array(line.y, dtype=float)
        axes.plot(line.x, ys, linewidth=1.5 + 2.2 * min(covering, 2), markevery=markers, **style)
    span = max(xs) - min(xs) or 1
    whole = all(float(x).is_integer() for x in xs)
    _scale(axes, "x", min(xs) - span * 0.01, min(xs) + span * 1.01, "count" if whole else "number")
    _scale(axes, "y", low, high, curves.unit)
    for level in curves.levels:
        axes.axhline(level.at, color=COLORS["red"], linewidth=1, linestyle=":")
        axes.text(0.005, level.at, _label(level.label, 70), va="bottom", transform=axes.get_yaxis_transform(), **_TEXT)
    _marks(axes, curves.marks, inside=True)
    return figure


def y_range(curves: Curves) -> tuple[float, float]:
    """From zero, unless the lines are all so far above it that their differences would be lost."""
    values = [y for line in curves.lines for y in line.y if y is not None] + [level.at for level in curves.levels]
    least, most = min(values, default=0), max(values, default=0)
    if least > most / 2 > 0:
        span = max(most - least, NARROWEST_RANGE * most)
        middle = (least + most) / 2
        return middle - 0.58 * span, middle + 0.66 * span
    low, high = min(0, least) * 1.1, max(0, most) * 1.14 or (0 if least < 0 else 1)
    return low - 0.03 * (high - low), high  # a line at zero is then drawn whole


def _is_hidden(line: Line, other: Line, close: float) -> bool:
    """Whether most of it lies under the other, as the curves of two ranks often do."""
    if not line.x or not other.x:
        return False
    above = np.interp(line.x, other.x, np.array(other.y, dtype=float), left=np.nan, right=np.nan)
    return bool(np.mean(np.abs(above - np.array(line.y, dtype=float)) <= close) > 0.5)


def _lanes(picture: Lanes) -> Figure:
    lanes = picture.lanes[:MOST_LANES]
    labels = [_label(lane.label, 38) for lane in lanes]
    if len(picture.lanes) > MOST_LANES:
        labels.append(f"and {len(picture.lanes) - MOST_LANES:,} more")
    present = {span.kind for lane in lanes for span in lane.spans}
    colors = {kind: COLORS[color] for kind, color in picture.legend.items() if kind in present}
    shapes = {kind: _DOT_SHAPES.get(picture.legend[kind], "o") if picture.dots else "s" for kind in colors}
    swatch: dict[str, Any] = {"linestyle": "", "markersize": 7, "markeredgewidth": 0}
    keys: list[Key] = [(kind, {"color": color, "marker": shapes[kind], **swatch}) for kind, color in colors.items()]
    row = 0.38 if len(labels) <= 3 and not picture.dots else 0.21 if len(labels) <= 16 else 0.15
    row = 0.135 if isinstance(picture, ShortLanes) else row
    left = 0.25 + CHARACTER * max(map(len, labels), default=0)
    headroom = 0.16 if any(mark.label for mark in picture.marks) else 0
    figure, axes = _frame(row * max(1, len(labels)) + 0.08, left, keys, picture.x_label, headroom)
    spans = [(y, span) for y, lane in enumerate(lanes) for span in lane.spans]
    fills = [colors.get(span.kind, INK) for _, span in spans]
    edges = [s.start for _, s in spans] + [s.start + s.size for _, s in spans] + [mark.at for mark in picture.marks]
    low, high = min([0, *edges]), max([0, *edges]) or 1
    if picture.dots:
        for kind in sorted(present):
            places = [(s.start + s.size / 2, y) for y, s in spans if s.kind == kind]
            axes.plot(*np.transpose(places), color=colors.get(kind, INK), marker=shapes.get(kind, "o"), **swatch)
        axes.hlines(range(len(lanes)), low - 1, high * 2 + 1, color=GRID, linewidth=0.8, zorder=0)
        low, high = min(edges, default=0) - (high - low) * 0.03, high + (high - low) * 0.02
    else:
        gap = (high - low) * 0.0015  # so that neighbours of one colour can be told apart
        ends = [(y, s.start, s.start + s.size - (gap if s.size > 4 * gap else 0)) for y, s in spans]
        boxes = [[(a, y - 0.4), (b, y - 0.4), (b, y + 0.4), (a, y + 0.4)] for y, a, b in ends]
        axes.add_collection(PolyCollection(boxes, facecolors=fills, linewidths=0, zorder=2))
        for (y, span), fill in zip(spans, fills, strict=True):
            if span.label and span.size / (high - low) * (WIDTH - left) > CHARACTER * (len(span.label) + 1):
                style: dict[str, Any] = _SMALL_TEXT | {"color": INK if fill == COLORS["pale"] else "white"}
                axes.text(span.start + span.size / 2, y, _label(span.label, 80), ha="center", va="center", **style)
    _scale(axes, "x", low, high * 1.01, picture.unit)
    axes.set_ylim(max(1, len(labels)) - 0.45, -0.55)
    for y, label in enumerate(labels):
        axes.text(-0.01, y, label, ha="right", va="center", transform=axes.get_yaxis_transform(), **_TEXT)
    _marks(axes, picture.marks, inside=False)
    return figure


def _frame(height: float, left: float, keys: list[Key], x_label: str, headroom: float = 0) -> tuple[Figure, Axes]:
    """Axes of a given height in inches, under a legend.

    matplotlib's own ticks, legend and layout would cost more than all the rest of a frame, so they are plain
    text and lines here.
    """
    rows = _legend_rows([(_label(label, 48), style) for label, style in keys])
    top = 0.1 + headroom + LEGEND_ROW * len(rows)
    bottom = 0.42 if x_label else 0.25
    total = top + height + bottom
    figure, axes = _shared_figure()
    for drawn in (*figure.texts, *figure.artists, *axes.texts, *axes.lines, *axes.collections):
        drawn.remove()
    figure.set_size_inches(WIDTH, total)
    axes.set_position((left / WIDTH, bottom / total, 1 - (left + 0.3) / WIDTH, height / total))
    inches = figure.dpi_scale_trans
    figure.text((WIDTH + left - 0.3) / 2, 0.06, _label(x_label, 100), ha="center", transform=inches, **_TEXT)
    for number, row in enumerate(rows):
        y = total - LEGEND_ROW * (number + 0.6)
        for x, label, style in row:
            figure.add_artist(Line2D([x, x + 0.1, x + 0.2], [y] * 3, markevery=[1], transform=inches, **style))
            figure.text(x + 0.26, y, label, va="center_baseline", transform=inches, **_TEXT)
    return figure, axes


@cache
def _shared_figure() -> tuple[Figure, Axes]:
    """Making new axes would take a fifth of a frame's time."""
    figure = Figure(dpi=DPI, facecolor="none")
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), autoscale_on=False)
    axes.set_axis_off()
    return figure, axes


def _legend_rows(keys: list[Key]) -> list[list[tuple[float, str, dict[str, Any]]]]:
    """The keys in reading order, each with its distance from the left in inches."""
    rows: list[list[tuple[float, str, dict[str, Any]]]] = []
    x = WIDTH
    for label, style in keys:
        width = 0.42 + CHARACTER * len(label)
        if x + width > WIDTH:
            rows.append([])
            x = 0.1
        rows[-1].append((x, label, style))
        x += width
    return rows


def _scale(axes: Axes, which: str, low: float, high: float, unit: Unit) -> None:
    name, size = byte_unit(max(abs(low), abs(high)) / 2) if unit == "bytes" else ("s" if unit == "seconds" else "", 1)
    locator = MaxNLocator(7 if which == "x" else 4, steps=[1, 2, 4, 5, 10], integer=unit == "count")
    ticks = [tick for tick in locator.tick_values(low / size, high / size) if low <= tick * size <= high]
    along = axes.get_xaxis_transform() if which == "x" else axes.get_yaxis_transform()
    below = -0.06 * DPI / axes.bbox.height
    for tick in ticks:
        label = (f"{tick:,.0f}" if 1e3 <= abs(tick) < 1e9 else f"{tick:.4g}") + (f" {name}" if tick and name else "")
        if which == "x":
            axes.text(tick * size, below, label, ha="center", va="top", transform=along, **_TEXT)
        else:
            axes.text(-0.01, tick * size, label, ha="right", va="center", transform=along, **_TEXT)
    draw_grid = axes.vlines if which == "x" else axes.hlines
    draw_grid([tick * size for tick in ticks], 0, 1, GRID, linewidth=0.7, transform=along, zorder=0)
    (axes.set_xlim if which == "x" else axes.set_ylim)(low, high)


def _marks(axes: Axes, marks: list[Mark], inside: bool) -> None:
    low, high = axes.get_xlim()
    marks = sorted((mark for mark in marks if low <= mark.at <= high), key=lambda mark: mark.at)
    along_x = axes.get_xaxis_transform()
    axes.vlines([mark.at for mark in marks], 0, 1, INK, linestyles=":", linewidth=0.9, transform=along_x, zorder=4)
    per_character = CHARACTER * 0.9 * (high - low) / (axes.get_position().width * WIDTH)
    free_from = low - (high - low)
    for mark in marks:
        label = _label(mark.label, 40)
        width = per_character * (len(label) + 1)
        start = mark.at - width if label.startswith("end of") else mark.at + per_character / 2
        start = min(max(start, low), high - width)
        if label and start >= free_from:
            height, side = (0.99, "top") if inside else (1.0, "bottom")
            axes.text(start, height, label, va=side, transform=along_x, **_SMALL_TEXT)
            free_from = start + width


def _label(text: str, longest: int) -> str:
    text = printable(text).replace("\n", " ").replace("`", "")
    if len(text) > longest:
        text = f"{text[: longest // 3]}…{text[longest // 3 + 1 - longest :]}"
    return text


def stand_ins(picture: Curves | Lanes) -> dict[str, str]:
    """A number for each word that the font cannot draw, such as a Chinese name. The page spells them out."""
    parts: list[Any] = [*picture.marks]
    if isinstance(picture, Curves):
        parts += [*picture.lines, *picture.levels]
    else:
        parts += [*picture.lanes, *(span for lane in picture.lanes for span in lane.spans)]
    labels = [picture.x_label, *(part.label for part in parts), *getattr(picture, "legend", ())]
    words = (word for label in labels for word in _NOT_ASCII.findall(label))
    missing = dict.fromkeys(word for word in words if not _glyphs().issuperset(map(ord, printable(word))))
    return {word: f"[{number}]" for number, word in enumerate(missing, 1)}


def _with_stand_ins(picture: Curves | Lanes) -> Curves | Lanes:
    numbers = stand_ins(picture)

    def swap(value: Any) -> Any:
        if isinstance(value, str):
            return _NOT_ASCII.sub(lambda word: numbers.get(word[0], word[0]), value)
        if isinstance(value, list):
            return [*map(swap, value)]
        if isinstance(value, dict):
            return {swap(key): item for key, item in value.items()}
        if hasattr(value, "__dataclass_fields__"):
            return replace(value, **{name: swap(item) for name, item in vars(value).items()})
        return value

    return swap(picture) if numbers else picture


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())
