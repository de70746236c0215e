"""Finds where a job started again or went on after a failure, so that two failures are not read as one."""

import re

OPENING_LINES = 40  # a run that starts again prints some of these again
SHORTEST_OPENING, LONGEST_OPENING = 20, 200  # characters
FEWEST_LETTERS = 6  # different ones, so that a row of dashes is no opening line
STEPS_AFTER_CAUGHT = 10  # lines of progress which show that an exception was survived
STEPS_AFTER_FATAL = 300  # more than a dying process flushes from its buffer, after its traceback
BARS_AFTER_FATAL = 30  # fewer, since a progress bar is never held in a buffer

_HEADER = "Traceback (most recent call last)"
_FAILURE = re.compile(r"Traceback \(most recent|Error: |, line \d+, in |terminate called|operation timeout")
_DEATH = re.compile(r"Killed\b|CANCELLED AT|\(core dumped\)|oom.kill|Error executing job|\(exitcode: ")
# What a launcher prints once, before the script starts: torchrun, DeepSpeed, Accelerate, Ray and nohup.
_BANNER = re.compile(
    r"Setting OMP.{1,8}THREADS environment|runner\.py:\d+:main\] cmd = |values were not passed to .accelerate launch"
    r"|Started a local Ray instance|nohup: "
)
_LAUNCHER_ENDS = re.compile(r"Root Cause|exits with return code|returned non-zero exit status|got signal|CANCELLED AT")
# A Markdown fence counts too, since a thread holds several people's pastes.
_SEVERAL_PROCESSES = re.compile(r"torch.distributed|NCCL|srun: |\[rank|\[launch\.py:\d|```")
_PROGRESS = re.compile(r"[lL]oss\W{1,4}\d+\.\d|(?:[eE]poch|[sS]tep|[iI]ter)\W{1,3}\d")  # `loss: 0.41`, `Epoch [3`
# `File "train.py", line 9, in <module>`
_TOP_FRAME = re.compile(r'File "(?!<string>).*, in (?:<module>|_run_module_as_main)')
_DID_NOT_COMPILE = re.compile(r' *File "[^"]+\.py", line \d+$')  # a SyntaxError's place, which has no `, in`
_LINK = re.compile(r"During handling of|was the direct cause")
_DIGITS = str.maketrans("", "", "0123456789")


class Runs:
    """Follows the clean lines of one file, and numbers its parts."""

    def __init__(self) -> None:
        self.part = 0
        self._began_with = ""  # the sign that told this part from the one before
        self._followed_launcher = False  # whose summary had closed the part before
        self._opening: set[str] = set()
        self._is_opening = True
        self._is_in_traceback = False
        self._has_peers = False  # which print on after one of them has died
        self._steps = self._bars = 0  # since the last line of a failure
        self._linked: set[int | None] = set()  # the ranks whose next traceback continues a chain
        self._begin()

    def _begin(self) -> None:
        self._has_failed = self._is_dead = self._launcher_ended = self._was_unparsed = False
        self._dead_ranks: set[int] = set()

    @property
    def is_new_run(self) -> bool:
        """Whether this part is surely another run, and not the tail of the failure before it."""
        return self._began_with == "banner" or (self._began_with == "opening" and self._has_gone_on)

    @property
    def outlived_failure(self) -> bool:
        return self._began_with in ("progress", "long output") and self._has_gone_on

    @property
    def may_be_a_peer(self) -> bool:
        """Whether this part could be another rank, which went on working until it needed the one that had died."""
        return self._has_peers and self._began_with in ("more work", "long output") and not self._followed_launcher

    @property
    def _has_gone_on(self) -> bool:
        return self._steps >= STEPS_AFTER_FATAL or (self._bars >= BARS_AFTER_FATAL and not self._has_peers)

    def look_ahead(self, text: str, skipped_steps: int) -> None:
        self._steps += skipped_steps
        self._has_peers = self._has_peers or bool(_SEVERAL_PROCESSES.search(text))

    def read(self, line: str, following: str, rank: int | None, bars: int) -> None:
        """`rank` is the one that torch tagged the line with, and `bars` counts the progress bars drawn before it."""
        is_header = _HEADER in line and (rank is None or line.startswith(_HEADER))
        is_fatal = is_header and (rank is not None or bool(_TOP_FRAME.search(following)))
        is_unparsed = not self._is_in_traceback and bool(_DID_NOT_COMPILE.match(line)) and following.startswith("    ")
        is_death = is_fatal or is_unparsed or bool(_DEATH.search(line))
        is_failure = is_death or bool(_FAILURE.search(line))
        is_step = not is_failure and bool(_PROGRESS.search(line))
        self._steps, self._bars = self._steps + bars + is_step, self._bars + bars
        wording = "" if is_step or is_failure else line[:LONGEST_OPENING].translate(_DIGITS).strip()
        if self._has_failed:
            is_over = self._is_dead and (self._launcher_ended or not self._has_peers)
            was_dead = self._is_dead and not self._has_peers if rank is None else rank in self._dead_ranks
            signs = {
                "banner": not is_failure and _BANNER.search(line),
                "opening": is_over and wording in self._opening,
                "progress": not self._is_dead and self._steps >= STEPS_AFTER_CAUGHT,
                "long output": self._is_dead and self._has_gone_on,
                "second death": is_fatal and was_dead and rank not in self._linked,
                "syntax error": is_unparsed and self._is_dead and not self._was_unparsed,
                "more work": is_fatal and rank is None and self._is_dead and self._steps >= STEPS_AFTER_CAUGHT,
            }
            if sign := next(filter(signs.get, signs), None):
                self.part, self._began_with = self.part + 1, sign
                self._followed_launcher = self._launcher_ended
                self._begin()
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
            self._launcher_ended = self._launcher_ended or bool(_LAUNCHER_ENDS.search(line))
            self._linked.update((rank,) if _LINK.search(line) else ())
