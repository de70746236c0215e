"""From the evidence to findings: merges the ranks and puts the root cause first."""

import re
from dataclasses import dataclass, field

from trainkit.messages.rules.evidence import Evidence
from trainkit.messages.rules.excerpts import Raised
from trainkit.messages.rules.judging import STOPPED, Judged, in_dataset, judge
from trainkit.messages.rules.rule import Context, Weight
from trainkit.messages.rules.tracebacks import is_wrapper
from trainkit.messages.rules.versions import parse_version
from trainkit.report import Finding
from trainkit.report.exhibits import Table
from trainkit.units import name_ranks, plural

MOST_ROWS = 12
_EXITED_BY_ITSELF = re.compile(r"failed \(exitcode: [1-9]|Exited with exit code [1-9](?!\d\d)")


@dataclass
class Conclusion:
    context: Context
    findings: list[Finding] = field(default_factory=list)
    weight: Weight | None = None  # of the first finding
    line: int = 0  # at which the first finding's message stands
    unexplained: list[Raised] = field(default_factory=list)  # exceptions that no rule knows, in the log's order
    wrappers: list[Raised] = field(default_factory=list)  # exceptions that only pass a failure on
    set_aside: list[Finding] = field(default_factory=list)  # recognised, but no explanation of `unexplained`

    @property
    def causes(self) -> list[Finding]:
        """The findings, if the first is something that a job can die of."""
        return self.findings if self.weight is not None and self.weight < Weight.WARNING else []

    @property
    def first_exception(self) -> Raised | None:
        """The unknown exception that began the failure."""
        errors = [error for error in self.unexplained if not error.first.was_survived] or self.wrappers
        errors = [error for error in errors if error.first.has_frames] or errors or self.unexplained
        if any(error.first.is_uncaught for error in errors):
            return next(error for error in errors if error.first.is_uncaught or error.first.link)
        # One far above the last was outlived.
        ends = {error.first.place.source: error.first.place for error in errors}
        near = (error for error in errors if error.last_place.is_near(ends[error.first.place.source]))
        return next(near, errors[-1] if errors else None)


def conclude(evidence: Evidence, torch_version: str | None = None) -> Conclusion:
    context = Context(parse_version(torch_version or evidence.torch_version or ""), frozenset(evidence.clues))
    judged, result = judge(evidence, context), Conclusion(context)
    answered = {item.rule.phrase for item in judged if item.rule}
    for error in sorted(evidence.exceptions.values(), key=lambda error: error.first.place):
        if any(map(error.first.says, answered)):
            continue
        if sample := None if error.first.after.startswith("KeyboardInterrupt") else in_dataset(error):
            judged.append(sample)
        else:
            (result.wrappers if is_wrapper(error.first.message) else result.unexplained).append(error)

    groups: dict[str, list[Judged]] = {}
    for item in sorted(_worth_reporting(judged), key=lambda item: (item.diagnosis.weight, item.excerpt.place)):
        groups.setdefault(item.diagnosis.finding.id, []).append(item)
    root = next((group for group in groups.values() if _can_be_root(group, result)), None)
    gap = evidence.memory.findings(context)
    if root is None:
        aside = [_merge(group) for group in groups.values()] + gap
        (result.set_aside if result.unexplained or result.wrappers else result.findings).extend(aside)
        return result
    others = [group for group in groups.values() if group is not root and not _is_aftermath(group[0])]
    result.findings = [_merge(group) for group in (root, *others)] + gap
    result.weight, result.line = root[0].diagnosis.weight, root[0].excerpt.place.line
    facts = result.findings[0].facts
    if facts.get("rank") is None and result.weight <= Weight.SYMPTOM and evidence.first_failed_rank is not None:
        facts["rank"] = evidence.first_failed_rank
    return result


def _worth_reporting(judged: list[Judged]) -> list[Judged]:
    """Without vague messages that have a precise twin, and without what a signal from outside brought on."""
    precise = {(item.diagnosis.finding.id, item.diagnosis.weight) for item in judged if not item.diagnosis.yields_to}
    stop = min((item.excerpt.place for item in judged if item.diagnosis.finding.id == STOPPED), default=None)

    def is_vague(item: Judged) -> bool:
        return any(id in item.diagnosis.yields_to and weight <= item.diagnosis.weight for id, weight in precise)

    def follows_stop(item: Judged) -> bool:
        place, may_follow = item.excerpt.place, item.is_common or item.diagnosis.weight == Weight.SYMPTOM
        is_later = stop is not None and place.source == stop.source and place > stop
        return is_later and may_follow and item.diagnosis.finding.id != STOPPED

    return [item for item in judged if not is_vague(item) and not follows_stop(item)]


def _is_aftermath(item: Judged) -> bool:
    weight = item.diagnosis.weight
    return weight == Weight.MENTION or (item.is_common and weight == Weight.SYMPTOM)


def _can_be_root(group: list[Judged], found: Conclusion) -> bool:
    first, weight = group[0], group[0].diagnosis.weight
    if weight == Weight.MENTION:
        return not found.unexplained
    if weight >= Weight.WARNING:
        return all(error.first.was_survived for error in (*found.unexplained, *found.wrappers))
    errors = [error for error in found.unexplained if not error.first.was_survived]
    if first.is_common:  # native code's last words belong to a known crash, and are no rival to it
        errors = [error for error in errors if not error.first.is_native]
    if weight == Weight.ERROR:
        return not first.is_common or not any(_outranks(error, first) for error in errors)
    if first.diagnosis.finding.id == STOPPED:
        errors += [error for error in found.wrappers if _EXITED_BY_ITSELF.match(error.first.after)]
    return not any(_brought_on(error, first, {item.rank for item in group}) for error in errors)


def _outranks(unknown: Raised, known: Judged) -> bool:
    """Whether a common error came of cleaning up after an unknown exception, or was caught before it."""
    error, excerpt = unknown.first, known.excerpt
    if not error.has_frames or error.place.source != excerpt.place.source:
        return False
    if error.place < excerpt.place:
        return error.link == "during" or (error.is_uncaught and not error.link)
    is_notice = known.rule is not None and known.rule.is_notice
    was_caught = known.rule is not None and not (excerpt.is_uncaught or excerpt.link or is_notice)
    return error.is_uncaught and was_caught and excerpt.has_frames


def _brought_on(error: Raised, symptom: Judged, waiting: set[int | None]) -> bool:
    """Whether a kill or a timeout may be no more than the aftermath of an exception."""
    place, is_stop = symptom.excerpt.place, symptom.diagnosis.finding.id == STOPPED
    is_peer = bool(error.ranks - waiting)
    if error.first.place.source != place.source:
        return is_peer or not error.ranks
    if error.first.place > place:
        return is_peer and not is_stop and error.first.place.is_near(place)
    return error.first.is_uncaught or error.first.place.is_near(place) or error.last_place.is_near(place)


def _merge(group: list[Judged]) -> Finding:
    """One finding for all who report the same cause: the first of those that say the most."""
    strongest = [item for item in group if item.diagnosis.weight == group[0].diagnosis.weight]
    chosen = max(strongest, key=lambda item: (item.diagnosis.precedence, _substance(item.diagnosis.finding)))
    finding = chosen.diagnosis.finding
    ranks = {rank for item in group for rank in (item.rank, *item.other_ranks) if rank is not None}
    finding.names = list(dict.fromkeys(name for item in (chosen, *group) for name in item.diagnosis.finding.names))
    finding.locations = next((found for item in (chosen, *group) if (found := item.diagnosis.finding.locations)), [])
    if ranks:
        first = next((item.rank for item in (chosen, *group) if item.rank is not None), min(ranks))
        finding.facts |= {"rank": first, "ranks": sorted(ranks)}
        finding.detail = f"{finding.detail} Reported by {who(ranks)}.".strip()
    finding.exhibits += _differences([item for item in strongest if item.rule is chosen.rule])
    return finding


def _substance(finding: Finding) -> int:
    return sum(value is not None and value is not False for value in finding.facts.values()) + bool(finding.names)


def _differences(group: list[Judged]) -> list[Table]:
    versions: dict[str, list[Judged]] = {}
    for item in group:
        versions.setdefault(item.diagnosis.finding.headline, []).append(item)
    if len(versions) < 2:
        return []
    rows = [
        [f"{items[0].excerpt.place.line:,}", who({i.rank for i in items if i.rank is not None}), headline]
        for headline, items in list(versions.items())[:MOST_ROWS]
    ]
    return [Table("It is reported in more than one form", ["Line", "From", "Report"], rows, "recorded", folded=True)]


def who(ranks: set[int]) -> str:
    is_short = len(ranks) <= MOST_ROWS or max(ranks) - min(ranks) < len(ranks)
    return "an unnamed rank" if not ranks else name_ranks(ranks) if is_short else plural(len(ranks), "rank")
