"""A message with the text around it, and what that text says about whether the message ended the job."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from trainkit.messages.rules import tracebacks
from trainkit.messages.rules.squeezed import Squeezed

NEARBY_LINES = 300  # messages this close may belong to one failure
_LAST_FRAME_WITHIN = 1500  # characters

# `ValueError: the start of the mess`, at the end of the text before a phrase
_OWN_OPENING = re.compile(r"[\w.]{0,100}(?:Error|Exception|Interrupt)\b.*$")
# `x.py:3: UserWarning: no kernels (ImportError: ...)`, `WARNING:root:`, `[W socket.cpp:426]`
_WARNING = re.compile(r"(?:Warning: |\bWARNING\b|\[W\d{0,4} )(?!.*(?:Traceback|File \"|ERROR|\bE\d{4} ))")
_IGNORED = r"Exception ignored|--- Logging error|Error in atexit"
_FROM_THE_TOP = (
    rf"^{tracebacks.HEADER}:? File [^,]{{1,300}}, line \d+, in (module|_run_module_as_main|_bootstrap(?!_inner))"
)
# Libraries raise and catch these to try one thing after another.
_LOOKUP = re.compile(r"(?:Key|Attribute|Import|ModuleNotFound|FileNotFound)Error|StopIteration|Empty")


@dataclass(frozen=True, order=True)
class Place:
    order: tuple[int, int]  # the line's position among all that were read, then the column
    line: int
    source: str = ""

    def __str__(self) -> str:
        return f"at line {self.line:,}{' of ' if self.source else ''}{self.source}" if self.line else ""

    def is_near(self, other: "Place") -> bool:
        return self.source == other.source and abs(self.line - other.line) <= NEARBY_LINES


@dataclass(frozen=True)
class Excerpt:
    """The text around a phrase or an exception."""

    before: str
    after: str
    place: Place
    rank: int | None
    rank_is_certain: bool

    @cached_property
    def message(self) -> str:
        return tracebacks.message_lines(self.after)

    @cached_property
    def _squeezed(self) -> Squeezed:
        return Squeezed(self.after)

    def says(self, phrase: str) -> bool:
        """Whether the phrase starts in the message. Wrapping may have put its end on a later line."""
        found = self._squeezed.find(phrase)
        return found is not None and self._squeezed.origin(found.start()) < len(self.message)

    @cached_property
    def traceback(self) -> Squeezed:
        return Squeezed(tracebacks.own_traceback(Squeezed(self.before)) if self.has_frames else "")

    @cached_property
    def has_frames(self) -> bool:
        return not self.is_native and tracebacks.has_frames(Squeezed(self.before[-_LAST_FRAME_WITHIN:]))

    @property
    def lead(self) -> str:
        """The same line, up to the excerpt."""
        return self.before[-300:].rpartition("\n")[2]

    @property
    def is_native(self) -> bool:
        return bool(tracebacks.NATIVE_FAILURE.match(self.after))

    @property
    def is_in_warning(self) -> bool:
        return bool(_WARNING.search(self.lead))

    @cached_property
    def link(self) -> str:
        """How Python joins it to the next exception: "during" its handling, as its direct "cause", or not at all."""
        found = self._squeezed.find(rf"(during) handling of the|was the direct (cause)|{tracebacks.HEADER}")
        return (found and (found[1] or found[2])) or ""

    @cached_property
    def is_uncaught(self) -> bool:
        """A traceback starts where the exception was caught, so one from the top of the program ended it."""
        return self.has_frames and (self.rank_is_certain or bool(self.traceback.find(_FROM_THE_TOP)))

    @cached_property
    def was_survived(self) -> bool:
        """Whether the exception was only warned of, logged, ignored by Python, or caught to try another way."""
        if self.is_native:
            return False
        if self._squeezed.find(r"^(Import|ModuleNotFound)Error:.*(loss|epoch|step) [:=\[]* \d"):
            return not self.is_uncaught
        if self.is_in_warning or (self.link and _LOOKUP.search(self.lead + self.after[:30])):
            return True
        if not self.has_frames:
            return bool(_OWN_OPENING.sub("", self.lead).strip())
        above = self.before[: len(self.before) - len(self.traceback.raw)]
        return bool(Squeezed(above[-250:]).find(_IGNORED) or self.traceback.find("in _run_finalizers", within=250))


@dataclass
class Raised:
    """One exception, however often and by whichever ranks it was printed."""

    first: Excerpt
    last_place: Place
    ranks: set[int] = field(default_factory=set)
