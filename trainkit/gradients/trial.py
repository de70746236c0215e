"""One run of the job. `TrialFollower` reads its ranks' journals and ends it, and the result is a `Trial`."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from trainkit.gradients.records import Plan, RankLog, Region, Round, Setup, Stop
from trainkit.inject.exits import Position
from trainkit.inject.frames import Crash
from trainkit.run import host_meter
from trainkit.run.children import is_alive
from trainkit.run.following import Follower
from trainkit.run.job import JobHandle
from trainkit.run.records import JobRecord, RankRecord
from trainkit.run.stalls import IdleClock, Stall

OUTSIDE_SECONDS = 60.0  # for a job that can only be watched from outside
PEERS_SECONDS = 0.3  # after a crash, for the other ranks to tell their side
_EXIT_SECONDS = 2.0  # after a rank has gone, for its launcher to say why
_ALONE_SECONDS = 10.0  # idle in init_process_group


class TrialFollower(Follower):
    """Keeps a log for each process of the job, and ends the job once it has shown all that it will."""

    def __init__(self, handle: JobHandle, plan: Plan, all_wait: Callable[[bool], bool] | None) -> None:
        """Under torchrun the job is a single rank, and `all_wait` asks the other workers about theirs."""
        self._handle, self._plan, self._all_wait = handle, plan, all_wait
        self._logs: dict[int, RankLog] = defaultdict(RankLog)  # by process id. Only some processes are ranks
        self._outputs: list[str] | None = None  # as they were when it ended the job
        self._stalled = self._is_cut_off = False
        self._stall, self._idle = Stall(), IdleClock()
        self._since: dict[str, float] = {}

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        if self._outputs is None:
            self._logs[pid].add(kind, payload)

    def look(self) -> None:
        if self._outputs is None and self._is_over():
            self._outputs = [rank.output for rank in self._handle.record.ranks]
            self._handle.stop()

    def _is_over(self) -> bool:
        if any(log.deepspeed or log.wants_ranks for log in self._logs.values()):
            return True
        ranks = {pid: log for pid, log in self._logs.items() if log.rank}
        size = max((log.rank[1] for log in ranks.values() if log.rank), default=1)
        if size == 1:
            return self._is_over_without_ranks()
        if len(ranks) < size and not self._all_wait:
            return False
        if self._lasts("crashed", any(log.crash and not log.crash.lost_peer for log in ranks.values()), PEERS_SECONDS):
            return True
        is_done = any(log.done for log in ranks.values())
        if self._lasts("cut off", any(log.cut_off for log in ranks.values()), PEERS_SECONDS):
            self._is_cut_off = not is_done
            return True
        waiting = {pid for pid, log in ranks.items() if log.done or log.stop or log.too_big}
        gone = {pid for pid in ranks.keys() - waiting if not any(map(is_alive, _processes([pid])))}
        others = [(pid, log.waiting) for pid, log in ranks.items() if pid not in waiting | gone]
        on_nccl = any(log.setup and log.setup.backend == "nccl" for log in ranks.values())
        stuck = self._stall.has_lasted(others, spins=on_nccl)
        at_rest = stuck or (not others and bool(waiting))
        if self._all_wait:
            at_rest = self._all_wait(at_rest)
        self._stalled = at_rest and stuck and not is_done
        return self._lasts("at rest", at_rest, _EXIT_SECONDS if gone else 0)

    def _is_over_without_ranks(self) -> bool:
        if any(log.alone or log.blind for log in self._logs.values()):
            return True
        joining = any(log.waiting and "init_process_group" in log.waiting.doing for log in self._logs.values())
        if self._all_wait:
            return self._lasts("left alone", self._all_wait(joining), _ALONE_SECONDS)
        if joining:
            started = [rank.pid for rank in self._handle.record.ranks if rank.pid]
            processes = _processes([*started, *(pid for pid, _ in host_meter.walk(started))])
            self._stalled = self._idle.seconds(processes) > _ALONE_SECONDS
        return self._stalled or self._lasts("unobserved", self._handle.record.too_old, OUTSIDE_SECONDS)

    def _lasts(self, what: str, holds: object, seconds: float) -> bool:
        """Whether something has held for so long."""
        if not holds:
            self._since.pop(what, None)
            return False
        return time.monotonic() - self._since.setdefault(what, time.monotonic()) >= seconds

    def trial(self, was_stopped: bool, is_built_in: bool) -> "Trial":
        """Call this once the job has ended."""
        job = self._handle.record
        if self._outputs and job.job.command:  # a launcher complains of being ended
            for started, output in zip(job.ranks, self._outputs, strict=True):
                started.output = output
        for started in job.ranks:
            if started.crash and started.pid and not started.crash.is_echo:
                self._logs[started.pid].crash = started.crash
        pids = self._pids_of_ranks()
        logs = [self._logs[pid] for pid in pids]
        for log in self._logs.values():
            if log is not logs[0]:
                logs[0].take_over(log)
        record = replace(job, ranks=self._rank_records(pids), device=job.device or "cpu")
        trial = Trial(self._plan, logs, record, self._stalled, self._is_cut_off, is_built_in=is_built_in)
        has_escaped = bool(job.protection and job.protection.has_escaped)
        if (self._outputs or has_escaped) and not was_stopped:
            record.ending = "exited"
        if has_escaped:
            trial.unobserved = "its Python ignores or replaces `PYTHONPATH`, which trainkit needs"
        elif job.too_old:
            trial.unobserved = f"{job.too_old} is too old to observe"
        elif logs[0].blind:
            trial.unobserved = f"trainkit could not observe it ({logs[0].blind.strip().splitlines()[-1]})"
        return trial

    def _pids_of_ranks(self) -> list[int]:
        """In order of rank. For a job that had no ranks, the process that has the most to tell."""

        def interest(pid: int) -> tuple[bool, float, bool]:
            log = self._logs[pid]
            return log.alone, -log.crash.time if log.crash else -float("inf"), bool(log.waiting or log.loaded)

        ranks = {pid: log.rank[0] for pid, log in self._logs.items() if log.rank}
        most_telling = max(self._logs, key=interest, default=self._handle.record.ranks[0].pid or 0)
        return sorted(ranks, key=ranks.__getitem__) or [most_telling]

    def _rank_records(self, pids: list[int]) -> list[RankRecord]:
        """A job's own record knows only the processes that trainkit started, such as the launcher."""
        job, records = self._handle.record, []
        for index, pid in enumerate(pids):
            log, launcher = self._logs[pid], job.ranks[min(index, len(job.ranks) - 1)]
            inherited = RankRecord(index, pid, "finished" if job.succeeded else "stopped", output=launcher.output)
            record = replace(next((started for started in job.ranks if started.pid == pid), inherited), rank=index)
            record.crash = log.crash or (None if log.done or record.state == "finished" else log.raised)
            record.state = "failed" if record.crash else record.state
            record.stack = record.stack or (log.waiting.stack if log.waiting else [])
            records.append(record)
        failed = next((started for started in job.ranks if started.state == "failed"), None)
        if failed and not any(record.state == "failed" for record in records):
            # Whatever failed was not seen from inside, so the launcher's exit and output are all there is.
            records[0] = replace(failed, rank=0)
        return records


def _processes(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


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
    def device(self) -> str:
        """Of the model, once there is one."""
        return self.setup.device if self.setup else ""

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
    def crash(self) -> Crash | None:
        return self.failure[1] if self.failure else None

    def says(self, pattern: str) -> bool:
        """Whether it raised an error with these words."""
        return bool(self.crash and re.search(pattern, self.crash.message))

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
        return self.record.ending == "memory-limit" or self.says("CUDA out of memory")

    def traces(self) -> Iterator[Round]:
        return (trace for log in self.logs for trace in log.traces())

    def regions(self) -> Iterator[Region]:
        return (region for trace in self.traces() for region in trace.regions.values())
