"""What a rule is given and what it answers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from trainkit.messages.rules.squeezed import Squeezed
from trainkit.messages.rules.tracebacks import message_lines, own_traceback
from trainkit.messages.rules.versions import Version
from trainkit.report import Finding


class Weight(IntEnum):
    """How far a message can be taken for the root cause. Lower comes first."""

    ERROR = 0
    SYMPTOM = 1  # a kill or a timeout, which another failure may have brought on
    MENTION = 2  # the words of an error, outside any exception
    WARNING = 3
    HARMLESS = 4


@dataclass(frozen=True)
class Context:
    """What the whole log tells every rule."""

    torch: Version | None = None
    clues: frozenset[str] = frozenset()  # keys of clues.CLUES

    def has(self, release: Version) -> bool:
        """Whether what arrived in `release` may be advised: yes, unless torch is known to be older."""
        return self.torch is None or self.torch >= release


@dataclass
class Sighting:
    """One occurrence of a rule's phrase: `message` starts at the phrase, and `before` leads up to it."""

    before: Squeezed
    message: Squeezed
    alike: list[Squeezed]  # every kept message with this phrase, from all ranks

    @cached_property
    def own_lines(self) -> str:
        """The whole message, without the output that follows it."""
        return message_lines(self.lead + self.message.raw)

    @property
    def lead(self) -> str:
        """The same line, up to the phrase."""
        return self.before.raw[-200:].rpartition("\n")[2]

    @property
    def is_raised(self) -> bool:
        """Whether the phrase is part of an exception's message."""
        paragraph = re.split(r"\n\s*\n|```", self.before.raw[-500:])[-1]
        return bool(Squeezed(paragraph).find(r"(error|exception|what\(\))[:(]|error$", within=-200))

    @cached_property
    def traceback(self) -> Squeezed:
        return Squeezed(own_traceback(self.before))

    @property
    def is_quoted(self) -> bool:
        """Whether the phrase is only named: in advice, or in code, which tracebacks and threads are full of."""
        if _ADVICE_BEFORE.search(self.lead):
            return True
        if self.lead.lstrip().startswith("#") and _CODE_BELOW.match(self.message.raw):  # a comment, not a heading
            return True
        is_echo = re.fullmatch(r' {0,2}warnings\.warn\("', self.lead)  # Python prints a warning's line under it
        return bool(_CODE_BEFORE.search(self.lead)) and not is_echo and not re.search(r"(Error|Warning): ", self.lead)


_ADVICE_BEFORE = re.compile(r"\bif you (?:see|get|encounter|hit|face|run into)\b[^.,]{0,40}$", re.I)
_CODE_BELOW = re.compile(r".*\n(?: *#.*\n){0,5} *(?:(?:if|for|with|def) .*:\n|import \w|[a-z_][\w.]*(?:\(| = ))")
_CODE_BEFORE = re.compile(
    r"""(?:\b(?:raise|if|elif|assert|or|and)\s[\w.( ]{0,60}|\b(?:warn|warning|print|search|match|startswith)\(\s?)"""
    r"""[rf]?["'][^"']{0,80}$"""
    r"""|\bfilterwarnings\([^)]{0,120}$"""
    r"""|^[-> ❱│]{0,12}(?:\d{1,5}[ │]|\s{4})[ │]{0,60}(?:[rf]?["']|\#)[^"']{0,80}$"""
)


@dataclass
class Diagnosis:
    finding: Finding
    weight: Weight = Weight.ERROR
    yields_to: tuple[str, ...] = ()  # a vague message gives way to a precise one with any of these ids
    rank: int | None = None  # as the message itself states it
    precedence: int = 0  # among messages with one id, the highest is reported


@dataclass(frozen=True)
class Rule:
    phrase: str
    judge: Callable[[Sighting, Context], Diagnosis | None]  # None for a look-alike
    reach: int = field(default=3000, kw_only=True)  # how many characters the message may run to
    is_notice: bool = field(default=False, kw_only=True)  # counts without an exception type before it
    is_common: bool = field(default=False, kw_only=True)  # jobs often catch it, or meet it while they are dying
