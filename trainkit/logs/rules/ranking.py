"""Applies each rule to the messages that it matched, merges the ranks, and puts the root cause first."""

import re
from dataclasses import dataclass, field

from trainkit.exhibits import Listing, Table
from trainkit.logs.rules.context import Context, parse_version
from trainkit.logs.rules.excerpts import Excerpt, Raised
from trainkit.logs.rules.matches import Matches
from trainkit.logs.rules.rule import Judgement, Rule, Severity
from trainkit.logs.rules.tracebacks import is_wrapper, phrase, user_location
from trainkit.report import Finding
from trainkit.report.catalog import remedy
from trainkit.units import name_ranks, plural

STOPPED = "stopped-from-outside"
TRAINING_GOES_ON = r"loss [:=]? \d"  # after an error that was caught and printed, as by a search for the batch size
_SPAWNED_RANK = r"-- Process (\d{1,6}) terminated with the following error"

MOST_ROWS = 12
# `failed (exitcode: 1)` or `Exited with exit code 2`, and not a signal's -9 or 137
_EXITED_BY_ITSELF = re.compile(r"failed \(exitcode: [1-9]|Exited with exit code [1-9](?!\d\d)")


@dataclass
class RecognisedMessage:
    """One message that a rule recognised. It may become a finding."""

    rule: Rule | None  # None for an exception that is known by its frames
    excerpt: Excerpt
    judgement: Judgement
    rank: int | None
    other_ranks: set[int] = field(default_factory=set)  # whose copies of the message were not kept

    @property
    def is_common(self) -> bool:
        return self.rule is None or self.rule.is_common


@dataclass
class Conclusion:
    context: Context
    findings: list[Finding] = field(default_factory=list)
    severity: Severity | None = None  # of the first finding
    line: int = 0  # at which the first finding's message stands
    unexplained: list[Raised] = field(default_factory=list)  # exceptions that no rule knows, in the log's order
    wrappers: list[Raised] = field(default_factory=list)  # exceptions that only pass a failure on
    set_aside: list[Finding] = field(default_factory=list)  # recognised, but no explanation of `unexplained`

    @property
    def causes(self) -> list[Finding]:
        """The findings, if the first is something that a job can die of."""
        return self.findings if self.severity is not None and self.severity < Severity.WARNING else []

    @property
    def first_exception(self) -> Raised | None:
        """The unknown exception that began the failure."""
        errors = [error for error in self.unexplained if not error.first.was_survived] or self.wrappers
        errors = [error for error in errors if error.first.has_frames] or errors or self.unexplained
        if any(error.first.is_uncaught for error in errors):
            return next(error for error in errors if error.first.is_uncaught or error.first.link)
        # If an exception is far above the last one, the job continued after it.
        ends = {error.first.place.source: error.first.place for error in errors}
        near = (error for error in errors if error.last_place.is_near(ends[error.first.place.source]))
        return next(near, errors[-1] if errors else None)

    @property
    def last_exception(self) -> Excerpt:
        return (self.unexplained or self.wrappers)[-1].first


def conclude(matches: Matches, torch_version: str | None = None) -> Conclusion:
    context = Context(parse_version(torch_version or matches.torch_version or ""), frozenset(matches.clues))
    candidates, result = _judge(matches, context), Conclusion(context)
    answered = {item.rule.phrase for item in candidates if item.rule}
    for error in sorted(matches.exceptions.values(), key=lambda error: error.first.place):
        if any(map(error.first.says, answered)):
            continue
        if sample := None if error.first.message.startswith("KeyboardInterrupt") else _in_dataset(error):
            candidates.append(sample)
        else:
            (result.wrappers if is_wrapper(error.first.message) else result.unexplained).append(error)

    groups: dict[str, list[RecognisedMessage]] = {}
    for item in sorted(_worth_reporting(candidates), key=lambda item: (item.judgement.severity, item.excerpt.place)):
        groups.setdefault(item.judgement.finding.id, []).append(item)
    root = next((group for group in groups.values() if _can_be_root(group, result)), None)
    gap = matches.memory.findings(context)
    if root is None:
        aside = [_merge(group) for group in groups.values()] + gap
        (result.set_aside if result.unexplained or result.wrappers else result.findings).extend(aside)
        return result
    others = [group for group in groups.values() if group is not root and not _is_consequence(group[0])]
    result.findings = [_merge(group) for group in (root, *others)] + gap
    result.severity, result.line = root[0].judgement.severity, root[0].excerpt.place.line
    facts = result.findings[0].facts
    if facts.get("rank") is None and result.severity <= Severity.SYMPTOM and matches.first_failed_rank is not None:
        facts["rank"] = matches.first_failed_rank
    return result


def _judge(matches: Matches, context: Context) -> list[RecognisedMessage]:
    candidates = []
    for rule, kept in matches.excerpts.items():
        messages, found = [excerpt.after for excerpt in kept.items()], []
        for excerpt in kept.items():
            excerpt.alike = messages
            judgement = rule.judge(excerpt, context)
            if judgement and _weigh(judgement, rule, excerpt, context):
                judgement.finding.exhibits.append(_quote(excerpt.whole_message, excerpt))
                found.append(RecognisedMessage(rule, excerpt, judgement, _rank(excerpt, judgement.rank)))
        if len(found) == len(messages) and all(item.rank == item.excerpt.rank for item in found):
            for item in found:
                item.other_ranks = matches.ranks[rule]
        candidates += found
    return candidates


def _weigh(judgement: Judgement, rule: Rule, excerpt: Excerpt, context: Context) -> bool:
    """Lower the severity of words that were not raised. False if they count for nothing."""
    has_figures = any(type(value) is int for value in judgement.finding.facts.values())
    if excerpt.is_quoted and not has_figures:
        return False
    # A launcher logs a signal that it received as a warning.
    if excerpt.is_in_warning and judgement.severity < Severity.WARNING and judgement.finding.id != STOPPED:
        judgement.severity = Severity.WARNING
        return not rule.is_common
    if rule.is_common:
        is_raised = excerpt.is_raised or bool(re.match(r"\w*(Error|Interrupt)", excerpt.after.raw))
        if is_raised and excerpt.has_frames:
            judgement.finding.locations = user_location(excerpt.above)
        if rule.is_notice or (is_raised and not excerpt.was_survived):
            return True
        judgement.severity = Severity.MENTION
        return "few-words" in context.clues and not excerpt.has_frames and not excerpt.is_in_warning
    if judgement.severity == Severity.ERROR and not rule.is_notice:
        if excerpt.is_raised:
            judgement.finding.locations = user_location(excerpt.above)
        elif not has_figures or excerpt.after.find(TRAINING_GOES_ON):
            judgement.severity = Severity.MENTION
    return True


def _in_dataset(error: Raised) -> RecognisedMessage | None:
    """Any exception under a DataLoader's `fetch` comes from the dataset, a transform or `collate_fn`."""
    excerpt = error.first
    if excerpt.was_survived or not excerpt.traceback.find(r"_utils/?fetch\.py|in _worker_loop"):
        return None
    headline = f"Loading a sample raised {excerpt.first_line}"
    if excerpt.traceback.find("in _worker_loop"):
        headline += " (in a DataLoader worker)"
    finding = Finding(
        "dataset-error", headline, locations=user_location(excerpt.traceback), fixes=[remedy("find-the-sample")]
    )
    finding.exhibits.append(_quote(excerpt.message, excerpt))
    return RecognisedMessage(None, excerpt, Judgement(finding), _rank(excerpt), error.ranks)


def _rank(excerpt: Excerpt, stated: int | None = None) -> int | None:
    if excerpt.rank_is_certain:
        return excerpt.rank
    wrapped = phrase(_SPAWNED_RANK).findall(excerpt.before.text)
    spawned = int(wrapped[-1]) if wrapped else None
    return next((rank for rank in (stated, spawned, excerpt.rank) if rank is not None), None)


def _quote(message: str, excerpt: Excerpt) -> Listing:
    return Listing(message, f"The message {excerpt.place}".strip())


def _worth_reporting(candidates: list[RecognisedMessage]) -> list[RecognisedMessage]:
    """Drop a vague message if there is a precise one, and drop the errors that a signal from outside caused."""
    precise = {
        (item.judgement.finding.id, item.judgement.severity) for item in candidates if not item.judgement.yields_to
    }
    stop = min((item.excerpt.place for item in candidates if item.judgement.finding.id == STOPPED), default=None)

    def is_vague(item: RecognisedMessage) -> bool:
        return any(id in item.judgement.yields_to and severity <= item.judgement.severity for id, severity in precise)

    def follows_stop(item: RecognisedMessage) -> bool:
        place, may_follow = item.excerpt.place, item.is_common or item.judgement.severity == Severity.SYMPTOM
        is_later = stop is not None and place.source == stop.source and place > stop
        return is_later and may_follow and item.judgement.finding.id != STOPPED

    return [item for item in candidates if not is_vague(item) and not follows_stop(item)]


def _is_consequence(item: RecognisedMessage) -> bool:
    severity = item.judgement.severity
    return severity == Severity.MENTION or (item.is_common and severity == Severity.SYMPTOM)


def _can_be_root(group: list[RecognisedMessage], found: Conclusion) -> bool:
    first, severity = group[0], group[0].judgement.severity
    if severity == Severity.MENTION:
        return not found.unexplained
    if severity >= Severity.WARNING:
        return all(error.first.was_survived for error in (*found.unexplained, *found.wrappers))
    errors = [error for error in found.unexplained if not error.first.was_survived]
    if first.is_common:  # a message from native code is a part of the known crash
        errors = [error for error in errors if not error.first.is_native]
    if severity == Severity.ERROR:
        may_be_caught = first.is_common or first.excerpt.after.find(TRAINING_GOES_ON)
        return not may_be_caught or not any(_outranks(error, first) for error in errors)
    is_stop = first.judgement.finding.id == STOPPED
    if not any(error.first.is_uncaught for error in (*found.unexplained, *found.wrappers)):
        # The job lived to get the signal. A kill straight after an exception may be no more than its clean-up.
        is_later_kill = first.excerpt.message.startswith("Killed") and errors and errors[-1].first.may_be_survived
        errors = [error for error in errors if not (error.first.was_caught and (is_stop or is_later_kill))]
    if is_stop:
        errors += [error for error in found.wrappers if _EXITED_BY_ITSELF.match(error.first.message)]
    return not any(_may_have_caused(error, first, {item.rank for item in group}) for error in errors)


def _outranks(unknown: Raised, known: RecognisedMessage) -> bool:
    """Whether a known error happened in the clean-up after an unknown exception, or was caught before it."""
    error, excerpt = unknown.first, known.excerpt
    if not error.has_frames or error.place.source != excerpt.place.source:
        return False
    if error.place < excerpt.place:
        return known.is_common and (error.link == "during" or (error.is_uncaught and not error.link))
    is_notice = known.rule is not None and known.rule.is_notice
    was_caught = known.rule is not None and not (excerpt.is_uncaught or excerpt.link or is_notice)
    return error.is_uncaught and was_caught and excerpt.has_frames


def _may_have_caused(error: Raised, symptom: RecognisedMessage, waiting: set[int | None]) -> bool:
    """Whether a kill or a timeout may be only a consequence of an exception."""
    place, is_stop = symptom.excerpt.place, symptom.judgement.finding.id == STOPPED
    is_peer = bool(error.ranks - waiting)
    if is_stop and not (error.first.has_frames or error.first.is_native or error.ranks):
        return False  # such as a shell's complaint at the start of a batch script
    if error.first.place.source != place.source:
        return is_peer or not error.ranks
    if error.first.place > place:
        return is_peer and not is_stop and error.first.place.is_near(place)
    return error.first.is_uncaught or error.first.place.is_near(place) or error.last_place.is_near(place)


def _merge(group: list[RecognisedMessage]) -> Finding:
    """One finding for all who report the same cause: the first of those that say the most."""
    strongest = [item for item in group if item.judgement.severity == group[0].judgement.severity]
    chosen = max(strongest, key=lambda item: (item.judgement.precedence, _substance(item.judgement.finding)))
    finding = chosen.judgement.finding
    ranks = {rank for item in group for rank in (item.rank, *item.other_ranks) if rank is not None}
    finding.names = list(dict.fromkeys(name for item in (chosen, *group) for name in item.judgement.finding.names))
    finding.locations = next((found for item in (chosen, *group) if (found := item.judgement.finding.locations)), [])
    if ranks:
        first = next((item.rank for item in (chosen, *group) if item.rank is not None), min(ranks))
        finding.facts |= {"rank": first, "ranks": sorted(ranks)}
        finding.detail = f"{finding.detail} Reported by {who(ranks)}.".strip()
    finding.exhibits += _differences([item for item in strongest if item.rule is chosen.rule])
    return finding


def _substance(finding: Finding) -> int:
    return sum(value is not None and value is not False for value in finding.facts.values()) + bool(finding.names)


def _differences(group: list[RecognisedMessage]) -> list[Table]:
    by_headline: dict[str, list[RecognisedMessage]] = {}
    for item in group:
        by_headline.setdefault(item.judgement.finding.headline, []).append(item)
    if len(by_headline) < 2:
        return []
    rows = [
        [f"{items[0].excerpt.place.line:,}", who({i.rank for i in items if i.rank is not None}), headline]
        for headline, items in list(by_headline.items())[:MOST_ROWS]
    ]
    return [
        Table("The log reports this failure in several ways", ["Line", "From", "Report"], rows, "recorded", folded=True)
    ]


def who(ranks: set[int]) -> str:
    is_short = len(ranks) <= MOST_ROWS or max(ranks) - min(ranks) < len(ranks)
    return "an unknown rank" if not ranks else name_ranks(ranks) if is_short else plural(len(ranks), "rank")
