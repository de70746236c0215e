"""From whole logs to one conclusion about the last failure in them."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainkit.errors import BadInput
from trainkit.logs.reading_logs_runs import MOST_PARTS, STEPS_AFTER_FATAL, Runs
from trainkit.logs.reading_logs_speakers import passages
from trainkit.logs.reading_logs_windows import CORE, windows
from trainkit.logs.rules.matches import Matches
from trainkit.logs.rules.ranking import Conclusion, conclude
from trainkit.logs.rules.rule import Severity
from trainkit.logs.sources import Log

FEW_WORDS = 600  # characters: a question or a fragment, and no log
_WAITING = {"ddp-rank-mismatch", "nccl-setup", "process-group-setup"}  # what a rank meets when its peer has died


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
        runs, parts = Runs(), deque([Matches()], maxlen=MOST_PARTS)
        current, first_lines = 0, deque([0], maxlen=MOST_PARTS)
        for window in windows(log.blocks):
            self.words += window.core.strip("\ufeff\0 \t\r\n")[: FEW_WORDS + 1 - len(self.words)]
            for part, passage in passages(window, log.name, log.rank, self._position, runs):
                if part > current:
                    parts.append(parts[-1].sequel())
                    first_lines.append(passage.place(0).line)
                    current = part
                parts[-1].read(passage)
            self._position += 2 * CORE  # more than a window has lines
        last = parts.pop()
        conclusions = (conclude(part, self.torch_version) for part in parts)
        failures = [(index, found) for index, found in enumerate(conclusions) if _has_failure(found)]
        ending = conclude(last)
        if failures and runs.may_be_a_peer and ending.severity == Severity.SYMPTOM and ending.causes[0].id in _WAITING:
            self.matches.absorb(parts[failures.pop()[0]])
        elif failures and not _has_failure(ending):
            # The last failure leads. What follows it may be a launcher's summary, or output that was in a buffer.
            index, failure = failures.pop()
            self.matches.absorb(parts[index])
            if not ending.wrappers:
                self.goes_on_at, self.was_outlived = (
                    first_lines[index + 1],
                    runs.steps >= STEPS_AFTER_FATAL or _is_only_logged(failure),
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
