"""Collects what the rules need from a log, one passage at a time, in bounded memory."""

import re
from bisect import bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from trainkit.logs.rules import checkpoint, cuda, ddp, host, simple
from trainkit.logs.rules.context import OF_ONE_FAILURE, clues_in, reported_version
from trainkit.logs.rules.excerpts import SENTENCE, Excerpt, Place, Raised
from trainkit.logs.rules.oom_figures import MemoryFigures
from trainkit.logs.rules.rule import Rule
from trainkit.logs.rules.tracebacks import HEADER, LONGEST_MESSAGE, ROOT_CAUSE_RANK, Squeezed, exception_starts, phrase

RULES = (*checkpoint.RULES, *ddp.RULES, *cuda.RULES, *host.RULES, *simple.RULES)
LOOK_BACK = 16_000  # characters: room for a deep traceback
FIRST_KEPT, LAST_KEPT = 24, 8  # occurrences of one phrase
MOST_RANKS = 100_000
MOST_EXCEPTIONS = 64
_OVERLAP = 12  # characters: a match that begins this soon after another is the same message


@dataclass
class Passage:
    """Clean lines that one process wrote in a row. Only what starts inside `owned` is reported from it."""

    text: str
    line_starts: list[int]
    line_places: list[tuple[int, int]]  # each line's position among all that were read, and its number in the file
    owned: range
    rank: int | None = None
    rank_is_certain: bool = False  # srun's labels and file names may count nodes instead
    source: str = ""

    @classmethod
    def whole(cls, text: str) -> "Passage":
        """A text whose line numbers would mean nothing to the reader."""
        return cls(text, [0], [(0, 0)], range(len(text)))

    def place(self, offset: int) -> Place:
        index = bisect_right(self.line_starts, offset) - 1
        position, number = self.line_places[index]
        return Place((position, offset - self.line_starts[index]), number, self.source)


Item = TypeVar("Item")


class Ends(Generic[Item]):
    """The first and the last items of a series of any length."""

    def __init__(self) -> None:
        self._first: list[Item] = []
        self._last: deque[Item] = deque(maxlen=LAST_KEPT)

    def worth_adding(self, candidates: list[int]) -> list[int]:
        """Those of a batch that would still be here after all had been added."""
        room = FIRST_KEPT - len(self._first)
        return candidates[:room] + candidates[room:][-LAST_KEPT:]

    def add(self, item: Item) -> None:
        (self._first if len(self._first) < FIRST_KEPT else self._last).append(item)

    def items(self) -> list[Item]:
        return [*self._first, *self._last]


@dataclass
class Matches:
    excerpts: dict[Rule, Ends[Excerpt]] = field(default_factory=lambda: defaultdict(Ends))
    ranks: dict[Rule, set[int]] = field(default_factory=lambda: defaultdict(set))  # also of excerpts not kept
    exceptions: dict[str, Raised] = field(default_factory=dict)  # by wording
    clues: set[str] = field(default_factory=set)
    memory: MemoryFigures = field(default_factory=MemoryFigures)
    torch_version: str | None = None
    first_failed_rank: int | None = None  # according to torchrun

    def read(self, passage: Passage) -> None:
        text = Squeezed(passage.text)
        for rule in RULES:
            self._collect(rule, passage, text)
        self._collect_exceptions(passage)
        self.clues |= clues_in(text, self.clues)
        if passage.rank_is_certain:
            self.clues.add("distributed")
        self.memory.read(passage.text)
        self.torch_version = self.torch_version or reported_version(passage.text)
        if self.first_failed_rank is None:
            self.first_failed_rank = text.number(ROOT_CAUSE_RANK)

    def sequel(self) -> "Matches":
        """For the next part of the same file, with what still holds there."""
        clues = self.clues - OF_ONE_FAILURE | {"failed-before"}
        return Matches(clues=clues, memory=self.memory, torch_version=self.torch_version)

    def absorb(self, other: "Matches") -> None:
        for rule, excerpts in other.excerpts.items():
            self.ranks[rule] |= other.ranks[rule]
            for excerpt in excerpts.items():
                self.excerpts[rule].add(excerpt)
        for wording, error in other.exceptions.items():
            self._add_exception(wording, error)
        self.clues |= other.clues
        self.memory.absorb(other.memory)
        self.torch_version = self.torch_version or other.torch_version
        if self.first_failed_rank is None:
            self.first_failed_rank = other.first_failed_rank

    def _collect(self, rule: Rule, passage: Passage, text: Squeezed) -> None:
        if not text.may_hold(rule.phrase):
            return
        pattern = phrase(rule.phrase)
        starts = [match.start() for match in pattern.finditer(text.text) if text.origin(match.start()) in passage.owned]
        if not starts:
            return
        if passage.rank is not None and len(self.ranks[rule]) < MOST_RANKS:
            self.ranks[rule].add(passage.rank)
        for start in self.excerpts[rule].worth_adding(starts):
            # The next message of its kind, or the next traceback, has figures of its own.
            limit = min(start + rule.reach, len(text.text))
            followers = (other.search(text.text, start + _OVERLAP, limit) for other in (pattern, phrase(HEADER)))
            end = min((match.start() for match in followers if match), default=limit)
            offset = text.origin(start)
            self.excerpts[rule].add(_cut(passage, offset, min(text.origin(end), offset + 2 * rule.reach)))

    def _collect_exceptions(self, passage: Passage) -> None:
        starts = [start for start in exception_starts(passage.text) if start in passage.owned]
        for start in starts[:FIRST_KEPT] + starts[FIRST_KEPT:][-FIRST_KEPT:]:
            excerpt = _cut(passage, start, start + LONGEST_MESSAGE)
            # Ranks quote their own numbers. A copy in mid-line was only logged, and must not stand for the real one.
            words = re.sub(r"\d+", "", excerpt.after.raw[:SENTENCE].partition("\n")[0]).strip()
            wording = f"logged: {words}" if excerpt.lead else words
            ranks = set() if passage.rank is None else {passage.rank}
            self._add_exception(wording, Raised(excerpt, excerpt.place, ranks))

    def _add_exception(self, wording: str, error: Raised) -> None:
        known = self.exceptions.setdefault(wording, error)
        if known is not error:
            copies = (known.first, error.first)
            known.first = min(copies, key=lambda copy: (not copy.has_frames, not copy.is_uncaught, copy.place))
        known.last_place = max(known.last_place, error.last_place)
        known.ranks |= error.ranks
        if len(self.exceptions) > MOST_EXCEPTIONS:
            del self.exceptions[list(self.exceptions)[FIRST_KEPT]]


def _cut(passage: Passage, start: int, end: int) -> Excerpt:
    before, after = passage.text[max(0, start - LOOK_BACK) : start], passage.text[start:end]
    return Excerpt(Squeezed(before), Squeezed(after), passage.place(start), passage.rank, passage.rank_is_certain)
