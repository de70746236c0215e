"""Reports as Markdown for a bug report."""

import html
import re

from trainkit.exhibits import Curves, Lanes, Listing, Note, Table
from trainkit.report import Location, Report
from trainkit.views import outline
from trainkit.views.outline import Badged, Block, Folded, Headline, Lesson, SmallPrint, printable

MOST_LANES = 20


def render(report: Report) -> str:
    blocks = [*outline.outline(report, background=False), outline.provenance(report)]
    return f"# trainkit {_escape(report.verb)}\n\n{_join(blocks)}\n"


def _join(blocks: list[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks)))


def _block(block: Block) -> str:
    match block:
        case Badged():
            return f"**{block.badge.capitalize()}.** {_prose(block.text)}".strip()
        case Headline():
            return f"## {_prose(block.text)} ({_code(block.id)})"
        case Location():
            place = f"{_code(block.file)}, line {block.line}" + (f": {_prose(block.note)}" if block.note else "")
            return place + (f"\n\n{_fence(block.code, 'python')}" if block.code else "")
        case Folded():
            title = html.escape(_one_line(block.title))
            return f"<details><summary>{title}</summary>\n\n{_join(block.blocks)}\n\n</details>"
        case Lesson():
            return ""
        case SmallPrint():
            return _prose(block.text)
        case Note():
            return _titled(block.title, _prose(block.text))
        case Listing():
            return _titled(block.title, _fence(block.text, "diff" if block.diff else "text"))
        case Table():
            return _figure(block, block.columns or [""] * max(map(len, block.rows), default=0), block.rows)
        case Curves() | Lanes():
            rows = [list(row) for row in outline.in_words(block)]
            more = [[f"and {len(rows) - MOST_LANES:,} more", ""]] if len(rows) > MOST_LANES else []
            return _figure(block, ["", "figures"], rows[:MOST_LANES] + more)


def _figure(exhibit: Table | Curves | Lanes, columns: list[str], rows: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(_prose(cell).replace("|", "\\|") for cell in r) + " |" for r in [columns, *rows])
    table = "\n".join([header, "|" + " --- |" * len(columns), *body])
    title = f"{exhibit.title} ({exhibit.basis})".strip() if exhibit.basis else exhibit.title
    return _titled(title, f"{table}\n\n{_prose(outline.caption_in_words(exhibit))}".strip())


def _titled(title: str, body: str) -> str:
    return f"**{_prose(title).strip()}**\n\n{body}" if title.strip() else body


def _prose(text: str) -> str:
    """One line in which only our own code spans are markup."""
    parts = outline.code_spans(_one_line(text).strip())
    line = "".join(_code(part) if is_code else _escape(part) for part, is_code in parts)
    # "- a", "1. a" or "---" would open a list or a rule
    return re.sub(r"^(\d*)([-+=]|(?<=\d)[.)])(?=\s|$|[-=])", r"\1\\\2", line)


def _escape(text: str) -> str:
    escaped = html.escape(re.sub(r"([\\`*_\[\]#~$])", r"\\\1", _one_line(text)), quote=False)
    return re.sub(r"(?<!\w)@(?=\w)", "@\u200b", escaped)  # a decorator must not notify a stranger


def _code(text: str) -> str:
    ticks = "`" * (_longest_ticks(text) + 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{_one_line(text)}{padding}{ticks}"


def _fence(text: str, language: str) -> str:
    text = printable(text).strip("\n")
    ticks = "`" * max(3, _longest_ticks(text) + 1)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", printable(text))), default=0)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")
