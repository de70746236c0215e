"""Recognises failures from their messages. Every tool explains an error through these rules."""

from trainkit.logs.rules.matches import Matches, Passage
from trainkit.logs.rules.ranking import conclude
from trainkit.report import Finding


def recognise(text: str, *, torch_version: str | None = None) -> list[Finding]:
    """The failures in one clean traceback or output, root cause first; empty if none is known, or only a warning."""
    matches = Matches()
    matches.read(Passage.whole(text))
    return conclude(matches, torch_version).causes
