"""Cuts a log where one failure is over, so that two failures are not read as one. The last one leads the report."""

import re

MOST_PARTS = 8  # of one file, counted from its end
STEPS_AFTER_CAUGHT = 10  # lines of progress which show that the job went on after an error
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


class Runs:
    """Follows the clean lines of one file, and numbers its parts."""

    def __init__(self) -> None:
        self.part = 0
        self.steps = 0  # lines of progress since the last line of a failure
        self.may_be_a_peer = False  # this part may be another rank, which worked on until it needed the dead one
        self._previous = ""
        self._has_peers = False  # other processes, which print on after one of them has died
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
