"""The general explanation of each finding id, read from the Markdown pages in `findings/`."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

PAGES = Path(__file__).with_name("findings")
_ENTRY = re.compile(r"^## `(?P<id>.+?)`: (?P<title>.+)\n\n(?P<items>(?:- .+\n)+)", re.MULTILINE)
_ITEM = re.compile(r"- \*\*(.+?)\.\*\* (.+)")


class Entry(NamedTuple):
    id: str
    title: str
    sections: dict[str, str]  # by heading, in reading order: plain sentences, with code in `backticks`
    lesson: str  # a notebook's name without its suffix, or nothing


@cache
def entries() -> dict[str, Entry]:
    found = {}
    for page in sorted(PAGES.glob("*.md")):
        for entry in _ENTRY.finditer(page.read_text(encoding="utf-8")):
            sections = dict(_ITEM.findall(entry["items"]))
            lesson = sections.pop("Lesson", "[").partition("]")[0].removeprefix("[")
            found[entry["id"]] = Entry(entry["id"], entry["title"], sections, lesson)
    return found
