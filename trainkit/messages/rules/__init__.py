"""Recognises failures from their messages. Every verb explains an error through these rules."""

from trainkit.messages.rules.evidence import Evidence, Passage
from trainkit.messages.rules.ranking import conclude
from trainkit.report import Finding


def recognise(text: str, *, torch_version: str | None = None) -> list[Finding]:
    """The failures in one clean traceback or output, root cause first; empty if none is known, or only a warning."""
    evidence = Evidence()
    evidence.read(Passage.whole(text))
    return conclude(evidence, torch_version).causes
