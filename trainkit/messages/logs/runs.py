"""Finds where a job started again or went on after a failure, so that two failures are not read as one."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Literal

MOST_PARTS = 8  # of one file, counted from its end
OPENING_LINES = 40  # a run that starts again prints some of these again
OPENING_AMONG_PEERS = 8  # that many must come again where a slower rank could print a few
SHORTEST_OPENING, LONGEST_OPENING = 20, 200  # characters
FEWEST_LETTERS = 6  # different ones, so that a row of dashes is no opening line
STEPS_AFTER_CAUGHT = 10  # lines of progress which show that an exception was survived
STEPS_AFTER_FATAL = 300  # more than a dying process flushes from its buffer, after its traceback
STEPS_UNBUFFERED = 30  # fewer, where no buffer can have held them, as with a progress bar
STEPS_AFTER_OPENING = 2  # fewer still, once the opening lines have come again

_HEADER = "Traceback (most recent call last)"
_FAILURE = re.compile(
    r"Traceback \(most recent|\wError: (?!\d+\.\d)|, line \d+, in |terminate called|operation timeout"
)
_DEATH = re.compile(r"Killed\b|^Terminated$|CANCELLED AT|\(core dumped\)|oom.kill|Error executing job|\(exitcode: ")
# Python flushes its output before a script's traceback, but not before Hydra's or that of `python -m`, nor on a
# signal. srun, and people who paste, put the two streams in any order.
_OUT_OF_ORDER = re.compile(r"Error executing job|in _run_module_as_main|CANCELLED AT|srun: |```")
# What a launcher prints once, before the script starts: torchrun, DeepSpeed, Accelerate, Ray and nohup.
_BANNER = re.compile(
    r"Setting OMP.{1,8}THREADS environment|runner\.py:\d+:main\] cmd = |values were not passed to .accelerate launch"
    r"|Started a local Ray instance|nohup: "
)
# Up to torch 1.8, these and the banner go to standard output, and so reach a file after the launcher's traceback.
_BESIDE_BANNER = re.compile(r"\**|Killing subprocess \d+")
_LAUNCHER_ENDS = re.compile(
    r"Root Cause|exits with return code|returned non-zero exit status|got signal|CANCELLED AT"
    r"|spawn\.Process\w+Exception"
)
# A Markdown fence counts too, since a thread holds several people's pastes.
_SEVERAL_PROCESSES = re.compile(r"torch.distributed|(?<!USE_)NCCL|srun: |\[rank|\[launch\.py:\d|```")
_PROGRESS = re.compile(
    r"[lL]oss\W{1,4}\d+\.\d|(?:[eE]poch|[sS]tep|[iI]ter|[bB]atch)\W{1,3}\d"
)  # `loss: 0.41`, `Epoch [3`
# `File "train.py", line 9, in <module>`
_TOP_FRAME = re.compile(r'File "(?!<string>).*, in (?:<module>|_run_module_as_main)')
_DID_NOT_COMPILE = re.compile(r' *File "[^"]+\.py", line \d+$')  # a SyntaxError's place, which has no `, in`
_LINK = re.compile(r"During handling of|was the direct cause")
_DIGITS = str.maketrans("", "", "0123456789")


@dataclass
class _Part:
    sign: str = ""  # what told it from the part before
    follows_launcher: bool = False  # whose summary had closed the part before
    follows_last_output: bool = False  # the job before had ended, with nothing left to print
    steps: int = 0
    bars: int = 0
    has_output: bool = False  # other than a launcher's


class Runs:
    """Follows the clean lines of one file, and numbers its parts."""

    def __init__(self) -> None:
        self.part = 0
        self._parts = deque([_Part()], maxlen=MOST_PARTS)
        self._opening: set[str] = set()
        self._is_opening = True
        self._is_in_traceback = self._lacks_frames = False
        self._has_peers = False  # which print on after one of them has died
        self._steps = self._bars = 0  # since the last line of a failure
        self._linked: set[int | None] = set()  # the ranks whose next traceback continues a chain
        self._begin()

    def _begin(self) -> None:
        self._has_failed = self._is_dead = self._launcher_ended = self._was_unparsed = self._may_print_on = False
        self._dead_ranks: set[int] = set()
        self._repeated: set[str] = set()  # opening lines, since the death

    def sequel(self, count: int) -> Literal["new run", "more training", "tail"]:
        """What the last `count` parts are to the failure before them. A tail may be only its buffered output."""
        parts = list(self._parts)[-count:]
        steps, bars = sum(part.steps for part in parts), sum(part.bars for part in parts)
        signs, was_over = {part.sign for part in parts}, parts[0].follows_last_output
        was_launched = any(part.sign == "banner" and (part.has_output or part.steps) for part in parts)
        if was_launched or (self._is_long(steps, bars) and (was_over or "opening" in signs)):
            return "new run"
        enough = STEPS_AFTER_OPENING if "opening" in signs else STEPS_UNBUFFERED
        return "more training" if self._is_long(steps, bars) or (was_over and steps - bars >= enough) else "tail"

    @property
    def may_be_a_peer(self) -> bool:
        """Whether this part could be another rank, which went on working until it needed the one that had died."""
        last = self._parts[-1]
        return self._has_peers and last.sign in ("more work", "long output", "opening") and not last.follows_launcher

    def follows_at_once(self, count: int) -> bool:
        """Whether the `count`th part from the end begins with a traceback, and no sign of a new run before it."""
        return self._parts[-count].sign == "at once"

    def _is_long(self, steps: int, bars: int) -> bool:
        return steps >= STEPS_AFTER_FATAL or (bars >= STEPS_UNBUFFERED and not self._has_peers)

    def look_ahead(self, text: str, skipped_steps: int) -> None:
        self._count(skipped_steps, 0)
        self._has_peers = self._has_peers or bool(_SEVERAL_PROCESSES.search(text))

    def _count(self, steps: int, bars: int) -> None:
        self._steps, self._bars = self._steps + steps + bars, self._bars + bars
        self._parts[-1].steps += steps + bars
        self._parts[-1].bars += bars

    def read(self, line: str, following: str, rank: int | None, bars: int) -> None:
        """`rank` is the one that torch tagged the line with, and `bars` counts the progress bars drawn before it."""
        is_header = _HEADER in line and (rank is None or line.startswith(_HEADER))
        is_fatal = is_header and (rank is not None or bool(_TOP_FRAME.search(following)))
        # Buffered output may land between the header and the first frame.
        is_fatal = is_fatal or (self._lacks_frames and rank is None and bool(_TOP_FRAME.search(line)))
        self._lacks_frames = (is_header or self._lacks_frames) and not is_fatal and 'File "' not in line
        is_unparsed = not self._is_in_traceback and bool(_DID_NOT_COMPILE.match(line)) and following.startswith("    ")
        is_death = is_fatal or is_unparsed or bool(_DEATH.search(line))
        is_failure = is_death or bool(_FAILURE.search(line))
        is_step = not is_failure and bool(_PROGRESS.search(line)) and not line.startswith("wandb:")  # its summary
        self._count(is_step, bars)
        wording = "" if is_step or is_failure else line[:LONGEST_OPENING].translate(_DIGITS).strip()
        if self._has_failed:
            is_over = self._is_dead and (self._launcher_ended or not self._has_peers)
            is_silent = is_over and not self._may_print_on
            was_dead = self._is_dead and not self._has_peers if rank is None else rank in self._dead_ranks
            dies_again = is_fatal and was_dead and rank not in self._linked
            if self._is_dead and wording in self._opening and not self._is_in_traceback:
                self._repeated.add(wording)
            signs = {
                "banner": not is_failure and _BANNER.search(line),
                "opening": len(self._repeated) >= (1 if is_over else OPENING_AMONG_PEERS),
                "progress": not self._is_dead and self._steps >= STEPS_AFTER_CAUGHT,
                "long output": (self._is_dead and self._is_long(self._steps, self._bars))
                or (is_silent and self._steps >= STEPS_UNBUFFERED),
                "at once": dies_again and not self._steps,
                "second death": dies_again,
                "syntax error": is_unparsed and self._is_dead and not self._was_unparsed,
                "more work": is_fatal and rank is None and self._is_dead and self._steps >= STEPS_AFTER_CAUGHT,
            }
            if sign := next(filter(signs.get, signs), None):
                self.part += 1
                self._parts.append(_Part(sign, self._launcher_ended, is_silent, self._steps, self._bars))
                self._begin()
        if not self._parts[-1].has_output:
            self._parts[-1].has_output = not (_BANNER.search(line) or _BESIDE_BANNER.fullmatch(line.strip()))
        if is_failure:
            self._has_failed, self._is_dead, self._is_opening = True, self._is_dead or is_death, False
            self._steps = self._bars = 0
        elif self._is_opening and len(wording) >= SHORTEST_OPENING and len(set(wording)) >= FEWEST_LETTERS:
            self._opening.add(wording)
            self._is_opening = len(self._opening) < OPENING_LINES
        self._was_unparsed = self._was_unparsed or is_unparsed
        self._is_in_traceback = is_header or (self._is_in_traceback and line[:1] in ("", " "))
        if is_header:
            self._linked.discard(rank)
            self._dead_ranks.update(() if rank is None else (rank,))
        if self._has_failed:
            if not self._launcher_ended and _LAUNCHER_ENDS.search(line):
                self._launcher_ended, self._repeated = True, set()
            self._may_print_on = self._may_print_on or bool(_OUT_OF_ORDER.search(line))
            self._linked.update((rank,) if _LINK.search(line) else ())
