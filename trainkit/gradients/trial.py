"""One run of the job, as its ranks recorded it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.gradients.records import Plan, RankLog, Region, Round, Setup, Stop
from trainkit.inject.exits import Position
from trainkit.inject.frames import Crash
from trainkit.run.records import JobRecord, RankRecord


@dataclass
class Trial:
    plan: Plan
    logs: list[RankLog]  # one for each rank, or a single one if the job never had several
    record: JobRecord
    stalled: bool = False  # every rank sat in an exchange, and the job was ended
    is_cut_off: bool = False  # its steps were done, and it was ended on the way to the end of the epoch
    unobserved: str = ""  # why nothing could be seen from inside
    is_built_in: bool = False  # the loop is that of the built-in script
    unconfirmed: Crash | None = None  # an error that an earlier trial met, perhaps because it skipped batches

    @property
    def steps_done(self) -> int:
        return min(sum(step.gradients is not None for step in log.steps) for log in self.logs)

    @property
    def complete(self) -> bool:
        died = any(rank.state == "failed" for rank in self.record.ranks)
        if died or self.mismatch or self.stalled or self.unobserved or not self.has_ranks:
            return False
        ran_to_its_end = self.record.succeeded or any(log.done for log in self.logs)
        return self.steps_done >= (1 if ran_to_its_end else self.plan.steps)

    @property
    def setup(self) -> Setup | None:
        return next((log.setup for log in self.logs if log.setup), None)

    @property
    def has_ranks(self) -> bool:
        return len(self.logs) > 1 and all(log.rank and log.rank[1] > 1 for log in self.logs)

    @property
    def loaded(self) -> bool:
        return any(log.loaded for log in self.logs)

    @property
    def not_compared(self) -> str:
        return next((log.not_compared for log in self.logs if log.not_compared), "")

    @property
    def unsettled(self) -> str:
        """Why the job may still hang, though it has not."""
        loaders = [log.loader for log in self.logs if log.loader and log.loader.ends_the_epoch]
        is_cut_short = self.is_cut_off or self.record.ending != "exited"
        if not (is_cut_short and loaders and any(log.out_of_step for log in self.logs)):
            return ""
        lengths = sorted({loader.length for loader in loaders if loader.length is not None})
        how = (
            f"loaders of {' and '.join(map(str, lengths))} batches" if len(lengths) > 1 else "epochs of unequal length"
        )
        return f"the ranks have {how}, and the epoch is too long to see whether one is left waiting at the end"

    @property
    def mismatch(self) -> list[Stop]:
        """Where each rank stood, if they wanted different things. One that fails or is done leaves the others too."""
        has_failed = any(rank.state == "failed" for rank in self.record.ranks)
        if self.is_cut_off and all(log.ahead for log in self.logs):
            return [log.ahead for log in self.logs if log.ahead]
        if has_failed or self.stalled or any(log.done for log in self.logs) or not any(log.stop for log in self.logs):
            return []
        if self.record.ending != "exited":
            return []
        return [
            log.stop or Stop(rank, "has exited", None, log.exited_at or Position())
            for rank, log in enumerate(self.logs)
        ]

    @property
    def failure(self) -> tuple[int, Crash] | None:
        """The rank that raised first, and its exception. Losing a peer is a consequence, so it does not count."""
        own = [(rank.rank, rank.crash) for rank in self.record.ranks if rank.crash and not rank.crash.lost_peer]
        if not own:
            return None
        first = min((crash for _, crash in own), key=lambda crash: crash.time)
        return next((rank, crash) for rank, crash in own if crash.frames == first.frames)  # the lowest of those alike

    @property
    def has_skipped(self) -> bool:
        return any(log.fast_forwarded for log in self.logs)

    def before_its_later_error(self) -> "Trial | None":
        """The trial up to an error that came after its steps, and outside any forward or backward pass."""
        if not self.failure or self.steps_done < self.plan.steps or self.logs[self.failure[0]].raised:
            return None
        ranks = [replace(rank, crash=None, state="stopped") for rank in self.record.ranks]
        logs = [replace(log, done=True) for log in self.logs]
        return replace(self, logs=logs, record=replace(self.record, ranks=ranks))

    @property
    def ran_out_of_memory(self) -> bool:
        message = self.failure[1].message if self.failure else ""
        return self.record.ending == "memory-limit" or "CUDA out of memory" in message

    def traces(self) -> Iterator[Round]:
        return (trace for log in self.logs for trace in log.traces())

    def regions(self) -> Iterator[Region]:
        return (region for trace in self.traces() for region in trace.regions.values())


@dataclass
class Journals:
    """What a job's processes have told, by process id. Only some of them are ranks."""

    logs: dict[int, RankLog] = field(default_factory=dict)
    ranks: dict[int, int] = field(default_factory=dict)
    size: int = 0

    def add(self, pid: int, kind: str, payload: Any) -> None:
        self.logs.setdefault(pid, RankLog()).add(kind, payload)
        if kind == "rank":
            self.ranks[pid], self.size = payload

    def trial(self, plan: Plan, job: JobRecord) -> Trial:
        """A job's own record knows only the processes that trainkit started, such as the launcher."""
        for started in job.ranks:
            if started.crash and started.pid and not started.crash.is_echo:
                self.logs.setdefault(started.pid, RankLog()).crash = started.crash
        pids = sorted(self.ranks, key=self.ranks.__getitem__) or [self._most_telling(job)]
        logs = [self.logs.setdefault(pid, RankLog()) for pid in pids]
        for log in self.logs.values():
            logs[0].notes += [note for note in log.notes if note not in logs[0].notes]
            logs[0].claimed_gpus |= log.claimed_gpus
            logs[0].deepspeed |= log.deepspeed
            logs[0].wants_ranks = logs[0].wants_ranks or log.wants_ranks
            logs[0].draws += log.draws if log is not logs[0] else []
            logs[0].blind = logs[0].blind or log.blind
        ranks = [self._rank_record(index, pid, job) for index, pid in enumerate(pids)]
        if not any(rank.crash or rank.state == "failed" for rank in ranks):
            # Whatever failed was not seen from inside, so the launcher's exit and output are all there is.
            launcher = next((started for started in job.ranks if started.state == "failed"), None)
            ranks[0] = replace(launcher, rank=0) if launcher else ranks[0]
        return Trial(plan, logs, replace(job, ranks=ranks, device=job.device or "cpu"))

    def _most_telling(self, job: JobRecord) -> int:
        def interest(pid: int) -> tuple[bool, float, bool]:
            log = self.logs[pid]
            return log.alone, -log.crash.time if log.crash else -float("inf"), bool(log.waiting or log.loaded)

        return max(self.logs, key=interest, default=job.ranks[0].pid or 0)

    def _rank_record(self, index: int, pid: int, job: JobRecord) -> RankRecord:
        log, launcher = self.logs[pid], job.ranks[min(index, len(job.ranks) - 1)]
        inherited = RankRecord(index, pid, "finished" if job.succeeded else "stopped", output=launcher.output)
        record = replace(next((started for started in job.ranks if started.pid == pid), inherited), rank=index)
        record.crash = log.crash or (None if log.done or record.state == "finished" else log.raised)
        record.state = "failed" if record.crash else record.state
        record.stack = record.stack or (log.waiting.stack if log.waiting else [])
        return record
