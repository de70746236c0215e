"""Samples a job's memory, so that the job can be ended before the machine runs out."""

import time

from trainkit.run import host_meter
from trainkit.run.samples import TreeSample
from trainkit.units import GiB, MiB

DEFAULT_SHARE = 0.9
FASTEST_GROWTH_PER_SECOND = 8 * GiB
SHORTEST_CHECK, LONGEST_CHECK = 0.02, 0.5
# While a job is young its curve has few points, so memory on the move is sampled more often.
NOTABLE_CHANGE, NOTABLE_SHARE, EARLY_SAMPLE_FACTOR, YOUNG_SECONDS = 4 * MiB, 0.03, 5, 15
LATE_SAMPLE_FACTOR = 3  # an older job's curve has its shape, and every sample stalls the job a little


class MemoryGuard:
    def __init__(self, roots: dict[int, str], limit: int | None, sample_seconds: float | None) -> None:
        self._sampler = host_meter.TreeSampler(roots)
        self._sample_seconds = sample_seconds
        self._reserve = 0
        if limit is None:
            usable = host_meter.limits().usable_bytes
            limit = int(usable * DEFAULT_SHARE)
            self._reserve = (usable - limit) // 2
        self.limit = limit
        self.exceeded = False
        self.total = self._rss_then = 0
        self._young_until = time.monotonic() + YOUNG_SECONDS
        self._next_check = time.monotonic() + SHORTEST_CHECK
        self._next_sample = self._next_early_sample = time.monotonic() + (sample_seconds or float("inf"))

    @property
    def due(self) -> float:
        return min(self._next_check, self._next_sample)

    def look(self) -> TreeSample | None:
        """Take a full sample if one is due, or if the cheap figure says that the limit may be near."""
        now = time.monotonic()
        if now < self.due:
            return None
        rss = self._sampler.summed_rss()
        estimate = self.total + rss - self._rss_then
        if 0 < self._reserve < estimate and (left := host_meter.limits().usable_bytes) < self._reserve:
            self.limit = min(self.limit, max(self._reserve, estimate + left - self._reserve))  # others took the room
        sample = None
        is_young = now < self._young_until
        has_moved = is_young and abs(rss - self._rss_then) > max(NOTABLE_CHANGE, NOTABLE_SHARE * self.total)
        if now >= self._next_sample or (has_moved and now >= self._next_early_sample) or estimate > self.limit:
            sample = self.sample()
            estimate, self._rss_then = self.total, rss
        wait = (self.limit - estimate) / FASTEST_GROWTH_PER_SECOND
        longest = self._sample_seconds if is_young and self._sample_seconds else LONGEST_CHECK
        self._next_check = time.monotonic() + max(SHORTEST_CHECK, min(longest, wait))
        return sample

    def holds_little(self) -> bool:
        return self._sampler.summed_rss() < self.limit / 10

    def sample(self) -> TreeSample:
        sample = self._sampler.sample()
        self.total = sample.total_bytes
        self.exceeded = self.exceeded or self.total > self.limit
        if self._sample_seconds is not None:
            pause = self._sampler.pause(self._sample_seconds)
            if time.monotonic() > self._young_until:
                pause = max(pause, min(host_meter.LONGEST_PAUSE, LATE_SAMPLE_FACTOR * pause))
            self._next_sample = time.monotonic() + pause
            self._next_early_sample = time.monotonic() + max(self._sample_seconds, pause / EARLY_SAMPLE_FACTOR)
        return sample
