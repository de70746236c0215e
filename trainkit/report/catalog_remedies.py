"""The fixes in remedies.ini, so that every verb words one remedy alike."""

from configparser import ConfigParser, SectionProxy
from pathlib import Path

from trainkit.report import Fix


def read_sections(path: Path) -> dict[str, SectionProxy]:
    file = ConfigParser(interpolation=None, delimiters=["="])
    file.read_string(path.read_text(encoding="utf-8"))
    return {name: file[name] for name in file.sections()}


def prose(section: SectionProxy, key: str) -> str:
    """A value whose line breaks only keep the file narrow."""
    return section.get(key, "").replace("\n", " ")


REMEDIES = read_sections(Path(__file__).with_suffix(".ini"))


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
    """What to do and what it costs, for a verb that keeps `detail` for what it saw when it ran the fix."""
    fix = remedy(name)
    return f"{fix.summary} {fix.detail}".strip()
