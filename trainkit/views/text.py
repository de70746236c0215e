"""Reports and progress as plain text, for terminals and for readers without HTML."""

import re
import shutil
import sys
import textwrap
from itertools import zip_longest

from trainkit.exhibits import Curves, Exhibit, Lanes, Listing, Note, Table
from trainkit.report import Location, Report
from trainkit.run.handle import Run
from trainkit.units import format_bytes, plural
from trainkit.views import outline
from trainkit.views.outline import Badged, Block, Folded, Headline, Lesson, SmallPrint, printable

WIDTH, NARROWEST_COLUMN = 110, 24
MOST_LISTED_LINES = 60
MOST_LANES = 12
MOST_SHORT_LINES, _SHORTEST_PART, _MOST_OTHER_FINDINGS = 40, 5, 3
_MORE = "Add --verbose for the evidence and the other fixes."
_COLOURS = {
    r"^\[[\w-]+\] .*": "1",
    r"\AHEALTHY|^Fix \(tested\)|(?<=  )passed(?=  |$)|^    \+(?!\+\+ ).*": "32",
    r"\AFAULTY|(?<=  )failed(?=  |$)|^    -(?!-- ).*": "31",
    r"\AINCONCLUSIVE|^Fix \(not tested\)|(?<=  )not checked(?=  |$)": "33",
}


def render(report: Report, has_colour: bool = False) -> str:
    return _coloured(_join([*outline.outline(report, background=False), outline.provenance(report)]), has_colour)


def render_short(report: Report, has_colour: bool = False) -> str:
    """The verdict, the first finding with its line and its fix, and the table of questions."""
    first, others = report.findings[:1], report.findings[1:]
    answer = [block for finding in first for block in outline.answer(finding) if not isinstance(block, Folded)]
    more = [f"Also: [{finding.id}] {finding.headline}" for finding in others[:_MOST_OTHER_FINDINGS]]
    more += [f"Also: {plural(len(others) - len(more), 'more finding')}"] if len(others) > len(more) else []
    notes = [
        each for each in report.exhibits if isinstance(each, Note) and not (each.folded or first or report.questions)
    ]
    end = _join([*map(SmallPrint, ["\n".join(more)]), *outline.questions(report), SmallPrint(_MORE)])
    parts = [_block(block).split("\n") for block in (outline.verdict(report), *answer, *notes)]
    while sum(len(part) + 1 for part in parts) + end.count("\n") >= MOST_SHORT_LINES and len(parts) > 1:
        longest = max(parts, key=len)
        if len(longest) > _SHORTEST_PART:
            longest[-2:] = ["    […]"]
        else:
            parts.pop()
    return _coloured("\n\n".join([*map("\n".join, parts), end]), has_colour)


def _coloured(text: str, has_colour: bool) -> str:
    """Colours are added last, since `printable` takes every escape sequence out of the user's text."""
    for pattern, code in _COLOURS.items() if has_colour else ():
        text = re.sub(pattern, f"\x1b[{code}m\\g<0>\x1b[0m", text, flags=re.MULTILINE)
    return text


def render_exhibit(exhibit: Exhibit) -> str:
    return _join([exhibit])


def _join(blocks: list[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks)))


def _block(block: Block) -> str:
    match block:
        case Badged():
            is_fix = block.badge.startswith("Fix (")
            return _wrap(f"{block.badge}: {block.text}" if is_fix else f"{block.badge.upper()}  {block.text}")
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
            return _figure(block, _columns([row for row in (block.columns, *block.rows) if row]))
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
            planned = f" of {record.ranks[0].steps:,}" if record.ranks[0].steps else ""
            parts.append(f"step {record.ranks[0].step:,}{planned}")
        if record.peak_host_bytes is not None:
            parts.append(f"peak {format_bytes(record.peak_host_bytes)} (measured)")
    return ", ".join(filter(None, [*parts, "Ctrl-C stops and reports"]))


def _overwrite(line: str) -> None:
    width = shutil.get_terminal_size().columns - 1
    print(f"\r{printable(line)[:width]:{width}}\r", end="", file=sys.stderr, flush=True)
