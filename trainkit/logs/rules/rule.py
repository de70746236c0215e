"""What a rule is given and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from trainkit.logs.rules.context import Context
from trainkit.logs.rules.excerpts import Excerpt
from trainkit.report import Finding


class Severity(IntEnum):
    """How far a message can be taken for the root cause. Lower comes first."""

    ERROR = 0
    SYMPTOM = 1  # a kill or a timeout, which another failure may have brought on
    MENTION = 2  # the words of an error, outside any exception
    WARNING = 3
    HARMLESS = 4


@dataclass
class Judgement:
    finding: Finding
    severity: Severity = Severity.ERROR
    yields_to: tuple[str, ...] = ()  # a vague message gives way to a precise one with any of these ids
    rank: int | None = None  # as the message itself states it
    precedence: int = 0  # among messages with one id, the highest is reported


@dataclass(frozen=True)
class Rule:
    phrase: str
    judge: Callable[[Excerpt, Context], Judgement | None]  # None for a look-alike
    reach: int = field(default=3000, kw_only=True)  # how many characters the message may run to
    is_notice: bool = field(default=False, kw_only=True)  # counts without an exception type before it
    is_common: bool = field(default=False, kw_only=True)  # jobs often catch it, or meet it while they are dying
