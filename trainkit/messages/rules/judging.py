"""Puts each collected message to its rule, and weighs the answer by where the message stands."""

import re
from dataclasses import dataclass, field

from trainkit.messages.rules.evidence import Evidence
from trainkit.messages.rules.excerpts import Excerpt, Raised
from trainkit.messages.rules.rule import Context, Diagnosis, Rule, Sighting, Weight
from trainkit.messages.rules.squeezed import Squeezed, phrase
from trainkit.messages.rules.tracebacks import user_location
from trainkit.report import Finding, Fix
from trainkit.report.exhibits import Listing

STOPPED = "stopped-from-outside"
_TRAINING_GOES_ON = r"loss [:=]? \d"  # after an error that was caught and printed, as by a search for the batch size
_SPAWNED_RANK = r"-- Process (\d{1,6}) terminated with the following error"


@dataclass
class Judged:
    rule: Rule | None  # None for an exception that is known by its frames
    excerpt: Excerpt
    diagnosis: Diagnosis
    rank: int | None
    other_ranks: set[int] = field(default_factory=set)  # whose copies of the message were not kept

    @property
    def is_common(self) -> bool:
        return self.rule is None or self.rule.is_common


def judge(evidence: Evidence, context: Context) -> list[Judged]:
    judged = []
    for rule, kept in evidence.excerpts.items():
        messages, found = [Squeezed(excerpt.after) for excerpt in kept.items()], []
        for excerpt, message in zip(kept.items(), messages, strict=True):
            seen = Sighting(Squeezed(excerpt.before), message, messages)
            diagnosis = rule.judge(seen, context)
            if diagnosis and _weigh(diagnosis, rule, seen, excerpt, context):
                diagnosis.finding.exhibits.append(_quote(seen.own_lines, excerpt))
                found.append(Judged(rule, excerpt, diagnosis, _rank(excerpt, seen.before, diagnosis.rank)))
        if len(found) == len(messages) and all(item.rank == item.excerpt.rank for item in found):
            for item in found:
                item.other_ranks = evidence.ranks[rule]
        judged += found
    return judged


def _weigh(diagnosis: Diagnosis, rule: Rule, seen: Sighting, excerpt: Excerpt, context: Context) -> bool:
    """Lower the weight of words that were not raised. False if they count for nothing."""
    has_figures = any(type(value) is int for value in diagnosis.finding.facts.values())
    if seen.is_quoted and not has_figures:
        return False
    # A launcher tells of a signal that it got at the level of a warning.
    if excerpt.is_in_warning and diagnosis.weight < Weight.WARNING and diagnosis.finding.id != STOPPED:
        diagnosis.weight = Weight.WARNING
        return not rule.is_common
    if rule.is_common:
        is_raised = seen.is_raised or bool(re.match(r"\w*(Error|Interrupt)", excerpt.after))
        if is_raised and excerpt.has_frames:
            diagnosis.finding.locations = user_location(seen.traceback)
        if rule.is_notice or (is_raised and not excerpt.was_survived):
            return True
        diagnosis.weight = Weight.MENTION
        return "few-words" in context.clues and not excerpt.has_frames and not excerpt.is_in_warning
    if diagnosis.weight == Weight.ERROR and not rule.is_notice:
        if seen.is_raised:
            diagnosis.finding.locations = user_location(seen.traceback)
        elif not has_figures or seen.message.find(_TRAINING_GOES_ON):
            diagnosis.weight = Weight.MENTION
    return True


def in_dataset(error: Raised) -> Judged | None:
    """Any exception under a DataLoader's `fetch` comes from the dataset, a transform or `collate_fn`."""
    excerpt = error.first
    if excerpt.was_survived or not excerpt.traceback.find(r"_utils/?fetch\.py|in _worker_loop"):
        return None
    summary = "Log the sample's index, run with `num_workers=0`, and repair that sample or filter it out."
    fix = Fix("find-the-sample", summary=summary, detail="If the very first batch fails, check the paths and the code.")
    headline = f"Loading a sample raised {excerpt.message.partition(chr(10))[0]:.300}"
    if excerpt.traceback.find("in _worker_loop"):
        headline += " (in a DataLoader worker)"
    finding = Finding("dataset-error", headline, locations=user_location(excerpt.traceback), fixes=[fix])
    finding.exhibits.append(_quote(excerpt.message, excerpt))
    return Judged(None, excerpt, Diagnosis(finding), _rank(excerpt, Squeezed(excerpt.before)), error.ranks)


def _rank(excerpt: Excerpt, before: Squeezed, stated: int | None = None) -> int | None:
    if excerpt.rank_is_certain:
        return excerpt.rank
    wrapped = phrase(_SPAWNED_RANK).findall(before.text)
    spawned = int(wrapped[-1]) if wrapped else None
    return next((rank for rank in (stated, spawned, excerpt.rank) if rank is not None), None)


def _quote(message: str, excerpt: Excerpt) -> Listing:
    return Listing(message, f"The message {excerpt.place}".strip())
