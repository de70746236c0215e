"""Finds frames, exceptions and messages in text that may be wrapped, joined into one line, or changed by Markdown.

These changes only add or remove spaces, line breaks and a few marks. `Squeezed` removes all of those before a pattern
is matched, and finds the match again in the original text when it must be quoted.
"""

import re
import string
from array import array
from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import compress
from unicodedata import category

from trainkit.inject.frames import is_user_file
from trainkit.report import Location

# Encoding turns every non-ASCII character into one "?", which drops box drawing and smart quotes as well.
IGNORED = bytes(range(33)) + b"\x7f_`*\\|<>\"'?"
LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
SAMPLED_LINES = 40  # to find the width of the terminal
_KEPT = bytes(code not in IGNORED for code in range(256))
_PLAIN_WORDS = re.compile(r"^[a-z0-9]*(?![?*{])|^")  # "error" in "errors?"

MOST_FRAMES = 200
LONGEST_MESSAGE, LONGEST_CODE = 2000, 200  # characters that are quoted
LONGEST_PATH, LONGEST_TYPE, LONGEST_FUNCTION = 400, 100, 80  # characters that are searched
WRAP_WIDTHS = range(30, 251)
WRAP_SLACK = 60  # a wrapped message's next line is at most this much longer than the one before
HEADER = r"Traceback \(most recent call last\)"
# torchrun's `Root Cause (first observed failure): [0]: ... rank : 3 (local_rank: 1)`
ROOT_CAUSE_RANK = r"Root Cause \(first observed failure\).{0,300}?rank :? (\d{1,6}) \(local_rank"
# `, line 9, in`; or `, line 9`, the code and a caret, straight before a SyntaxError
_FRAME_END = r", line (\d{1,7})(?:, in|(?!\d)(?=(?:(?!, line \d).){1,200}\^$))"
# Frames that are drawn with the code around them, and an arrow at the line.
_DRAWN_FRAME = re.compile(
    r"^(?:(?P<cell>(?:Cell|Input) In ?\[\d{1,6}\]), (?:line|in) "  # IPython 8: `Cell In[3], line 7`
    r"|File (?P<file>\S{1,300}\.py):\d"  # `File ~/net.py:7`
    r"|\[?(?P<old><ipython-input-[\w-]{1,40}>|\S{1,300}\.py)(?:\]\(\S{0,80}\))? in "  # Colab: `/content/net.py in f`
    r"|│ (?P<rich>(?:/|[A-Z]:)\S{1,300}\.py):\d{1,7} in )",  # Rich: `│ /srv/net.py:7 in forward │`
    re.M,
)
_ARROW = re.compile(r"^(?:-*> ?|│ ❱ +)(\d{1,7}) (.*)", re.M)  # `---> 7 code`, `│ ❱  7 │   code │`
# `ValueError:` or a bare `AssertionError`, but not `c10::Error::` or the metric `valError: 0.12`
_EXCEPTION_END = re.compile(r"(?:Error|Exception|Interrupt)(?::(?!:| ?\d+\.\d+\b(?!\.))| *$)", re.M)
_TYPE_START = re.compile(r"(?:[a-z_]\w*\.)*_?(?:[A-Z]\w*)?$", re.ASCII)  # `torch.cuda.OutOfMemory`, before its `Error`
# An exception of any name, such as `bdb.BdbQuit`: the first line at the margin after a frame and its code.
_AFTER_FRAME = re.compile(r", in \S{1,80}\n(?: {4}.{0,400}\n){1,4}(?=(?:\w{1,40}\.){0,8}[A-Z]\w{1,60}(?::|$))", re.M)
# Failures with no Python exception: in native code, in a GPU kernel or on the network, a job that never began, or a
# launcher's exit status.
NATIVE_FAILURE = re.compile(
    r"Segmentation fault|Illegal instruction|Floating point exception|Aborted \(core dumped\)|terminate called "
    r"|Assertion `.{1,200}` failed|(?:CUDA|HIP) error: (?:an illegal|device-side|unspecified|uncorrectable|misaligned)"
    r"|NET/IB ?: Got completion|watchdog got stuck|LLVM ERROR|Fatal Python error|double free or|(?:malloc|free)\(\): "
    r"|error: (?:unrecognized arguments|the following arguments are|argument -)|can't open file "
    r"|(?:python3?|torchrun|deepspeed|accelerate): (?:command not found|No module named )|Loss is (?:nan|inf), stopping"
    r"|sbatch: error: |srun: (?:fatal|error: Unable to)"
    r"|(?:failed \(exitcode:|exits with return code =|(?:finished|Exited|terminated) with (?:exit )?code) -?[1-9]"
)
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_."
_IN_MESSAGE = re.compile(r"(?:[a-z]Error|Exception|signal): .*\Z")  # `RuntimeError: ... Segmentation fault`

# Exceptions that only pass on another process's failure: `ChildFailedError`, `Caught KeyError in replica 0`
_WRAPPERS = (
    r"^[\w.]{0,80}(ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError|SignalException"
    r"|BrokenPipeError|EOFError(?!: EOF when reading)|Connection(Reset|Refused)Error|KeyboardInterrupt|Empty"
    r"|Rendezvous\w{0,20}Error"
    r"|Dist(Backend|Network|Store)Error|RayTaskError|BrokenProcessPool|(Cell|Papermill)ExecutionError)"
    r"|Connection (reset|closed)|Broken pipe|Socket (closed|timeout)|exited unexpectedly|Caught \w{1,40} in"
    r"|^\w{1,40}Error: Traceback \(most recent|NCCL communicator (was aborted|encountered)"
    r"|remote process exit|ncclRemoteError|The actor with name \w{1,80} failed to import"
    r"|NCCL error|ncclSystemError|failed to recv|^terminate called|^Aborted|killed by signal: Terminated"
    r"|^(watchdog got stuck|failed \(exitcode|(exits|finished|Exited|terminated) with (return |exit )?code)"
    r"|process \d+ terminated with|Process group watchdog|NCCL watchdog|^FileNotFoundError: \[Errno 2\] [a-z]{1,25}$"
)
# A line that continues no message: `Traceback (`, `File "`, `KeyError:`, `x.py:3: `, `[E0801 13:`, `srun: `
STARTS_AFRESH = re.compile(
    r"\s*$|\s*(?:Original )?Traceback \(|\s*File [\"“]"
    r"|(?!nccl)[\w.]{1,80}(?:Error|Exception|Warning)(?::|$)|[/\\\w.:-]{1,300}:\d+: "
    r"|\[?[EWIF]\d{3,4} \d\d:|\[[EW] \w+\.cpp|(?:[\w.]{1,40} - |\[)?(?:ERROR|WARNING|INFO)\b"
    r"|Killed\b|(?:srun|slurmstepd|wandb|nohup|usage): |={10}|-{10}|```|Set the environment variable HYDRA"
    r"|During handling of|The above exception|Exception (?:in|raised|ignored)|terminate called|-- Process \d"
    r"|Error executing job|(?:[eE]poch|[sS]tep|[iI]ter)\W{1,3}\d"
)
# How the later lines of PyTorch's and NCCL's longer messages begin.
_GOES_ON = re.compile(
    r"\s*(?:Parameter|making sure|If you already|In addition|tensor at|saved meta|recomputed meta|Number of tensors"
    r"|Currently allocated|Requested|Device limit|Free \(|PyTorch limit|nccl[A-Z]\w{1,30}:|Last error:"
    r"|Tensor shapes|Tried to allocate|\(?GPU \d|Process \d+ has|Including non|Of the al)"
)


@cache
def phrase(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that is written as the message reads. Case, spaces and underscores in it don't count."""
    return re.compile(_squeezed(pattern))


def _squeezed(pattern: str) -> str:
    return pattern.lower().replace(" ", "").replace("_", "")


@cache
def _openings(pattern: str) -> list[str]:
    """Plain words, one of which every match holds: "nccl (error|timeout)" has "nccl", and "a|b" has both."""
    outside = re.sub(r"\\.|\[[^]]*]", ".", _squeezed(pattern))  # without escapes and classes
    for _ in range(outside.count("(")):
        outside = re.sub(r"\([^()]*\)", ".", outside)  # and without groups, innermost first
    return [_PLAIN_WORDS.findall(choice)[0] for choice in outside.split("|")]


class Squeezed:
    """Text as written (`raw`) and as matched (`text`)."""

    def __init__(self, raw: str) -> None:
        self.raw = raw

    @cached_property
    def text(self) -> str:
        return self.raw.encode("ascii", "replace").translate(LOWER_CASE, IGNORED).decode()

    @cached_property
    def _origins(self) -> "array[int]":
        kept = self.raw.encode("ascii", "replace").translate(_KEPT)
        origins = array("I", compress(range(len(kept)), kept))
        origins.append(len(kept))
        return origins

    def origin(self, index: int) -> int:
        """Where a character of `text` stands in `raw`."""
        return self._origins[index]

    def after(self, index: int) -> int:
        """The place in `raw` just past the first `index` characters of `text`."""
        return self._origins[index - 1] + 1 if index else 0

    def may_hold(self, pattern: str) -> bool:
        """Without compiling it, since compiling every rule would slow the command on a short log."""
        return any(words in self.text for words in _openings(pattern))

    def find(self, pattern: str, within: int | None = None) -> re.Match[str] | None:
        """The first match, looking only at the first `within` characters, or the last ones if it is negative."""
        if not self.may_hold(pattern):
            return None
        if within is not None and within < 0:
            return phrase(pattern).search(self.text, max(0, len(self.text) + within))
        return phrase(pattern).search(self.text, 0, len(self.text) if within is None else within)

    def number(self, pattern: str) -> int | None:
        return int(match[1]) if (match := self.find(pattern)) else None

    def name(self, match: re.Match[str], group: int = 1) -> str:
        """A group that holds identifiers, with their case and underscores back."""
        written = self.raw[self.after(match.start(group)) : self.origin(match.end(group))]
        # Letters and marks of any script stay. Quotes, box drawing and whatever wrapping added go.
        return "".join(char for char in written if char in "_.,:/-" or category(char)[0] in "LMN")

    def rest(self, match: re.Match[str], most: int) -> str:
        """What follows a match as written, with lines that a terminal broke mid-word joined again."""
        start = self.after(match.end())
        *broken, last = self.raw[start : start + most].split("\n")
        width = self._wrap_width()
        lengths = [len(line) for line in broken]
        if lengths:
            lengths[0] += start - self.raw.rfind("\n", 0, start) - 1
        return (
            "".join(line if size == width else line + "\n" for line, size in zip(broken, lengths, strict=True)) + last
        )

    def _wrap_width(self) -> int | None:
        lines = self.raw.split("\n", SAMPLED_LINES)[1:-1]
        width = max(map(len, lines), default=0)
        full = Counter(map(len, lines))[width]
        # Lines that were wrapped between words seldom fill the width exactly.
        return width if full >= 2 and 2 * full >= len(lines) else None


def exception_starts(raw: str) -> Iterator[int]:
    """Where each exception's type, or a native failure's message, begins."""
    starts = {match.end() for match in _AFTER_FRAME.finditer(raw)}
    native = (match.start() for match in NATIVE_FAILURE.finditer(raw))
    starts.update(start for start in native if not _IN_MESSAGE.search(raw, max(0, start - LONGEST_CODE), start))
    for match in _EXCEPTION_END.finditer(raw):
        lead = raw[max(0, match.start() - LONGEST_TYPE) : match.start()]
        word = lead[len(lead.rstrip(_NAME_CHARACTERS)) :]
        name = re.fullmatch(r"nccl\w*", word) or _TYPE_START.search(word)
        indent = lead[: len(lead) - len(word)].rpartition("\n")[2]
        is_code = indent.endswith(("except ", "raise ", "import ", "class ", "::", "as ", "-> "))
        is_bare = not match[0].endswith(":")
        if name and not is_code and (name[0] or match[0] == "Exception:") and not (is_bare and indent):
            starts.add(match.start() - len(name[0]))
    return iter(sorted(starts))


def is_wrapper(exception: str) -> bool:
    return bool(Squeezed(exception[: 2 * LONGEST_CODE]).find(_WRAPPERS))


def own_traceback(before: Squeezed) -> str:
    """The end of `before` that belongs to the message that follows it."""
    headers = [match.start() for match in phrase(HEADER).finditer(before.text)]
    if headers:
        return before.raw[before.origin(headers[-1]) :]
    # With the header lost, an exception that frames follow is the end of an earlier traceback.
    frames = [match.start() for match in phrase(_FRAME_END).finditer(before.text)]
    earlier = [start for start in exception_starts(before.raw) if frames and start < before.origin(frames[-1])]
    return before.raw[max(earlier, default=0) :]


def has_frames(traceback: Squeezed) -> bool:
    return bool(traceback.find(_FRAME_END) or _DRAWN_FRAME.search(traceback.raw) or "│ ❱" in traceback.raw)


def user_location(traceback: Squeezed) -> list[Location]:
    """The innermost frame outside installed packages, if there is one."""
    for match in reversed(list(phrase(_FRAME_END).finditer(traceback.text))[-MOST_FRAMES:]):
        end = traceback.origin(match.start())
        _, opening, written = traceback.raw[max(0, end - LONGEST_PATH) : end].replace("\n", "").rpartition("File ")
        file = written.strip(" \"'“”")
        if opening and is_user_file(file) and '"' not in file:
            following = traceback.raw[traceback.after(match.end()) :][:LONGEST_MESSAGE].split("\n", 2)
            code = following[1].strip() if len(following) == 3 and len(following[0]) < LONGEST_FUNCTION else ""
            return [Location(file, int(match[1]), "" if code.startswith("File ") else code[:LONGEST_CODE])]
    end = len(traceback.raw)
    for match in reversed(list(_DRAWN_FRAME.finditer(traceback.raw))):
        file, arrow = match[match.lastindex or 0], _ARROW.search(traceback.raw, match.end(), end)
        if arrow and is_user_file(file):
            return [Location(file, int(arrow[1]), arrow[2].strip("│ ")[:LONGEST_CODE])]
        end = match.start()
    return []


def message_lines(raw: str) -> str:
    """The message that `raw` starts with, without the output that follows it."""
    first, *others = raw[:LONGEST_MESSAGE].split("\n")
    kept = [first]
    for line in others:
        fits_width = len(kept[-1]) in WRAP_WIDTHS and len(line) <= len(kept[-1]) + WRAP_SLACK
        is_wrapped = fits_width and not kept[-1].rstrip().endswith((".", ")", "!", "'"))
        is_announced = kept[-1].rstrip().endswith(":")  # as by NCCL's `Last error:`
        if STARTS_AFRESH.match(line) or not (
            is_wrapped or is_announced or _GOES_ON.match(line) or len(line) == len(kept[-1])
        ):
            break
        kept.append(line)
    text = "\n".join(kept)
    return text.rstrip() + (" …" if len(text) == LONGEST_MESSAGE < len(raw) else "")
