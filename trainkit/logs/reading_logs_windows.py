"""Streams a log of any size as overlapping windows, and skips those with nothing new in them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

from trainkit.logs.rules.tracebacks_rules_squeezed import IGNORED, LOWER_CASE

CORE = 1 << 18  # characters
MARGIN = 1 << 16
NEAR = 1 << 12  # a cue this close to a core may belong to a message inside it
MOST_REPEATS = 4  # windows that are read for one wording
ENOUGH_STEPS = 1000  # to show that a job went on
MOST_WORDINGS = 50_000
# Every failure, environment report and nvidia-smi table has one of these words in it or beside it.
_CUES = (
    "error: exception warning: traceback( killed signal outofmemory sharedmemory memorylimit memoryerror buserror "
    "terminated timeout timedout exitcode returncode withcode dueto nccl torchversion torch: torch= mib/"
)
# A wording is a cue and the letters after it, so lines that differ only in their numbers count as one.
_WORDINGS = [(cue.encode(), re.compile(re.escape(cue).encode() + b".{60}")) for cue in _CUES.split()]
_NOISE = IGNORED + b"0123456789.,-+"


@dataclass(frozen=True)
class Window:
    """`core` is examined, with `before` and `after` as its context."""

    before: str
    core: str
    after: str
    first_line: int  # the number of the line that `before` starts in
    skipped_steps: int = 0  # about how many lines of progress were passed over since the window before


def windows(blocks: Iterable[str]) -> Iterator[Window]:
    seen: Counter[bytes] = Counter()
    before, line, steps = "", 1, 0
    for core, following in pairwise(chain(_cores(blocks), [""])):
        # The two ends are always read, so a log of up to two cores is never filtered.
        if not before or not following or _has_news(before[-NEAR:] + core + following[:NEAR], seen):
            yield Window(before, core, following[:MARGIN], line - before.count("\n"), steps)
            steps = 0
        elif steps < ENOUGH_STEPS:
            steps += max(core.count("%|"), core.count("loss:"), core.count("loss "), core.count("Loss"))
        line += core.count("\n")
        before = core[-MARGIN:]


def _cores(blocks: Iterable[str]) -> Iterator[str]:
    """The text in pieces that end with a line if they can. Rules match across a cut, as across any wrapping."""
    held = ""
    for block in blocks:
        held += block
        while len(held) > CORE:
            cuts = (held.rfind(mark, CORE // 2, CORE) + len(mark) for mark in ("\n", "\r", "\\n", " "))
            cut = next((cut for cut in cuts if cut > CORE // 2), CORE)
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held


def _has_news(text: str, seen: Counter[bytes]) -> bool:
    letters = text.encode("ascii", "ignore").translate(LOWER_CASE, _NOISE)
    wordings = {wording for cue, pattern in _WORDINGS if cue in letters for wording in pattern.findall(letters)}
    if len(seen) > MOST_WORDINGS:
        seen.clear()
    seen.update(wordings)
    return any(seen[wording] <= MOST_REPEATS for wording in wordings)
