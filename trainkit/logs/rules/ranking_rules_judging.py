"""Puts each collected message to its rule, and weighs the answer by where the message stands."""

import re
from dataclasses import dataclass, field

from trainkit.exhibits import Listing
from trainkit.logs.rules.context import Context
from trainkit.logs.rules.excerpts import Excerpt, Raised
from trainkit.logs.rules.matches import Matches
from trainkit.logs.rules.rule import Judgement, Rule, Severity
from trainkit.logs.rules.tracebacks import user_location
from trainkit.logs.rules.tracebacks_rules_squeezed import phrase
from trainkit.report import Finding
from trainkit.report.catalog_remedies import remedy

STOPPED = "stopped-from-outside"
TRAINING_GOES_ON = r"loss [:=]? \d"  # after an error that was caught and printed, as by a search for the batch size
_SPAWNED_RANK = r"-- Process (\d{1,6}) terminated with the following error"


@dataclass
class Ruling:
    rule: Rule | None  # None for an exception that is known by its frames
    excerpt: Excerpt
    judgement: Judgement
    rank: int | None
    other_ranks: set[int] = field(default_factory=set)  # whose copies of the message were not kept

    @property
    def is_common(self) -> bool:
        return self.rule is None or self.rule.is_common


def judge(matches: Matches, context: Context) -> list[Ruling]:
    rulings = []
    for rule, kept in matches.excerpts.items():
        messages, found = [excerpt.after for excerpt in kept.items()], []
        for excerpt in kept.items():
            excerpt.alike = messages
            judgement = rule.judge(excerpt, context)
            if judgement and _weigh(judgement, rule, excerpt, context):
                judgement.finding.exhibits.append(_quote(excerpt.whole_message, excerpt))
                found.append(Ruling(rule, excerpt, judgement, _rank(excerpt, judgement.rank)))
        if len(found) == len(messages) and all(item.rank == item.excerpt.rank for item in found):
            for item in found:
                item.other_ranks = matches.ranks[rule]
        rulings += found
    return rulings


def _weigh(judgement: Judgement, rule: Rule, excerpt: Excerpt, context: Context) -> bool:
    """Lower the severity of words that were not raised. False if they count for nothing."""
    has_figures = any(type(value) is int for value in judgement.finding.facts.values())
    if excerpt.is_quoted and not has_figures:
        return False
    # A launcher tells of a signal that it got at the level of a warning.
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


def in_dataset(error: Raised) -> Ruling | None:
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
    return Ruling(None, excerpt, Judgement(finding), _rank(excerpt), error.ranks)


def _rank(excerpt: Excerpt, stated: int | None = None) -> int | None:
    if excerpt.rank_is_certain:
        return excerpt.rank
    wrapped = phrase(_SPAWNED_RANK).findall(excerpt.before.text)
    spawned = int(wrapped[-1]) if wrapped else None
    return next((rank for rank in (stated, spawned, excerpt.rank) if rank is not None), None)


def _quote(message: str, excerpt: Excerpt) -> Listing:
    return Listing(message, f"The message {excerpt.place}".strip())
