"""Notices a watched job that will never take another step, and so cannot end itself."""

from itertools import pairwise
from time import monotonic

from trainkit.messages import rules
from trainkit.observers.heap.records import Recording
from trainkit.report import Finding
from trainkit.runner.records import RankRecord

BUILD_SECONDS = 300.0  # indexing a large dataset takes minutes
_SHORTEST_GRACE, _LONGEST_GRACE = 5.0, 20.0


def exhaustion(output: str) -> list[Finding]:
    """A worker that cannot hand a batch over only prints the error, and the main process waits for ever."""
    return [finding for finding in rules.recognise(output) if finding.id in ("fd-exhausted", "shm-exhausted")][:1]


class StallWatch:
    def __init__(self, budget: float | None) -> None:
        self.seconds = 0.0  # since the loader was built, or until then since the job began
        self._began, self._build_seconds = monotonic(), max(BUILD_SECONDS, budget or 0)
        self._started: float | None = None
        self._step: int | None = None
        self._stepped = 0.0
        self._output_bytes = 0

    def is_stuck(self, recording: Recording, rank: RankRecord) -> bool:
        now = monotonic()
        if recording.start is None:
            self.seconds = now - self._began
            return self.seconds > self._build_seconds
        if recording.end is not None:
            return False
        if self._started is None or rank.step != self._step:
            self._started, self._step, self._stepped = self._started or now, rank.step, now
        self.seconds = now - self._started
        if now - self._stepped < _SHORTEST_GRACE:
            return False
        if rank.output_bytes != self._output_bytes:
            self._output_bytes = rank.output_bytes
            if exhaustion(rank.output):
                return True
        budget, gauges = recording.start.seconds, recording.main.gauges
        slowest = max(((b.time - a.time) / max(1, b.step - a.step) for a, b in pairwise(gauges)), default=0)
        return self.seconds > budget + min(_LONGEST_GRACE, budget) + 2 * slowest
