"""One process of a recording, with what the diagnosis needs to know about it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from trainkit.host_memory.diagnosis.process_watch_diagnosis_cause import LEAST_LEAK, Where
from trainkit.host_memory.diagnosis.process_watch_diagnosis_trend import Trend, trend
from trainkit.host_memory.records import Census, HeapRecording, LoaderSettings, ProcessLog

WARM_UP_STEPS = 8  # optimizer state, lazy imports and prefetch queues have settled by then


@dataclass
class Process:
    log: ProcessLog
    recording: HeapRecording

    @property
    def loader(self) -> LoaderSettings | None:
        """A worker's loader. For the main process, the job's if it has only one."""
        if self.log.worker:
            return self.log.worker.loader
        return self.recording.loaders[0] if len(self.recording.loaders) == 1 else None

    @property
    def where(self) -> Where:
        return "workers" if self.log.worker else "main"

    @property
    def copies(self) -> int:
        return self.log.worker.loader.workers if self.log.worker else 1

    @property
    def warm_up(self) -> int:
        return WARM_UP_STEPS if self.log.steps >= 5 * WARM_UP_STEPS else 2

    @cached_property
    def censuses(self) -> list[Census]:
        """From the end of warm-up on, one for each step."""
        by_step: dict[int, Census] = {}
        for census in self.log.censuses:
            if census.step >= self.warm_up:
                by_step[census.step] = census if census.ends_epoch else by_step.get(census.step, census)
        return list(by_step.values())

    @cached_property
    def live(self) -> Trend:
        return trend(((gauge.step, gauge.live_bytes) for gauge in self.log.gauges), LEAST_LEAK / 2, self.warm_up)

    @cached_property
    def descriptors(self) -> Trend:
        # Batches in flight hold a few, and so does each set of workers.
        return trend(((gauge.step, gauge.descriptors) for gauge in self.log.gauges), 12, self.warm_up)

    @property
    def passes(self) -> float:
        """How many times the data has been seen in full."""
        if self.loader and self.loader.batches:
            return self.log.steps * self.copies / self.loader.batches
        return len(self.recording.epochs)

    @property
    def awaits_epochs(self) -> bool:
        """Whether epochs have ends, and too few have passed to show what an end clears."""
        has_ends = self.recording.epochs or (self.recording.start and self.recording.start.epoch_steps)
        return bool(has_ends) and len(self.recording.epochs) < 2

    @property
    def validations(self) -> int:
        """How many have been seen to begin, at least."""
        counts = [(census.step - census.validation_steps, census.validation_steps) for census in self.censuses]
        return len({a[0] for a, b in pairwise(counts) if a[0] == b[0] and b[1] > a[1]})

    @cached_property
    def lifetime(self) -> float | None:
        """The batches that a worker fetches before it is replaced, or None if it stays."""
        worker, gauges = self.log.worker, self.log.gauges
        if worker is None or worker.loader.persistent or not gauges:
            return None
        last_fetch = next(gauge.time for gauge in gauges if gauge.step >= 0.9 * self.log.steps)
        if sum(gauges[0].time < epoch.time < last_fetch for epoch in self.recording.epochs) >= 2:
            return None  # the loop keeps one iterator across its epochs
        starts = (log.worker for log in self.recording.workers if log.worker and log.worker.loader == worker.loader)
        if self.recording.epochs or any(other.generation > worker.generation for other in starts):
            return self.log.steps
        return max(self.log.steps, worker.loader.batches / self.copies) if worker.loader.batches else None


def processes(recording: HeapRecording) -> list[Process]:
    """The main process, and for each loader the worker that grew most among its long-lived ones."""
    chosen = [Process(recording.main, recording)]
    for loader in recording.loaders:
        logs = [log for log in recording.workers if log.worker and log.worker.loader == loader and log.steps]
        longest = max((log.steps for log in logs), default=0)
        candidates = [Process(log, recording) for log in logs if log.steps >= 0.8 * longest]
        chosen += sorted(candidates, key=lambda process: (len(process.censuses) > 1, process.live.gain))[-1:]
    return chosen
