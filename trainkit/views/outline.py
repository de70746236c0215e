"""What a report shows, and in which order. The text, HTML and Markdown views all draw this one outline."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainkit.exhibits import Curves, Exhibit, Lanes, Listing, Note, Table, Tone, Unit
from trainkit.report import Finding, Fix, Location, Report, catalog
from trainkit.units import format_bytes, format_seconds, plural

MOST_NAMES = 6
MOST_LOCATIONS = 3
MOST_TITLES = 4
_RICH_IN_TABLES = ("fit", "replay")  # even a healthy report of theirs would fill several screens
_VERDICT_TONES: dict[str, Tone] = {"healthy": "good", "faulty": "bad", "inconclusive": "warn"}
# These verbs look for no fault, so a green "healthy" would promise more than they know.
_VERDICT_WORDS: dict[tuple[str, str], tuple[str, Tone]] = {
    ("launch", "healthy"): ("finished", "quiet"),
    ("allocator", "healthy"): ("ran", "quiet"),
    ("drill", "healthy"): ("right", "good"),
    ("exercise", "healthy"): ("right", "good"),
    ("exercise", "faulty"): ("not right", "bad"),
    ("exercise", "inconclusive"): ("your turn", "quiet"),
    **{("compare", verdict): ("compared", "quiet") for verdict in _VERDICT_TONES},
}
ANSWER_TONES: dict[str, Tone] = {"passed": "good", "failed": "bad", "not checked": "warn"}
_OUTCOMES: dict[str, tuple[str, Tone]] = {
    "works": ("tested", "good"),
    "fails": ("does not work", "bad"),
    "wrong-gradients": ("gives wrong gradients", "warn"),
    "untested": ("not tested", "quiet"),
}
# A colour such as ESC[31m, or a window title such as ESC]0;train BEL
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\))")
# A backspace, a right-to-left override, or half of a surrogate pair; not a tab or a newline
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class Badged:
    """A sentence behind a coloured word, such as a verdict or a fix's outcome."""

    badge: str
    tone: Tone
    text: str
    basis: str = ""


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


def outline(report: Report, background: bool = True, picture_first: bool = False) -> list[Block]:
    """The verdict, then each finding's line and edit, then the evidence.

    `background` adds each finding's catalog entry. `picture_first` is for a panel, whose controls it has to be near.
    """
    is_joint = report.verb == "diagnose"  # its own exhibits are about other things than its first finding
    everything = [each for finding in report.findings[:1] for each in finding.exhibits]
    everything += [] if is_joint else report.exhibits
    picture = next((each for each in everything if isinstance(each, Curves | Lanes) and not each.folded), None)
    blocks: list[Block] = [verdict(report)]
    explained: set[str] = set()
    blocks += [] if report.findings else questions(report)
    for finding in report.findings:
        blocks += answer(finding)
        blocks += questions(report) if finding is report.findings[0] else []
        evidence = finding.exhibits
        if finding is report.findings[0] and report.verdict != "healthy":
            evidence = everything
        blocks += _evidence(evidence, picture)
        if others := finding.fixes[1:]:
            title = "Other fixes: " + ", ".join(f"{fix.id} ({_OUTCOMES[fix.outcome][0]})" for fix in others)
            blocks.append(Folded(title, [block for fix in others for block in _fix(fix)]))
        entry = catalog.entries().get(finding.id)
        if entry and entry.lesson and finding.id not in explained:
            explained.add(finding.id)
            if background:
                sections: list[Block] = [Note(text, heading) for heading, text in entry.sections.items()]
                blocks.append(Folded(f"Background: {entry.title}", sections))
            if Lesson(entry.lesson) not in blocks:
                blocks.append(Lesson(entry.lesson))
    if is_joint:
        shown = 0 if report.questions else 1  # in a report of an earlier release, the first exhibit is its table
        blocks += [*report.exhibits[:shown], *([_folded(report.exhibits[shown:])] if report.exhibits[shown:] else [])]
    elif not report.findings or report.verdict == "healthy":
        blocks += _evidence(report.exhibits, picture) if report.verb in _RICH_IN_TABLES else exhibits(report.exhibits)
    if picture and picture_first:
        blocks = [blocks[0], picture, *(block for block in blocks[1:] if block is not picture)]
    reasons: dict[str, list[str]] = {}
    for key, reason in report.unknown.items():
        reasons.setdefault(reason, []).append(key.removesuffix("_bytes").replace("_", " "))
    return blocks + [SmallPrint(f"Unknown ({', '.join(keys)}): {reason}") for reason, keys in reasons.items()]


def verdict(report: Report) -> Badged:
    word, tone = _VERDICT_WORDS.get((report.verb, report.verdict), (report.verdict, _VERDICT_TONES[report.verdict]))
    return Badged(word, tone, report.summary, _basis(report))


def questions(report: Report) -> list[Block]:
    rows = [[question.topic, question.answer, question.detail] for question in report.questions]
    blocks: list[Block] = [Table("", [], rows, None, [ANSWER_TONES[row[1]] for row in rows])] if rows else []
    left_out = [[question.topic, "; ".join(question.left_out)] for question in report.questions if question.left_out]
    if not left_out or report.verdict != "healthy":
        return blocks
    if len(left_out) == 1:
        return [*blocks, Note(f"Not checked: {left_out[0][1]}.")]
    return [*blocks, Table("Not checked", [], left_out, None)]


def exhibits(found: list[Exhibit]) -> list[Block]:
    return [_folded([each]) if each.folded else each for each in found]


def answer(finding: Finding) -> Iterator[Block]:
    yield Headline(finding.headline, finding.id)
    yield from finding.locations[:MOST_LOCATIONS]
    if finding.fixes:
        yield from _fix(finding.fixes[0])
    if finding.detail:
        yield Note(finding.detail)
    said = " ".join([finding.headline, finding.detail, *(place.code for place in finding.locations[:MOST_LOCATIONS])])
    if unmentioned := [name for name in finding.names if name not in said]:
        more = f" and {len(unmentioned) - MOST_NAMES:,} more" if len(unmentioned) > MOST_NAMES else ""
        lead = "Names" if len(unmentioned) == len(finding.names) else "Also"
        yield Note(f"{lead}: " + ", ".join(f"`{name}`" for name in unmentioned[:MOST_NAMES]) + more)
    if rest := finding.locations[MOST_LOCATIONS:]:
        yield Folded(plural(len(rest), "more place"), list(rest))


def _evidence(found: list[Exhibit], picture: Exhibit | None) -> list[Block]:
    """One picture stays in sight, and so do notes, which may qualify the answer."""

    def stays(each: Exhibit) -> bool:
        return each is picture or (isinstance(each, Note) and not each.folded)

    hidden = [each for each in found if not stays(each)]
    return [*filter(stays, found), *([_folded(hidden)] if hidden else [])]


def _folded(found: list[Exhibit]) -> Folded:
    if len(found) == 1:
        only: Any = found[0]
        if basis := getattr(only, "basis", None):
            return Folded(f"{only.title or 'Details'} ({basis})", [replace(only, title="", basis=None)])
        return Folded(only.title or "Details", [replace(only, title="")])
    named = list(dict.fromkeys(each.title for each in found if each.title))
    titles = " · ".join(named if len(named) <= MOST_TITLES else [*named[: MOST_TITLES - 1], "and more"])
    return Folded(f"Evidence: {titles}" if titles else "Evidence", list(found))


def _fix(fix: Fix) -> Iterator[Block]:
    word, tone = _OUTCOMES[fix.outcome]
    detail = fix.detail.removeprefix("Not run.").strip()  # the badge says so
    yield Badged(f"Fix ({word})", tone, f"{fix.summary or fix.id} {detail}".strip())
    if fix.edit:
        yield Listing(fix.edit, diff=True)
    if "cells" in fix.facts and fix.outcome == "works":
        yield SmallPrint("To get the corrected code in a new cell, run `%trainkit fix`.")


def provenance(report: Report) -> SmallPrint:
    basis = f"Figures are {_basis(report)}" + (" unless marked." if len(_bases(report)) > 1 else ".")
    parts = [value if key in ("system", "hardware") else f"{key} {value}" for key, value in report.environment.items()]
    return SmallPrint(" ".join([basis if _basis(report) else "", " · ".join(parts)]).strip())


def _basis(report: Report) -> str:
    if report.verb in ("exercise", "drill") and not (report.exhibits or report.findings):
        return ""  # a prompt or a refusal, with no figure in it
    return "from your log" if (report.verb, report.basis) == ("explain", "recorded") else report.basis


def _bases(report: Report) -> set[str]:
    shown = [*report.exhibits, *(each for finding in report.findings for each in finding.exhibits)]
    return {report.basis, *report.basis_of.values(), *(getattr(each, "basis", None) or report.basis for each in shown)}


def is_change(line: str) -> bool:
    """Whether a diff's line is one that is added or removed."""
    return line.startswith(("+", "-")) and not line.startswith(("+++ ", "--- "))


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


def caption_in_words(exhibit: Table | Curves | Lanes) -> str:
    """The caption, less its sentences about dots and colours that a text form does not draw."""
    if isinstance(exhibit, Table):
        return exhibit.caption
    sentences = re.split(r"(?<=\.) ", exhibit.caption)
    return " ".join(each for each in sentences if not re.search(r"\b(dots?|red|colours?|dashed|drawn?)\b", each))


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
