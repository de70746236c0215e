"""From the evidence to findings: judges each message, merges the ranks and puts the root cause first."""

from dataclasses import dataclass, field

from trainkit.messages.rules.evidence import Evidence, Excerpt
from trainkit.messages.rules.rule import Context, Diagnosis, Rule, Sighting, Weight
from trainkit.messages.rules.squeezed import Squeezed, phrase
from trainkit.messages.rules.tracebacks import NATIVE_FAILURE, has_frames, is_wrapper, message_lines, user_location
from trainkit.messages.rules.versions import parse_version
from trainkit.report import Finding
from trainkit.report.exhibits import Listing, Table
from trainkit.units import name_ranks, plural

NEARBY_LINES = 300  # an exception this close to a kill or a timeout is taken for its cause
MOST_ROWS = 12
_TRAINING_GOES_ON = r"loss [:=]? \d"  # after an error that was caught and printed, as by a search for the batch size
_SPAWNED_RANK = r"-- Process (\d{1,6}) terminated with the following error"


@dataclass
class Conclusion:
    findings: list[Finding]
    only_warnings: bool = False
    unexplained: list[Excerpt] = field(default_factory=list)  # exceptions that no rule knows, in the log's order
    wrappers: list[Excerpt] = field(default_factory=list)  # exceptions that only pass a failure on
    set_aside: list[Finding] = field(default_factory=list)  # recognised, but no explanation of `unexplained`


@dataclass
class Judged:
    rule: Rule
    excerpt: Excerpt
    diagnosis: Diagnosis
    rank: int | None


def conclude(evidence: Evidence, torch_version: str | None = None) -> Conclusion:
    context = Context(parse_version(torch_version or evidence.torch_version or ""), frozenset(evidence.clues))
    judged = _without_vague(everything := _judge(evidence, context))
    exceptions = sorted(evidence.exceptions.values(), key=lambda excerpt: excerpt.place)
    answered = {item.rule.phrase for item in everything}
    unknown = [error for error in exceptions if not any(map(Squeezed(_message(error)).find, answered))]
    unexplained = [error for error in unknown if not is_wrapper(_message(error))]
    wrappers = [error for error in unknown if error not in unexplained]

    groups: dict[str, list[Judged]] = {}
    for item in sorted(judged, key=lambda item: (item.diagnosis.weight, item.excerpt.place)):
        groups.setdefault(item.diagnosis.finding.id, []).append(item)
    causes = [group for group in groups.values() if _can_be_root(group, unexplained, wrappers)]
    if not causes:
        aside = [_merge(group, evidence) for group in groups.values()] + evidence.memory.findings(context)
        if unknown:
            return Conclusion([], False, unexplained, wrappers, aside)
        return Conclusion(aside)
    kept = causes + [group for group in groups.values() if group not in causes]
    kept = [group for group in kept if group is causes[0] or group[0].diagnosis.weight != Weight.MENTION]
    findings = [_merge(group, evidence) for group in kept] + evidence.memory.findings(context)
    weight = causes[0][0].diagnosis.weight
    if findings[0].facts.get("rank") is None and weight <= Weight.SYMPTOM and evidence.first_failed_rank is not None:
        findings[0].facts["rank"] = evidence.first_failed_rank
    return Conclusion(findings, weight >= Weight.WARNING, unexplained, wrappers)


def _message(exception: Excerpt) -> str:
    return message_lines(exception.after)


def _judge(evidence: Evidence, context: Context) -> list[Judged]:
    judged = []
    for rule, excerpts in evidence.excerpts.items():
        for excerpt in excerpts.items():
            sighting = Sighting(Squeezed(excerpt.before), Squeezed(excerpt.after))
            diagnosis = rule.judge(sighting, context)
            if diagnosis is None or (sighting.is_quoted and not _has_runtime_values(diagnosis.finding)):
                continue
            if diagnosis.weight == Weight.ERROR and not rule.is_notice:
                if sighting.is_raised:
                    diagnosis.finding.locations = user_location(sighting.traceback)
                elif not _has_runtime_values(diagnosis.finding) or sighting.message.find(_TRAINING_GOES_ON):
                    diagnosis.weight = Weight.MENTION
            diagnosis.finding.exhibits.append(_quote(sighting, excerpt))
            judged.append(Judged(rule, excerpt, diagnosis, _rank(excerpt, diagnosis, sighting)))
    return judged


def _has_runtime_values(finding: Finding) -> bool:
    return any(type(value) is int for value in finding.facts.values())


def _rank(excerpt: Excerpt, diagnosis: Diagnosis, sighting: Sighting) -> int | None:
    if excerpt.rank_is_certain:
        return excerpt.rank
    wrapped = phrase(_SPAWNED_RANK).findall(sighting.before.text)
    spawned = int(wrapped[-1]) if wrapped else None
    return next((rank for rank in (diagnosis.rank, spawned, excerpt.rank) if rank is not None), None)


def _quote(sighting: Sighting, excerpt: Excerpt) -> Listing:
    return Listing(message_lines(sighting.lead + excerpt.after), f"The message {excerpt.place}".strip())


def _without_vague(judged: list[Judged]) -> list[Judged]:
    precise = {(item.diagnosis.finding.id, item.diagnosis.weight) for item in judged if not item.diagnosis.yields_to}
    return [
        item
        for item in judged
        if not any(id in item.diagnosis.yields_to and weight <= item.diagnosis.weight for id, weight in precise)
    ]


def _can_be_root(group: list[Judged], unexplained: list[Excerpt], wrappers: list[Excerpt]) -> bool:
    first = group[0]
    if first.diagnosis.weight == Weight.ERROR:
        return True
    if first.diagnosis.weight == Weight.MENTION:
        return not unexplained
    if first.diagnosis.weight != Weight.SYMPTOM:
        crashes = [error for error in (*unexplained, *wrappers) if not error.after.startswith("KeyboardInterrupt")]
        return all(error.place < first.excerpt.place and _was_handled(error) for error in crashes)
    waiting = {item.rank for item in group}
    return not any(_brought_on(error, first.excerpt, waiting) for error in unexplained)


def _was_handled(error: Excerpt) -> bool:
    """Whether the job outlived an exception: one in mid-line of logging, or a failed import before training."""
    if Squeezed(error.after).find(r"^(Import|ModuleNotFound)Error:.*(loss|epoch|step) [:=\[]* \d"):
        return True
    if NATIVE_FAILURE.match(error.after):
        return False
    return bool(error.before.rpartition("\n")[2].strip()) and not has_frames(Squeezed(error.before[-1500:]))


def _brought_on(error: Excerpt, symptom: Excerpt, waiting: set[int | None]) -> bool:
    """Whether a kill or a timeout may be no more than the aftermath of an exception."""
    if _was_handled(error):
        return False
    is_peer = error.rank is not None and error.rank not in waiting
    if error.place.source != symptom.place.source:
        return is_peer or error.rank is None
    return abs(error.place.line - symptom.place.line) <= NEARBY_LINES and (error.place < symptom.place or is_peer)


def _merge(group: list[Judged], evidence: Evidence) -> Finding:
    """One finding for all who report the same cause: the first of those that say the most."""
    strongest = [item for item in group if item.diagnosis.weight == group[0].diagnosis.weight]
    chosen = max(strongest, key=lambda item: _substance(item.diagnosis.finding))
    finding = chosen.diagnosis.finding
    ranks = {item.rank for item in group if item.rank is not None}
    for rule in {item.rule for item in group}:
        agreeing = [item for item in group if item.rule is rule and item.rank == item.excerpt.rank]
        if len(agreeing) == len(evidence.excerpts[rule].items()):
            ranks |= evidence.ranks[rule]
    finding.names = list(dict.fromkeys(name for item in (chosen, *group) for name in item.diagnosis.finding.names))
    finding.locations = next((found for item in (chosen, *group) if (found := item.diagnosis.finding.locations)), [])
    if ranks:
        first = next(item.rank for item in (chosen, *group) if item.rank is not None)
        finding.facts |= {"rank": first, "ranks": sorted(ranks)}
        finding.detail = f"{finding.detail} Reported by {_name(ranks)}.".strip()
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
        [f"{items[0].excerpt.place.line:,}", _name({i.rank for i in items if i.rank is not None}), headline]
        for headline, items in list(versions.items())[:MOST_ROWS]
    ]
    return [Table("It is reported in more than one form", ["Line", "From", "Report"], rows, "recorded", folded=True)]


def _name(ranks: set[int]) -> str:
    is_short = len(ranks) <= MOST_ROWS or max(ranks) - min(ranks) < len(ranks)
    return "an unnamed rank" if not ranks else name_ranks(ranks) if is_short else plural(len(ranks), "rank")
