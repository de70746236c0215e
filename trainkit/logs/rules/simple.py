"""Builds rules and hints from the sections of failures.ini."""

import re
from configparser import SectionProxy
from functools import partial
from itertools import product
from pathlib import Path

from trainkit.logs.rules import rule
from trainkit.logs.rules.context import Context
from trainkit.logs.rules.excerpts import JUST_ABOVE, LONGEST_LINE, Excerpt
from trainkit.logs.rules.rule import Judgement, Rule, Severity
from trainkit.logs.rules.tracebacks import Squeezed
from trainkit.report import Finding, Fix
from trainkit.report.catalog import prose, read_sections, remedy

_BY_NAME = read_sections(Path(__file__).with_name("failures.ini"))
SECTIONS = list(_BY_NAME.values())


def _has_clue(section: SectionProxy, context: Context) -> bool:
    return "clue" not in section or section["clue"] in context.clues


def _fixes(section: SectionProxy, context: Context) -> list[Fix]:
    if "fix" in section:
        return [Fix(section.name.partition(":")[0], summary=prose(section, "fix"), edit=section.get("edit", ""))]
    names = section.get("fixes", section.name).split(", ")
    return [rule.non_reentrant(context) if name == "non-reentrant" else remedy(name) for name in names]


def judge_as(name: str, seen: Excerpt, context: Context) -> Judgement | None:
    """Apply one section. A rule written in Python calls this after its own checks."""
    return _judge(_BY_NAME[name], 0, seen, context)


def _judge(section: SectionProxy, position: int, seen: Excerpt, context: Context) -> Judgement | None:
    around = Squeezed(seen.above.raw[-JUST_ABOVE:] + seen.whole_message)
    if not (_has_clue(section, context) and around.find(section.get("under", ""))):
        return None
    if "not_under" in section and around.find(section["not_under"]):
        return None
    if "line" in section and not re.fullmatch(section["line"], (seen.lead + seen.first_line).strip()):
        return None
    traits = section.get("is", "").split()
    finding = Finding(section["id"], section["headline"], prose(section, "detail"), section.get("names", "").split())
    finding.fixes = _fixes(section, context)
    if "quotes" in section and (cause := re.search(rf"{section['quotes']}\s*(\S.*)", seen.whole_message)):
        finding.headline += f": {cause[1][:LONGEST_LINE]}"
    if "limit" in traits:
        finding.facts["machine_limit"] = True
    if "interrupt" in traits:
        finding.facts["interrupted"] = True
    severity, yields_to = Severity.SYMPTOM if "symptom" in traits else Severity.ERROR, section.get("yields_to", "")
    return Judgement(finding, severity, tuple(yields_to.split()), precedence=0 if "fatal" in traits else -position)


def hint_for(messages: list[str], context: Context) -> tuple[str, str]:
    """What is known about an exception that no rule explains, if anything, and the command that finds out more."""
    hints = [section for section in SECTIONS if "id" not in section and _has_clue(section, context)]
    for words, section in product(map(Squeezed, messages), hints):
        if any(map(words.find, section["says"].splitlines())):
            return prose(section, "fix"), section.get("verb", "check")
    return "", "check"


RULES = tuple(
    Rule(
        says,
        partial(_judge, section, position),
        is_notice="notice" in section.get("is", ""),
        is_common="fatal" not in section.get("is", ""),
    )
    for position, section in enumerate(SECTIONS, 1)
    if "id" in section
    for says in section["says"].splitlines()
)
