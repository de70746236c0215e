"""The texts that all tools share: each finding's explanation in `findings/`, and the fixes in remedies.ini."""

import re
from configparser import ConfigParser, SectionProxy
from functools import cache
from pathlib import Path
from typing import NamedTuple

from trainkit.report import Fix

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


def read_sections(path: Path) -> dict[str, SectionProxy]:
    file = ConfigParser(interpolation=None, delimiters=["="])
    file.read_string(path.read_text(encoding="utf-8"))
    return {name: file[name] for name in file.sections()}


def prose(section: SectionProxy, key: str) -> str:
    """A value whose line breaks only keep the file narrow."""
    return section.get(key, "").replace("\n", " ")


REMEDIES = read_sections(Path(__file__).with_name("remedies.ini"))


def remedy(name: str, *, detail: str | None = None, edit: str | None = None) -> Fix:
    """A new, untested fix. A caller that knows more of this job gives its own `detail` or `edit`."""
    section = REMEDIES[name]
    return Fix(
        name.partition(":")[0],
        summary=prose(section, "summary"),
        detail=prose(section, "detail") if detail is None else detail,
        edit=section.get("edit", "") if edit is None else edit,
    )


def advice(name: str) -> str:
    """What to do and what it costs, for a tool that keeps `detail` for what it saw when it ran the fix."""
    fix = remedy(name)
    return f"{fix.summary} {fix.detail}".strip()
