"""Reports as static HTML.

Styles are inline and colours translucent, because JupyterLab drops style sheets from a notebook that it does
not yet trust, and one page has to suit the light theme and the dark one.

A notebook stores this HTML and may be shared, so `render`, `page`, `bundle` and `blocks` mask secrets.
"""

import os
import re
import struct
from base64 import b64encode
from dataclasses import replace
from datetime import datetime
from html import escape
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

from trainkit.exhibits import Curves, Exhibit, Lanes, Listing, Note, Table, Tone
from trainkit.report import Location, Report
from trainkit.report.masking import mask
from trainkit.views import outline, text
from trainkit.views.outline import Badged, Block, Folded, Headline, Lesson, SmallPrint, printable

PICTURE_WIDTH = 720
TONES: dict[Tone, str] = {
    "good": "31,136,61",
    "bad": "207,54,54",
    "warn": "176,116,0",
    "quiet": "110,119,129",
    "": "110,119,129",
}
LINE_NUMBERS = "to find the line, choose View ▸ Show Line Numbers"
_CELL_DIFF_HEADER = re.compile(r"^--- a/(Cell In\[\d+\])\n.*\n@@ -(\d+).*", re.MULTILINE)
RULE = "1px solid rgba(128,128,128,0.3)"
_MONO = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace"
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>:root{{color-scheme:light dark}}
body{{font-family:system-ui,sans-serif;max-width:900px;margin:2em auto;padding:0 1em;overflow-wrap:anywhere}}</style>
</head><body><h1 style="font-size:20px;margin:0">{title}</h1>{body}</body></html>
"""

Shown = Report | list[Exhibit]


def render(shown: Shown, picture_first: bool = False) -> str:
    return _render(mask(shown), picture_first)


def _render(shown: Shown, picture_first: bool) -> str:
    if not isinstance(shown, Report):
        return card(_blocks(outline.exhibits(shown)), None)
    found = [block for block in outline.outline(shown, picture_first=picture_first) if block != _open_lesson()]
    for index, block in enumerate(found):
        if isinstance(block, Location) and block.file.startswith("Cell In["):
            found[index] = replace(block, note=" · ".join(filter(None, [block.note, LINE_NUMBERS])))
            break
    # The versions go into the last fold, so that they add no line to every run of a notebook.
    if folds := [block for block in found if isinstance(block, Folded)]:
        folds[-1].blocks.append(outline.provenance(shown))
    return card(_blocks(found), outline.verdict(shown).tone)


def page(report: Report) -> str:
    """A whole document, which has no lessons beside it to link to."""
    report = mask(report)
    places = (PurePath(place.file).name for finding in report.findings for place in finding.locations)
    job = report.environment.get("job") or next(places, "")
    heading = f"trainkit {report.verb}{f' of {job}' if job else ''}: {outline.verdict(report).badge}"
    found = [_named(block) if isinstance(block, Lesson) else block for block in outline.outline(report)]
    body = card(_blocks([*found, outline.provenance(report)]), outline.verdict(report).tone)
    return _PAGE.format(
        title=_plain(heading), body=small(f"Saved {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}") + body
    )


def bundle(shown: Shown, picture_first: bool = False) -> dict[str, Any]:
    """HTML, the first picture, and plain text, of which a front end shows the richest that it can."""
    shown = mask(shown)
    if isinstance(shown, Report):
        found = [*(each for finding in shown.findings for each in finding.exhibits), *shown.exhibits]
        data = {"text/plain": text.render(shown)}
    else:
        found, data = shown, {"text/plain": "\n\n".join(map(text.render_exhibit, shown))}
    if pictures := [each for each in found if isinstance(each, Curves | Lanes) and not each.folded]:
        data["image/png"] = b64encode(_plots().png(pictures[0])).decode()
    return data | {"text/html": _render(shown, picture_first)}


def _open_lesson() -> Lesson:
    return Lesson(Path(os.environ.get("JPY_SESSION_NAME", "")).stem)


def _named(lesson: Lesson) -> SmallPrint:
    return SmallPrint(f"Lesson: `{lesson.name}.ipynb`, which `trainkit lab` opens")


def card(body: str, tone: Tone | None) -> str:
    edge = "" if tone is None else f";border-left:4px solid rgb({TONES[tone]});padding:2px 0 2px 14px"
    style = f"font-size:14px;line-height:1.5;max-width:860px;overflow-wrap:break-word{edge}"
    # The last two classes keep MathJax from reading dollar signs in a log as a formula.
    return f'<div class="tk-card tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'


def badge(word: str, tone: Tone) -> str:
    style = "color:#fff;border-radius:4px;padding:1px 8px;margin-right:8px;font-size:12px;font-weight:600"
    return f'<span style="background-color:rgb({TONES[tone]});{style};white-space:nowrap">{escape(word)}</span>'


def prose(words: str) -> str:
    style = f"{_MONO};font-size:90%;background-color:rgba(128,128,128,0.16);padding:1px 4px;border-radius:3px"
    parts = ((escape(part).replace("\n", "<br>"), is_code) for part, is_code in outline.code_spans(words))
    return "".join(f'<code style="{style}">{part}</code>' if is_code else part for part, is_code in parts)


def blocks(found: list[Block]) -> str:
    return _blocks(mask(found))


def _blocks(found: list[Block]) -> str:
    return "".join(map(_block, found))


def _block(block: Block) -> str:
    match block:
        case Badged():
            return _paragraph(badge(block.badge, block.tone) + prose(block.text) + _tag(block.basis))
        case Headline():
            style = f"{_MONO};font-size:11px;font-weight:400;opacity:0.7;white-space:nowrap"
            tag = f'<span style="{style}">{_plain(block.id)}</span>'
            return _paragraph(f"{prose(block.text)} &nbsp;{tag}", "font-size:16px;font-weight:600;margin-top:12px")
        case Location():
            place = f"{_plain(block.file)}, line {block.line}" + (f" · {prose(block.note)}" if block.note else "")
            code = _listing(Listing(block.code)) if block.code else ""
            return _paragraph(place, "font-size:12px;opacity:0.8;margin-bottom:0") + code
        case Folded():
            summary = f'<summary style="display:list-item;cursor:pointer;font-size:13px">{prose(block.title)}</summary>'
            inner = f'<div style="margin-left:14px">{_blocks(block.blocks)}</div>'
            return f'<details style="margin:4px 0">{summary}{inner}</details>'
        case Lesson() if not os.path.exists(f"{block.name}.ipynb"):
            return _block(_named(block))
        case Lesson():
            link = f'<a href="{quote(block.name)}.ipynb">{_plain(block.name)}</a>'
            return _paragraph(f"Lesson: {link}", "font-size:13px")
        case SmallPrint():
            return small(block.text)
        case Note():
            return _paragraph((f"<b>{prose(block.title)}.</b> " if block.title else "") + prose(block.text))
        case Listing():
            return title(block.title, None) + _listing(block)
        case Table():
            return title(block.title, block.basis) + _table(block) + small(block.caption)
        case Curves() | Lanes():
            return picture(block)


def picture(shown: Curves | Lanes, live: bool = False) -> str:
    alt = "; ".join(f"{label}: {figures}" for label, figures in outline.in_words(shown)[:8])
    png = _plots().png(shown, live)
    width, height = struct.unpack(">II", png[16:24])  # given both, the page does not jump while a frame loads
    size = f'width="{PICTURE_WIDTH}" height="{height * PICTURE_WIDTH // width}"'
    source = f"data:image/png;base64,{b64encode(png).decode()}"
    image = f'<img src="{source}" alt="{_plain(alt)}" {size} style="max-width:100%;height:auto;margin:0">'
    spelled = ", ".join(f"{stand_in} {words}" for words, stand_in in _plots().stand_ins(shown).items())
    return title(shown.title, shown.basis) + f"<div>{image}</div>" + small(spelled) + small(shown.caption)


def _plots() -> Any:
    from trainkit.views import plots  # a report without a picture needs no matplotlib

    return plots


def _listing(listing: Listing) -> str:
    # Nobody applies a diff to a cell, so its three header lines become one.
    words = _CELL_DIFF_HEADER.sub(r"\1, from line \2:", listing.text) if listing.diff else listing.text
    lines = _plain(words).strip("\n").split("\n")
    if listing.diff:
        tints = {"+": TONES["good"], "-": TONES["bad"]}
        lines = [
            f'<span style="background-color:rgba({tints[line[0]]},0.22)">{line}</span>'
            if outline.is_change(line)
            else line
            for line in lines
        ]
    style = (
        f"{_MONO};font-size:12px;line-height:1.4;white-space:pre-wrap;word-break:break-word;max-height:340px;"
        "overflow:auto;margin:3px 0 8px 0;padding:6px 10px;border-radius:4px;background-color:rgba(128,128,128,0.12)"
    )
    return f'<div style="{style}">' + "\n".join(lines) + "</div>"


def _table(table: Table) -> str:
    cell = f"text-align:left;vertical-align:top;padding:3px 14px 3px 8px;max-width:none;border-bottom:{RULE}"
    rows = ["<tr>" + "".join(f'<th style="{cell}">{prose(name)}</th>' for name in table.columns) + "</tr>"] * bool(
        table.columns
    )
    for index, row in enumerate(table.rows):
        tone = table.tones[index] if index < len(table.tones) else ""
        tint = f"rgba({TONES[tone]},0.16)" if tone not in ("", "quiet") else "transparent"
        cells = "".join(f'<td style="{cell}">{prose(value)}</td>' for value in row)
        rows.append(f'<tr style="background-color:{tint}">{cells}</tr>')
    style = "border-collapse:collapse;table-layout:auto;margin:2px 0 6px 0;font-size:13px;color:inherit"
    return f'<div style="overflow:auto"><table style="{style}">{"".join(rows)}</table></div>'


def title(words: str, basis: str | None) -> str:
    heading = prose(words) + _tag(basis)
    return _paragraph(heading, "font-size:13px;font-weight:600;margin:10px 0 2px 0") if heading else ""


def _tag(basis: str | None) -> str:
    style = f"font-size:11px;font-weight:400;border:{RULE};border-radius:8px;padding:0 7px;white-space:nowrap"
    return f' <span style="{style};opacity:0.85">{_plain(basis)}</span>' if basis else ""


def small(words: str) -> str:
    return _paragraph(prose(words), "font-size:12px;opacity:0.72;margin:2px 0 6px 0") if words else ""


def _paragraph(body: str, style: str = "") -> str:
    return f'<div style="margin:6px 0;{style}">{body}</div>'


def _plain(words: str) -> str:
    return escape(printable(words))
