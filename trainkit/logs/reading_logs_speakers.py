"""Takes the prefixes off a window's lines, and sorts interleaved lines by the process that wrote them."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from trainkit.logs.cleaning import clean_lines
from trainkit.logs.reading_logs_runs import Runs
from trainkit.logs.reading_logs_windows import Window
from trainkit.logs.rules.matches import Passage
from trainkit.logs.rules.tracebacks import STARTS_AFRESH

# `09:14:52,120`, `09:14:52.120345Z`
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,:]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d/\d\d(?:/\d{2,4})?|[A-Z][a-z]{2} [ \d]\d)"  # `2025-03-11`, `03/11`, `Mar 11`
# ` - ERROR -`, `[INFO]`, ` stderr F`
_LEVEL = r"(?: {1,3}[-|])? {0,3}\[?(?:INFO|ERROR|WARNING|CRITICAL|DEBUG|std(?:err|out)(?: [FP])?)\]?(?: {1,6}[-|]|:)?"
_PREFIX = re.compile(
    r"\[rank(?P<rank>\d{1,6})\]:"
    # torchrun's `[default0]:`, MPI's `[1,3]<stderr>:`
    r"|\[default(?P<local>\d{1,6})\]:|\[\d{1,6},(?P<mpi>\d{1,6})\]<std(?:err|out)>:"
    # Ray's `(Worker pid=812)`, Compose's `trainer-1  |`, kubectl's `[pod/name]`
    r"|(?P<name>\(\w{1,60}(?: \w{1,20})? pid=\d{1,10}(?:, ip=[\d.]{7,15})?\)"
    r"|[\w.-]{1,60}[-_]\d{1,4} {1,20}\||\[pod/[\w./-]{1,200}\])"
    rf"|\[?(?:{_DATE}[T _-])?{_CLOCK}\]?(?:{_LEVEL}){{0,2}}(?::| [-|])?"
    # Kaggle's `12.3s 45`, a quotation's `>`, pytest's `E   `
    r"|\d{1,7}\.\ds[ \t]\d{1,7}(?=[ \t])|>(?= |$)|std(?:err|out):|E(?=   )"
)
# srun's ` 3:` and pdsh's `gpu07:`. A wrapped line can start like this too, so they count only in numbers.
_LABEL = re.compile(
    r" {0,4}(?P<task>\d{1,5}):(?= |$)|(?P<host>[a-z][a-z_.-]{0,40}\d[\w.-]{0,40}|\d{1,3}(?:\.\d{1,3}){3}):(?= |$)"
)
FEWEST_LABELS = 3
MOST_PREFIXES = 6
BEFORE, CORE, AFTER = range(3)


class Speaker(NamedTuple):
    name: str = ""
    rank: int | None = None
    is_certain: bool = False


_NOBODY = Speaker()


class _SpokenLine(NamedTuple):
    region: int  # BEFORE, CORE or AFTER
    number: int
    text: str
    bars: int  # progress bars that were taken out just before it


def passages(window: Window, source: str, rank: int | None, position: int, runs: Runs) -> Iterator[tuple[int, Passage]]:
    """One passage for each speaker in each part of the log. `position` is above that of any earlier window's line."""
    lines = list(_numbered(window))
    stripped = [_strip(line.text, False) for line in lines]
    labelled = sum(bool(_LABEL.match(text)) for _, text in stripped)
    if labelled >= FEWEST_LABELS or (labelled and 2 * labelled >= sum(bool(text) for _, text in stripped)):
        stripped = [_strip(line.text, True) for line in lines]
    runs.look_ahead(window.core, window.skipped_steps)
    spoken: dict[tuple[int, Speaker], list[int]] = {}
    speaker = _NOBODY
    for index, ((named, text), (_, following)) in enumerate(pairwise([*stripped, (_NOBODY, "")])):
        # A line with no prefix continues the one above, as wrapped lines do, unless it plainly starts something.
        if named != _NOBODY or (speaker != _NOBODY and STARTS_AFRESH.match(text)):
            speaker = named
        if lines[index].region == CORE:
            runs.read(text, following, named.rank if named.is_certain else None, lines[index].bars)
        spoken.setdefault((runs.part, speaker), []).append(index)
    for (part, speaker), indices in spoken.items():
        regions, texts = [lines[index].region for index in indices], [stripped[index][1] for index in indices]
        if CORE in regions:
            starts, first = [0, *accumulate(len(text) + 1 for text in texts)], regions.index(CORE)
            owned = range(starts[first], starts[first + regions.count(CORE)])
            places = [(position + index, lines[index].number) for index in indices]
            known = rank if speaker.rank is None else speaker.rank
            yield part, Passage("\n".join(texts), starts[:-1], places, owned, known, speaker.is_certain, source)


def _numbered(window: Window) -> Iterator[_SpokenLine]:
    number, bars = window.first_line, 0
    for region, text in ((BEFORE, window.before), (CORE, window.core), (AFTER, window.after)):
        for offset, line in enumerate(text.removesuffix("\n").split("\n") if text else ()):
            bars += line.count("%|")
            for clean in clean_lines(line):
                yield _SpokenLine(region, number + offset, clean, bars)
                bars = 0
        number += text.count("\n")


def _strip(line: str, has_labels: bool) -> tuple[Speaker, str]:
    speaker = _NOBODY
    for _ in range(MOST_PREFIXES):
        match = _PREFIX.match(line) or (has_labels and _LABEL.match(line))
        if not match:
            break
        line = line[match.end() :].removeprefix(" ")
        if match.lastgroup in ("rank", "mpi"):
            speaker = Speaker("", int(match[match.lastgroup]), True)
        elif match.lastgroup and not speaker.is_certain:
            label = match[match.lastgroup]
            speaker = Speaker(f"{speaker.name} {label}", int(label) if label.isdigit() else speaker.rank)
    return speaker, line
