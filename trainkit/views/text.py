"""Reports as plain text, for terminals and for readers without HTML.

A one-line status on a terminal while a run goes on.
"""

import shutil
import sys
import textwrap
from itertools import zip_longest

from trainkit.exhibits import Curves, Exhibit, Lanes, Listing, Note, Table
from trainkit.report import Location, Report
from trainkit.run.handle import Run
from trainkit.units import format_bytes
from trainkit.views import outline
from trainkit.views.outline import Badged, Block, Folded, Headline, Lesson, SmallPrint, printable

WIDTH, NARROWEST_COLUMN = 110, 24
MOST_LISTED_LINES = 60
MOST_LANES = 12


def render(report: Report) -> str:
    return _join([*outline.outline(report, background=False), outline.provenance(report)])


def render_exhibit(exhibit: Exhibit) -> str:
    return _join([exhibit])


def _join(blocks: list[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks)))


def _block(block: Block) -> str:
    match block:
        case Badged():
            return _wrap(f"{block.badge.upper()}  {block.text}")
        case Headline():
            return _wrap(f"[{block.id}] {block.text}")
        case Location():
            place = printable(f"  {block.file}, line {block.line}" + (f": {block.note}" if block.note else ""))
            return place + (f"\n      {printable(block.code)}" if block.code else "")
        case Folded():
            return f"{_wrap(block.title)}\n{textwrap.indent(_join(block.blocks), '  ')}"
        case Lesson():
            return _wrap(f"Lesson: {block.name}.ipynb, which `trainkit lab` opens")
        case SmallPrint():
            return _wrap(block.text)
        case Note():
            return _wrap(f"{block.title}: {block.text}" if block.title else block.text)
        case Listing():
            lines = printable(block.text).strip("\n").split("\n")
            if len(lines) > MOST_LISTED_LINES:
                half = MOST_LISTED_LINES // 2
                lines[half:-half] = [f"[… {len(lines) - 2 * half:,} more lines]"]
            return _titled(block.title, ["    " + line for line in lines])
        case Table():
            return _figure(block, _columns([block.columns, *block.rows]))
        case Curves() | Lanes():
            rows = [list(row) for row in outline.in_words(block)]
            more = [f"  and {len(rows) - MOST_LANES:,} more"] if len(rows) > MOST_LANES else []
            return _figure(block, _columns(rows[:MOST_LANES]) + more)


def _figure(exhibit: Table | Curves | Lanes, lines: list[str]) -> str:
    title = f"{exhibit.title} ({exhibit.basis})".strip() if exhibit.basis else exhibit.title
    caption = outline.caption_in_words(exhibit)
    return _titled(title, lines + ([textwrap.indent(_wrap(caption), "  ")] if caption else []))


def _titled(title: str, lines: list[str]) -> str:
    return "\n".join([printable(title), *lines] if title else lines)


def _columns(rows: list[list[str]]) -> list[str]:
    cells = [[printable(cell).replace("\n", " ").replace("`", "") for cell in row] for row in rows]
    widths = [max(len(row[i]) for row in cells if i < len(row)) for i in range(max(map(len, cells), default=0))]
    while sum(widths) + 2 * len(widths) > WIDTH and max(widths) > NARROWEST_COLUMN:
        widths[widths.index(max(widths))] = max(NARROWEST_COLUMN, min(max(widths) - 1, WIDTH))
    lines = []
    for row in cells:
        wrapped = [
            textwrap.wrap(cell, width or 1, break_on_hyphens=False) for cell, width in zip(row, widths, strict=False)
        ]
        lines += [
            ("  " + "  ".join(map(str.ljust, parts, widths))).rstrip() for parts in zip_longest(*wrapped, fillvalue="")
        ]
    return lines


def _wrap(text: str) -> str:
    lines = printable(text).split("\n")
    return "\n".join(textwrap.fill(line, WIDTH, break_long_words=False, break_on_hyphens=False) for line in lines)


def wait(run: Run) -> Report:
    if sys.stderr.isatty():
        try:
            while not run.done.wait(0.25):
                _overwrite(_status(run))
        finally:
            _overwrite("")
    return run.wait()


def _status(run: Run) -> str:
    parts = [f"{run.verb}: {run.seconds:.0f} s", run.session.status_line]
    if record := run.session.shown:
        if record.ranks[0].step is not None:
            parts.append(f"step {record.ranks[0].step:,}")
        if record.peak_host_bytes is not None:
            parts.append(f"peak {format_bytes(record.peak_host_bytes)} (measured)")
    return ", ".join(filter(None, [*parts, "Ctrl-C stops and reports"]))


def _overwrite(line: str) -> None:
    width = shutil.get_terminal_size().columns - 1
    print(f"\r{printable(line)[:width]:{width}}\r", end="", file=sys.stderr, flush=True)
