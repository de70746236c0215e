"""One run of the job, as its ranks recorded it."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainkit.observers.ddp.records import Plan, RankLog, Region, Setup, Stop, Trace
from trainkit.observers.frames import Crash
from trainkit.runner.records import JobRecord


@dataclass
class Trial:
    plan: Plan
    logs: list[RankLog]
    record: JobRecord
    stalled: bool = False  # every rank sat idle inside a step, and the job was ended

    @property
    def steps_done(self) -> int:
        return min(sum(step.gradients is not None for step in log.steps) for log in self.logs)

    @property
    def complete(self) -> bool:
        return self.steps_done == self.plan.steps

    @property
    def setup(self) -> Setup | None:
        return next((log.setup for log in self.logs if log.setup), None)

    @property
    def standoff(self) -> list[Stop]:
        return next((log.standoff for log in self.logs if log.standoff), [])

    @property
    def failure(self) -> tuple[int, Crash] | None:
        """The rank that raised first, and its exception. Losing a peer is a consequence, so it does not count."""
        crashes = [(rank.rank, rank.crash) for rank in self.record.ranks if rank.crash]
        own = [(rank, crash) for rank, crash in crashes if not crash.lost_peer]
        if self.complete or not own:
            return None
        first = min((crash for _, crash in own), key=lambda crash: crash.time)
        return next((rank, crash) for rank, crash in own if crash.frames == first.frames)  # the lowest of those alike

    def traces(self) -> Iterator[Trace]:
        return (step.trace for log in self.logs for step in log.steps)

    def regions(self) -> Iterator[Region]:
        return (region for trace in self.traces() for region in trace.regions.values())
