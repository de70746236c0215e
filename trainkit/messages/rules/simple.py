"""Makes rules and hints of the sections of failures.ini."""

import re
from configparser import SectionProxy
from functools import partial
from itertools import product
from pathlib import Path

from trainkit.messages.rules.context import Context
from trainkit.messages.rules.excerpts import JUST_ABOVE, LONGEST_LINE, Excerpt
from trainkit.messages.rules.rule import Judgement, Rule, Severity
from trainkit.messages.rules.squeezed import Squeezed
from trainkit.report import Finding, Fix
from trainkit.report.remedies import prose, read_sections, remedy

SECTIONS = list(read_sections(Path(__file__).with_name("failures.ini")).values())


def _has_clue(section: SectionProxy, context: Context) -> bool:
    return "clue" not in section or section["clue"] in context.clues


def _fix(section: SectionProxy) -> Fix:
    if "fix" not in section:
        return remedy(section.name)
    return Fix(section.name.partition(":")[0], summary=prose(section, "fix"), edit=section.get("edit", ""))


def _judge(section: SectionProxy, position: int, seen: Excerpt, context: Context) -> Judgement | None:
    around = Squeezed(seen.above.raw[-JUST_ABOVE:] + seen.whole_message)
    if not (_has_clue(section, context) and around.find(section.get("under", ""))):
        return None
    if "not_under" in section and around.find(section["not_under"]):
        return None
    if "line" in section and not re.fullmatch(section["line"], (seen.lead + seen.first_line).strip()):
        return None
    traits = section.get("is", "").split()
    finding = Finding(section["id"], section["headline"], fixes=[_fix(section)])
    if "quotes" in section and (cause := re.search(rf"{section['quotes']}\s*(\S.*)", seen.whole_message)):
        finding.headline += f": {cause[1][:LONGEST_LINE]}"
    if "limit" in traits:
        finding.facts["machine_limit"] = True
    if "interrupt" in traits:
        finding.facts["interrupted"] = True
    return Judgement(finding, Severity.SYMPTOM if "symptom" in traits else Severity.ERROR, precedence=-position)


def hint_for(messages: list[str], context: Context) -> tuple[str, str]:
    """What is known about an exception that no rule explains, if anything, and the verb that would find out more."""
    hints = [section for section in SECTIONS if "id" not in section and _has_clue(section, context)]
    for words, section in product(map(Squeezed, messages), hints):
        if any(map(words.find, section["says"].splitlines())):
            return prose(section, "fix"), section.get("verb", "check")
    return "", "check"


RULES = tuple(
    Rule(says, partial(_judge, section, position), is_notice="notice" in section.get("is", ""), is_common=True)
    for position, section in enumerate(SECTIONS, 1)
    if "id" in section
    for says in section["says"].splitlines()
)
