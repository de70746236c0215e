"""What a report shows, and in which order. The text, HTML and Markdown views all draw this one outline."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainkit import catalog
from trainkit.report import Finding, Fix, Location, Report
from trainkit.report.exhibits import Curves, Exhibit, Lanes, Listing, Note, Tone, Unit
from trainkit.units import format_bytes, format_seconds

MOST_NAMES = 6
MOST_LOCATIONS = 8
_VERDICT_TONES: dict[str, Tone] = {"healthy": "good", "faulty": "bad", "inconclusive": "warn"}
_OUTCOME_TONES: dict[str, Tone] = {"works": "good", "fails": "bad", "wrong-gradients": "warn", "untested": "quiet"}
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\))")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class Badged:
    """A sentence behind a coloured word, such as a verdict or a fix's outcome."""

    badge: str
    tone: Tone
    text: str


@dataclass
class Headline:
    text: str
    id: str


@dataclass
class Folded:
    title: str
    blocks: list["Block"]


@dataclass
class Lesson:
    name: str


@dataclass
class SmallPrint:
    text: str


Block = Exhibit | Badged | Headline | Location | Folded | Lesson | SmallPrint


def outline(report: Report, background: bool = True) -> list[Block]:
    """`background` adds each finding's catalog entry."""
    blocks: list[Block] = [Badged(report.verdict, _VERDICT_TONES[report.verdict], report.summary)]
    explained: set[str] = set()
    for finding in report.findings:
        blocks += _finding(finding)
        if finding.id not in explained and (entry := catalog.entries().get(finding.id)):
            explained.add(finding.id)
            if background and entry.lesson:
                sections: list[Block] = [Note(text, heading) for heading, text in entry.sections()]
                blocks.append(Folded(f"Background: {entry.title}", sections))
            if entry.lesson:
                blocks.append(Lesson(entry.lesson))
    blocks += exhibits(report.exhibits)
    reasons: dict[str, list[str]] = {}
    for key, reason in report.unknown.items():
        reasons.setdefault(reason, []).append(key.removesuffix("_bytes").replace("_", " "))
    blocks += [SmallPrint(f"Unknown ({', '.join(keys)}): {reason}") for reason, keys in reasons.items()]
    blocks.append(SmallPrint(_provenance(report)))
    return blocks


def exhibits(found: list[Exhibit]) -> list[Block]:
    return [Folded(each.title or "Details", [replace(each, title="")]) if each.folded else each for each in found]


def _finding(finding: Finding) -> Iterator[Block]:
    yield Headline(finding.headline, finding.id)
    if finding.detail:
        yield Note(finding.detail)
    said = " ".join([finding.headline, finding.detail, *(place.code for place in finding.locations[:MOST_LOCATIONS])])
    if unmentioned := [name for name in finding.names if name not in said]:
        more = f" and {len(unmentioned) - MOST_NAMES:,} more" if len(unmentioned) > MOST_NAMES else ""
        lead = "Names" if len(unmentioned) == len(finding.names) else "Also"
        yield Note(f"{lead}: " + ", ".join(f"`{name}`" for name in unmentioned[:MOST_NAMES]) + more)
    yield from finding.locations[:MOST_LOCATIONS]
    if rest := finding.locations[MOST_LOCATIONS:]:
        yield Folded(f"{len(rest):,} more places", list(rest))
    yield from exhibits(finding.exhibits)
    if finding.fixes:
        first, *others = finding.fixes
        yield from _fix(first)
        if others:
            title = "Other fixes: " + ", ".join(f"{fix.id} ({_outcome(fix)})" for fix in others)
            yield Folded(title, [block for fix in others for block in _fix(fix)])


def _fix(fix: Fix) -> Iterator[Block]:
    yield Badged(f"fix: {_outcome(fix)}", _OUTCOME_TONES[fix.outcome], f"{fix.summary or fix.id} {fix.detail}".strip())
    if fix.edit:
        yield Listing(fix.edit, diff=True)


def _outcome(fix: Fix) -> str:
    return fix.outcome.replace("-", " ")


def _provenance(report: Report) -> str:
    basis = f"Figures are {report.basis}" + (" unless marked." if len(_bases(report)) > 1 else ".")
    parts = [value if key in ("system", "hardware") else f"{key} {value}" for key, value in report.environment.items()]
    return " ".join([basis, " · ".join(parts)]).strip()


def _bases(report: Report) -> set[str]:
    shown = [*report.exhibits, *(each for finding in report.findings for each in finding.exhibits)]
    return {report.basis, *report.basis_of.values(), *(getattr(each, "basis", None) or report.basis for each in shown)}


def printable(text: object) -> str:
    """Text as a terminal would have left it, with nothing that could move a cursor or reorder a line."""
    lines = _ESCAPE_SEQUENCE.sub("", str(text)).split("\n")
    return _CONTROL.sub("\ufffd", "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))


def code_spans(text: str) -> Iterator[tuple[str, bool]]:
    """The stretches of `text`, each with whether it stood in backticks."""
    for index, part in enumerate(re.split(r"`([^`\n]+)`", printable(text))):
        if part:
            yield part, index % 2 == 1


def format_value(value: float, unit: Unit) -> str:
    if unit == "bytes":
        return format_bytes(value)
    return format_seconds(value) if unit == "seconds" else f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def in_words(picture: Curves | Lanes) -> list[tuple[str, str]]:
    """A picture's main figures, as labels and their text, for readers who cannot see it."""
    if isinstance(picture, Curves):
        known = [(line.label, [y for y in line.y if y is not None]) for line in picture.lines]
        return [
            (
                label,
                "first {}, peak {}, last {}".format(*(format_value(y, picture.unit) for y in (ys[0], max(ys), ys[-1]))),
            )
            for label, ys in known
            if ys
        ]
    described = []
    for lane in picture.lanes:
        totals: dict[str, float] = {}
        for span in lane.spans:
            totals[span.kind] = totals.get(span.kind, 0) + (1 if picture.dots else span.size)
        amounts = (f"{k} ×{n:g}" if picture.dots else f"{k} {format_value(n, picture.unit)}" for k, n in totals.items())
        described.append((lane.label, ", ".join(amounts) or "none"))
    return described
