"""A message with the text around it, which shows whether the message ended the job."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from trainkit.logs.rules import tracebacks
from trainkit.logs.rules.tracebacks import Squeezed

NEARBY_LINES = 300  # messages this close may belong to one failure
LINES_THAT_GO_ON = 3
LONGEST_LINE = 300  # characters that a headline quotes
# How far from a message a rule looks, in characters.
SENTENCE, LAST_FRAME, LAST_FRAMES, JUST_ABOVE, WHOLE_TRACEBACK = 250, 500, 700, 1500, 6000

# `ValueError: the start of the mess`, at the end of the text before a phrase
_OWN_OPENING = re.compile(r"[\w.]{0,100}(?:Error|Exception|Interrupt)\b.*$")
_EXCEPTION_OPENS = r"(error|exception|what\(\))[:(]|error$"  # `RuntimeError: `, `RuntimeError(`, `what(): `
# `x.py:3: UserWarning: no kernels (ImportError: ...)`, `WARNING:root:`, `[W socket.cpp:426]`, unless an error follows
_WARNING = re.compile(r"(?:Warning: |\bWARNING\b|\[W\d{0,4} )(?!.*(?:Traceback|File \"|ERROR|\bE\d{4} ))")
_IGNORED = r"Exception ignored|--- Logging error|Error in atexit"
# The first frame is `File "train.py", line 9, in <module>`, or where `python -m` or a child process begins.
_FROM_THE_TOP = (
    rf"^{tracebacks.HEADER}:? File [^,]{{1,300}}"
    r"(, line \d+, in (module|_run_module_as_main|_bootstrap(?!_inner))|spawn\.py, line \d+, in _wrap)"
)
# Libraries raise and catch these to try one thing after another.
_LOOKUP = re.compile(r"(?:Key|Attribute|Import|ModuleNotFound|FileNotFound)Error|StopIteration|Empty")
# `ImportError: no apex`, and further down `epoch 1`
_IMPORT_THEN_TRAINING = r"^(Import|ModuleNotFound)Error:.*(loss|epoch|step) [:=\[]* \d"
# `If you run into CUDA out of memory, ...`
_ADVICE_BEFORE = re.compile(r"\bif you (?:see|get|encounter|hit|face|run into)\b[^.,]{0,40}$", re.I)
# The rest of a comment, more comments, and then `if x:`, `import x`, `x(` or `x = `
_CODE_BELOW = re.compile(r".*\n(?: *#.*\n){0,5} *(?:(?:if|for|with|def) .*:\n|import \w|[a-z_][\w.]*(?:\(| = ))")
_CODE_BEFORE = re.compile(
    # `raise RuntimeError("`, `if "`, `print(f"`
    r"""(?:\b(?:raise|if|elif|assert|or|and)\s[\w.( ]{0,60}|\b(?:warn|warning|print|search|match|startswith)\(\s?)"""
    r"""[rf]?["'][^"']{0,80}$"""
    r"""|\bfilterwarnings\([^)]{0,120}$"""
    # a string or a comment that opens an indented or numbered line: `--> 12     "`, `│ 12 │   # `
    r"""|^[-> ❱│]{0,12}(?:\d{1,5}[ │]|\s{4})[ │]{0,60}(?:[rf]?["']|\#)[^"']{0,80}$"""
    # any line that a debugger lists: ` 12  ->\t    except `
    r"""|^ {0,4}\d{1,5} {1,2}B?(?:->|>>)?\t"""
)


@dataclass(frozen=True, order=True)
class Place:
    order: tuple[int, int]  # the line's position among all that were read, then the column
    line: int
    source: str = ""

    def __str__(self) -> str:
        return f"at line {self.line:,}{' of ' if self.source else ''}{self.source}" if self.line else ""

    def is_near(self, other: "Place") -> bool:
        return self.source == other.source and abs(self.line - other.line) <= NEARBY_LINES


@dataclass
class Excerpt:
    """`after` starts at a rule's phrase or at an exception's type, and `before` leads up to it."""

    before: Squeezed
    after: Squeezed
    place: Place
    rank: int | None
    rank_is_certain: bool
    alike: list[Squeezed] = field(default_factory=list)  # the `after` of every kept excerpt of its phrase

    @property
    def lead(self) -> str:
        """The same line, up to the excerpt."""
        return self.before.raw[-SENTENCE:].rpartition("\n")[2]

    @cached_property
    def message(self) -> str:
        """The message from here on, without the output that follows it."""
        return tracebacks.message_lines(self.after.raw)

    @cached_property
    def whole_message(self) -> str:
        return tracebacks.message_lines(self.lead + self.after.raw)

    @property
    def first_line(self) -> str:
        return self.message.partition("\n")[0][:LONGEST_LINE]

    def says(self, phrase: str) -> bool:
        """Whether the phrase starts in the message. Wrapping may have put its end on a later line."""
        found = self.after.find(phrase)
        return found is not None and self.after.origin(found.start()) < len(self.message)

    @cached_property
    def above(self) -> Squeezed:
        """The text back to the start of its own traceback, or to an earlier exception."""
        return Squeezed(tracebacks.own_traceback(self.before))

    @property
    def traceback(self) -> Squeezed:
        return self.above if self.has_frames else Squeezed("")

    @cached_property
    def has_frames(self) -> bool:
        return not self.is_native and tracebacks.has_frames(Squeezed(self.before.raw[-JUST_ABOVE:]))

    @property
    def is_native(self) -> bool:
        return bool(tracebacks.NATIVE_FAILURE.match(self.after.raw))

    @property
    def is_in_warning(self) -> bool:
        return bool(_WARNING.search(self.lead))

    @property
    def is_raised(self) -> bool:
        """Whether a phrase is part of an exception's message."""
        paragraph = re.split(r"\n\s*\n|```", self.before.raw[-2 * SENTENCE :])[-1]
        return bool(Squeezed(paragraph).find(_EXCEPTION_OPENS, within=-SENTENCE))

    @property
    def is_quoted(self) -> bool:
        """Whether a phrase is only named: in advice, or in code, which tracebacks and threads are full of."""
        if _ADVICE_BEFORE.search(self.lead):
            return True
        if self.lead.lstrip().startswith("#") and _CODE_BELOW.match(self.after.raw):  # a comment, not a heading
            return True
        is_echo = re.fullmatch(r' {0,2}warnings\.warn\("', self.lead)  # Python prints a warning's line under it
        return bool(_CODE_BEFORE.search(self.lead)) and not is_echo and not re.search(r"(Error|Warning): ", self.lead)

    @cached_property
    def link(self) -> str:
        """How Python joins it to the next exception: "during" its handling, as its direct "cause", or not at all."""
        found = self.after.find(rf"(during) handling of the|was the direct (cause)|{tracebacks.HEADER}")
        return (found and (found[1] or found[2])) or ""

    @cached_property
    def is_uncaught(self) -> bool:
        """A traceback starts where the exception was caught, so one from the top of the program ended it."""
        return self.has_frames and (self.rank_is_certain or bool(self.traceback.find(_FROM_THE_TOP)))

    @property
    def is_in_thread(self) -> bool:
        """An exception that ends a thread leaves the process running."""
        return bool(self.traceback.find(r"threading\.py, line \d+, in _bootstrap_inner", within=LAST_FRAME))

    @property
    def was_caught(self) -> bool:
        """Whether a handler printed the traceback. Hydra's handler does not count, since it then exits."""
        is_whole = self.traceback.find(rf"^{tracebacks.HEADER}: File [^,]+, line \d")
        return bool(is_whole) and not (self.is_uncaught or self.is_in_thread or self.before.find("Error executing job"))

    @property
    def may_be_survived(self) -> bool:
        rest = self.after.raw[len(self.message) :].strip()
        goes_on = rest.count("\n") >= LINES_THAT_GO_ON and not rest.startswith("Error executing job")
        return self.is_in_thread or (self.was_caught and goes_on and not self.link)

    @cached_property
    def was_survived(self) -> bool:
        """Whether the exception was only warned of, logged, ignored by Python, or caught to try another way."""
        if self.is_native:
            return False
        if self.after.find(_IMPORT_THEN_TRAINING):
            return not self.is_uncaught
        if self.is_in_warning or (self.link and _LOOKUP.search(self.lead + self.after.raw.partition(":")[0])):
            return True
        if not self.has_frames:
            return bool(_OWN_OPENING.sub("", self.lead).strip())
        preface = Squeezed(self.before.raw.removesuffix(self.traceback.raw)[-SENTENCE:])
        return bool(preface.find(_IGNORED) or self.traceback.find("in _run_finalizers", within=SENTENCE))


@dataclass
class Raised:
    """One exception, however often and by whichever ranks it was printed."""

    first: Excerpt
    last_place: Place
    ranks: set[int] = field(default_factory=set)
