"""Reads whole logs, and reaches one conclusion about the last failure in them.

A log of any size is read in overlapping windows. The lines of a window are grouped into passages, one for each process
that wrote them. `PartCounter` finds where one failure ends, so that two failures are not read as one.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from trainkit.errors import BadInput
from trainkit.logs.cleaning import clean_lines
from trainkit.logs.rules.matches import Matches, Passage
from trainkit.logs.rules.ranking import Conclusion, conclude
from trainkit.logs.rules.rule import Severity
from trainkit.logs.rules.tracebacks import IGNORED, LOWER_CASE, STARTS_AFRESH
from trainkit.logs.sources import Log

# Parts
MOST_PARTS = 8  # of one file, counted from its end
STEPS_AFTER_CAUGHT = 10  # lines of progress which show that the job continued after an error
STEPS_AFTER_FATAL = 300  # more than a dying process can have had in its output buffer

_HEADER = "Traceback (most recent call last)"
_FAILURE = re.compile(
    r"Traceback \(most recent|\wError: (?!\d+\.\d)|, line \d+, in |terminate called|operation timeout"
)
_DEATH = re.compile(r"Killed\b|^Terminated$|CANCELLED AT|\(core dumped\)|oom.kill|Error executing job|\(exitcode: ")
# What a launcher prints once, before the script starts: torchrun, DeepSpeed, Accelerate, Ray and nohup.
_BANNER = re.compile(
    r"Setting OMP.{1,8}THREADS environment|runner\.py:\d+:main\] cmd = |values were not passed to .accelerate launch"
    r"|Started a local Ray instance|nohup: "
)
_LAUNCHER_ENDS = re.compile(
    r"Root Cause|exits with return code|returned non-zero exit status|spawn\.Process\w+Exception"
)
# A Markdown fence counts too, since a thread holds several people's pastes.
_SEVERAL_PROCESSES = re.compile(r"torch.distributed|(?<!USE_)NCCL|srun: |\[rank|\[launch\.py:\d|```")
_PROGRESS = re.compile(r"[lL]oss\W{1,4}\d+\.\d|(?:[eE]poch|[sS]tep|[iI]ter|[bB]atch)\W{1,3}\d")  # `loss: 0.41`
# `File "train.py", line 9, in <module>`
_TOP_FRAME = re.compile(r'File "(?!<string>).*, in (?:<module>|_run_module_as_main)')
_DID_NOT_COMPILE = re.compile(r' *File "[^"]+\.py", line \d+$')
_LINK = re.compile(r"During handling of|was the direct cause")

# Windows
WINDOW = 1 << 18  # characters
MARGIN = 1 << 16
NEAR = 1 << 12  # a cue this close to a core may belong to a message inside it
MOST_REPEATS = 4  # windows that are read for one wording
ENOUGH_STEPS = 1000  # to show that a job continued
MOST_WORDINGS = 50_000
# Every failure, environment report and nvidia-smi table has one of these words in it or beside it.
_CUES = (
    "error: exception warning: traceback( killed signal outofmemory sharedmemory memorylimit memoryerror buserror "
    "terminated timeout timedout exitcode returncode withcode dueto nccl torchversion torch: torch= mib/"
)
# A wording is a cue and the letters after it, so lines that differ only in their numbers count as one.
_WORDINGS = [(cue.encode(), re.compile(re.escape(cue).encode() + b".{60}")) for cue in _CUES.split()]
_NOISE = IGNORED + b"0123456789.,-+"

# Prefixes of lines, which name their writer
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
# srun's ` 3:` and pdsh's `gpu07:`. A wrapped line can start like this too, so they count only if there are several.
_LABEL = re.compile(
    r" {0,4}(?P<task>\d{1,5}):(?= |$)|(?P<host>[a-z][a-z_.-]{0,40}\d[\w.-]{0,40}|\d{1,3}(?:\.\d{1,3}){3}):(?= |$)"
)
FEWEST_LABELS = 3
MOST_PREFIXES = 6
BEFORE, CORE, AFTER = range(3)

FEW_WORDS = 600  # characters: a shorter text is a question or a fragment of a log
_WAITING = {"ddp-rank-mismatch", "nccl-setup", "process-group-setup"}  # what a rank reports when another has died


@dataclass(frozen=True)
class Window:
    """`core` is examined, with `before` and `after` as its context."""

    before: str
    core: str
    after: str
    first_line: int  # the number of the line that `before` starts in
    skipped_steps: int = 0  # about how many lines of progress were skipped since the window before


def windows(blocks: Iterable[str]) -> Iterator[Window]:
    seen: Counter[bytes] = Counter()
    before, line, steps = "", 1, 0
    for core, following in pairwise(chain(_cores(blocks), [""])):
        # The two ends are always read, so a log of up to two cores is never filtered.
        if not before or not following or _has_new_wording(before[-NEAR:] + core + following[:NEAR], seen):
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
        while len(held) > WINDOW:
            cuts = (held.rfind(mark, WINDOW // 2, WINDOW) + len(mark) for mark in ("\n", "\r", "\\n", " "))
            cut = next((cut for cut in cuts if cut > WINDOW // 2), WINDOW)
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held


def _has_new_wording(text: str, seen: Counter[bytes]) -> bool:
    letters = text.encode("ascii", "ignore").translate(LOWER_CASE, _NOISE)
    wordings = {wording for cue, pattern in _WORDINGS if cue in letters for wording in pattern.findall(letters)}
    if len(seen) > MOST_WORDINGS:
        seen.clear()
    seen.update(wordings)
    return any(seen[wording] <= MOST_REPEATS for wording in wordings)


class PartCounter:
    """Reads the clean lines of one file, and numbers its parts. A new part begins when a failure is over."""

    def __init__(self) -> None:
        self.part = 0
        self.steps = 0  # lines of progress since the last line of a failure
        self.may_be_a_peer = False  # this part may be another rank, which continued until it needed the rank that died
        self._previous = ""
        self._has_peers = False  # other processes, which keep printing after one of them has died
        self._linked: set[int | None] = set()  # the ranks whose next traceback continues a chain
        self._begin()

    def _begin(self) -> None:
        self._has_failed = self._is_dead = self._launcher_ended = self._was_unparsed = False
        self._dead_ranks: set[int] = set()

    def look_ahead(self, text: str, skipped_steps: int) -> None:
        self.steps += skipped_steps
        self._has_peers = self._has_peers or bool(_SEVERAL_PROCESSES.search(text))

    def read(self, line: str, following: str, rank: int | None, bars: int) -> None:
        """`rank` is the one that torch tagged the line with, and `bars` counts the progress bars drawn before it."""
        is_header = _HEADER in line and (rank is None or line.startswith(_HEADER))
        is_fatal = is_header and (rank is not None or bool(_TOP_FRAME.search(following)))
        # A script that does not compile prints a place and no traceback.
        is_unparsed = bool(_DID_NOT_COMPILE.match(line)) and not self._previous.startswith((" ", _HEADER))
        self._previous = line
        is_death = is_fatal or is_unparsed or bool(_DEATH.search(line))
        is_failure = is_death or bool(_FAILURE.search(line))
        self.steps += bars + (not is_failure and bool(_PROGRESS.search(line)) and not line.startswith("wandb:"))
        if self._has_failed:
            is_over = self._is_dead and (self._launcher_ended or not self._has_peers)
            dies_again = (
                is_fatal and (is_over if rank is None else rank in self._dead_ranks) and rank not in self._linked
            )
            dies_again |= is_unparsed and self._is_dead and not self._was_unparsed
            if dies_again or self.steps >= STEPS_AFTER_CAUGHT or (not is_failure and _BANNER.search(line)):
                self.may_be_a_peer = self._has_peers and self.steps >= STEPS_AFTER_CAUGHT and not self._launcher_ended
                self.part += 1
                self._begin()
        self._was_unparsed |= is_unparsed
        if is_failure:
            self._has_failed, self._is_dead, self.steps = True, self._is_dead or is_death, 0
        if is_header:
            self._linked.discard(rank)
            self._dead_ranks.update(() if rank is None else (rank,))
        if self._has_failed:
            self._launcher_ended = self._launcher_ended or bool(_LAUNCHER_ENDS.search(line))
            self._linked.update((rank,) if _LINK.search(line) else ())


class Writer(NamedTuple):
    name: str = ""
    rank: int | None = None
    is_certain: bool = False


_UNKNOWN_WRITER = Writer()


class _LogLine(NamedTuple):
    region: int  # BEFORE, CORE or AFTER
    number: int
    text: str
    bars: int  # progress bars that were taken out just before it


def passages(
    window: Window, source: str, rank: int | None, position: int, counter: PartCounter
) -> Iterator[tuple[int, Passage]]:
    """One passage for each writer in each part of the log. `position` is above that of any earlier window's line."""
    lines = list(_numbered(window))
    stripped = [_strip(line.text, False) for line in lines]
    labelled = sum(bool(_LABEL.match(text)) for _, text in stripped)
    if labelled >= FEWEST_LABELS or (labelled and 2 * labelled >= sum(bool(text) for _, text in stripped)):
        stripped = [_strip(line.text, True) for line in lines]
    counter.look_ahead(window.core, window.skipped_steps)
    by_writer: dict[tuple[int, Writer], list[int]] = {}
    writer = _UNKNOWN_WRITER
    for index, ((named, text), (_, following)) in enumerate(pairwise([*stripped, (_UNKNOWN_WRITER, "")])):
        # A line with no prefix continues the one above, as wrapped lines do, unless it clearly starts a new message.
        if named != _UNKNOWN_WRITER or (writer != _UNKNOWN_WRITER and STARTS_AFRESH.match(text)):
            writer = named
        if lines[index].region == CORE:
            counter.read(text, following, named.rank if named.is_certain else None, lines[index].bars)
        by_writer.setdefault((counter.part, writer), []).append(index)
    for (part, writer), indices in by_writer.items():
        regions, texts = [lines[index].region for index in indices], [stripped[index][1] for index in indices]
        if CORE in regions:
            starts, first = [0, *accumulate(len(text) + 1 for text in texts)], regions.index(CORE)
            owned = range(starts[first], starts[first + regions.count(CORE)])
            places = [(position + index, lines[index].number) for index in indices]
            known = rank if writer.rank is None else writer.rank
            yield part, Passage("\n".join(texts), starts[:-1], places, owned, known, writer.is_certain, source)


def _numbered(window: Window) -> Iterator[_LogLine]:
    number, bars = window.first_line, 0
    for region, text in ((BEFORE, window.before), (CORE, window.core), (AFTER, window.after)):
        for offset, line in enumerate(text.removesuffix("\n").split("\n") if text else ()):
            bars += line.count("%|")
            for clean in clean_lines(line):
                yield _LogLine(region, number + offset, clean, bars)
                bars = 0
        number += text.count("\n")


def _strip(line: str, has_labels: bool) -> tuple[Writer, str]:
    writer = _UNKNOWN_WRITER
    for _ in range(MOST_PREFIXES):
        match = _PREFIX.match(line) or (has_labels and _LABEL.match(line))
        if not match:
            break
        line = line[match.end() :].removeprefix(" ")
        if match.lastgroup in ("rank", "mpi"):
            writer = Writer("", int(match[match.lastgroup]), True)
        elif match.lastgroup and not writer.is_certain:
            label = match[match.lastgroup]
            writer = Writer(f"{writer.name} {label}", int(label) if label.isdigit() else writer.rank)
    return writer, line


@dataclass
class LogReader:
    torch_version: str | None = None
    matches: Matches = field(default_factory=Matches)
    earlier: deque[Conclusion] = field(default_factory=lambda: deque(maxlen=MOST_PARTS))
    goes_on_at: int | None = None  # the line from which output with no failure follows the last one
    was_outlived: bool = False  # and the failure did not end the job that printed it
    names: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why files in a folder could not be read
    words: str = ""  # the start of the text
    _position: int = 0

    def conclusion(self, logs: Iterable[Log]) -> Conclusion:
        for log in logs:
            self.names.append(log.name)
            try:
                self._read(log)
            except BadInput as error:
                if not log.is_optional:
                    raise
                self.skipped.append(str(error))
        if len(self.words) <= FEW_WORDS:
            self.matches.clues.add("few-words")
        self.torch_version = self.torch_version or self.matches.torch_version
        return conclude(self.matches, self.torch_version)

    def _read(self, log: Log) -> None:
        counter, parts = PartCounter(), deque([Matches()], maxlen=MOST_PARTS)
        current, first_lines = 0, deque([0], maxlen=MOST_PARTS)
        for window in windows(log.blocks):
            self.words += window.core.strip("\ufeff\0 \t\r\n")[: FEW_WORDS + 1 - len(self.words)]
            for part, passage in passages(window, log.name, log.rank, self._position, counter):
                if part > current:
                    parts.append(parts[-1].sequel())
                    first_lines.append(passage.place(0).line)
                    current = part
                parts[-1].read(passage)
            self._position += 2 * WINDOW  # more than a window has lines
        last = parts.pop()
        conclusions = (conclude(part, self.torch_version) for part in parts)
        failures = [(index, found) for index, found in enumerate(conclusions) if _has_failure(found)]
        ending = conclude(last)
        if (
            failures
            and counter.may_be_a_peer
            and ending.severity == Severity.SYMPTOM
            and ending.causes[0].id in _WAITING
        ):
            self.matches.absorb(parts[failures.pop()[0]])
        elif failures and not _has_failure(ending):
            # The last failure is reported first. What follows it may be a launcher's summary, or buffered output.
            index, failure = failures.pop()
            self.matches.absorb(parts[index])
            if not ending.wrappers:
                self.goes_on_at, self.was_outlived = (
                    first_lines[index + 1],
                    counter.steps >= STEPS_AFTER_FATAL or _is_only_logged(failure),
                )
        self.matches.absorb(last)
        # wandb, for one, prints a fatal traceback before Python does.
        self.earlier.extend(
            found for index, found in failures if parts[index].exceptions.keys() != last.exceptions.keys()
        )


def _is_only_logged(found: Conclusion) -> bool:
    """Python prints an exception that ends it with its frames."""
    return not found.causes and not any(error.first.has_frames or error.first.is_native for error in found.unexplained)


def _has_failure(found: Conclusion) -> bool:
    return bool(found.causes) or any(not error.first.was_survived for error in found.unexplained)
