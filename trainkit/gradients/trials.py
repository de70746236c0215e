"""Starts and ends `check`'s trials.

The first trial decides the number of processes, the device and real or fake tensors.
"""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from trainkit.gradients import diagnosis
from trainkit.gradients.records import Changes, Onward, Plan, RankLog
from trainkit.gradients.torchrun import Cluster
from trainkit.gradients.trial import Journals, Trial
from trainkit.inject import startup
from trainkit.inject.sandbox.settings import Sharing
from trainkit.inject.tracing.records import torchrun_variables
from trainkit.logs import crashes
from trainkit.run import host_meter
from trainkit.run.children import is_alive
from trainkit.run.following import Follower
from trainkit.run.host_meter import limits
from trainkit.run.job import JobHandle
from trainkit.run.program import Program
from trainkit.run.records import Job
from trainkit.run.session import Session
from trainkit.run.stalls import IdleClock, Stall
from trainkit.units import MiB, format_bytes, plural

_ON_CPU: dict[str, startup.OnCpu] = {"cpu": "always", "cuda": "never", "auto": "if-needed"}
OUTSIDE_SECONDS = 60.0  # for a job that can only be watched from outside
_PEERS_SECONDS = 0.3  # after a crash, for the other ranks to tell their side
_EXIT_SECONDS = 2.0  # after a rank has gone, for its launcher to say why
_ALONE_SECONDS = 10.0  # idle in init_process_group


@dataclass(frozen=True)
class Resources:
    ranks: int
    timeout: float | None
    memory_limit: int | None


class Trials:
    def __init__(self, session: Session, resources: Resources, cluster: Cluster | None, program: Program) -> None:
        self.session, self.resources, self.cluster, self.program = session, resources, cluster, program

    def run(self, plan: Plan) -> Trial:
        program = self.program.with_loop(steps=plan.steps, accumulate=1 + plan.changes.accumulate)
        if plan.on_shapes:
            return self._run_once(replace(program, ranks=None, env=torchrun_variables(self.resources.ranks)), plan)
        if self.cluster is None:
            return self._run(program, plan)
        # Each of torchrun's workers runs one rank, and then all read the same records and decide alike.
        program = replace(program, env={**program.env, **self.cluster.environment()})
        own = self._run(program, plan.launched(rendezvous=self.cluster.next_rendezvous()))
        return _merge(plan, self.cluster.exchange(own))

    def _run_once(self, program: Program, plan: Plan) -> Trial:
        """Under torchrun, every worker gets the result of rank 0."""
        if self.cluster is None:
            return self._run(program, plan)
        own = self._run(program, plan) if self.cluster.rank == 0 else None
        self.cluster.next_rendezvous()
        return self.cluster.exchange(own)[0]

    def agreed(self, value: str) -> str:
        """The first value that is not empty among torchrun's workers, so that all make the same decision."""
        if self.cluster is None:
            return value
        self.cluster.next_rendezvous()
        return next(filter(None, self.cluster.exchange(value)), "")

    def _run(self, program: Program, plan: Plan) -> Trial:
        launch = plan.launch
        cluster = self.cluster if launch.rendezvous else None
        config = startup.JobConfig(
            replace(plan, changes=Changes(accumulate=plan.changes.accumulate), edits=()) if plan.edits else plan,
            edits=dict(plan.edits),
            seed=True,
            on_cpu="never" if plan.on_shapes else _ON_CPU[launch.device],
            gpus=1 if program.loop else program.ranks or self.resources.ranks,  # the built-in script can share a GPU
            claim_gpus=launch.claims_gpus,
        )
        job = Job(
            device="cpu" if plan.on_shapes else launch.device,
            process_group=not plan.on_shapes,
            rendezvous=launch.rendezvous,
            timeout=self.resources.timeout,
            memory_limit=self.resources.memory_limit,
            sample_seconds=0.25,
            grace_seconds=_PEERS_SECONDS,
        )
        handle = program.start(self.session, config, job)
        self.session.follow(handle, monitor := _Monitor(handle, plan, cluster))
        if cluster:
            cluster.all_wait(True)
        return replace(monitor.trial(was_stopped=self.session.stopping.is_set()), is_built_in=bool(program.loop))


class _Monitor(Follower):
    """Ends a trial once it has shown all that it will."""

    def __init__(self, handle: JobHandle, plan: Plan, cluster: Cluster | None) -> None:
        self.stalled = self.is_cut_off = False
        self._handle, self._journals, self._plan, self._cluster = handle, Journals(), plan, cluster
        self._outputs: list[str] | None = None  # as they were when it ended the job
        self._stall, self._idle = Stall(), IdleClock()
        self._since: dict[str, float] = {}

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        if self._outputs is None:
            self._journals.add(pid, kind, payload)

    def look(self) -> None:
        if self._outputs is None and self._is_over():
            self._outputs = [rank.output for rank in self._handle.record.ranks]
            self._handle.stop()

    def trial(self, was_stopped: bool) -> Trial:
        record = self._handle.record
        has_escaped = bool(record.protection and record.protection.has_escaped)
        if self._outputs and record.job.command:  # a launcher complains of being ended
            for rank, output in zip(record.ranks, self._outputs, strict=True):
                rank.output = output
        trial = self._journals.trial(self._plan, record)
        if (self._outputs or has_escaped) and not was_stopped:
            trial.record.ending = "exited"
        trial.stalled, trial.is_cut_off = self.stalled, self.is_cut_off
        if has_escaped:
            trial.unobserved = "its Python ignores or replaces `PYTHONPATH`, which trainkit needs"
        elif record.too_old:
            trial.unobserved = f"{record.too_old} is too old to observe"
        else:
            trial.unobserved = next((_blindness(log.blind) for log in trial.logs if log.blind), "")
        return trial

    def _for(self, what: str, holds: object, seconds: float) -> bool:
        """Whether something has held for so long."""
        if not holds:
            self._since.pop(what, None)
            return False
        return time.monotonic() - self._since.setdefault(what, time.monotonic()) >= seconds

    def _is_over(self) -> bool:
        journals = self._journals
        if any(log.deepspeed or log.wants_ranks for log in journals.logs.values()):
            return True
        if not journals.ranks or journals.size == 1:
            return self._is_over_without_ranks()
        ranks = {pid: journals.logs[pid] for pid in journals.ranks}
        if len(ranks) < (1 if self._cluster else journals.size):
            return False
        if self._for("crashed", any(log.crash and not log.crash.lost_peer for log in ranks.values()), _PEERS_SECONDS):
            return True
        is_done = any(log.done for log in ranks.values())
        if self._for("cut off", any(log.cut_off for log in ranks.values()), _PEERS_SECONDS):
            self.is_cut_off = not is_done
            return True
        waiting = {pid for pid, log in ranks.items() if log.done or log.stop or log.too_big}
        gone = {pid for pid in ranks.keys() - waiting if not _is_alive(pid)}
        others = [(pid, log.waiting) for pid, log in ranks.items() if pid not in waiting | gone]
        on_nccl = any(log.setup and log.setup.backend == "nccl" for log in ranks.values())
        stuck = self._stall.has_lasted(others, spins=on_nccl)
        at_rest = stuck or (not others and bool(waiting))
        if self._cluster:
            at_rest = self._cluster.all_wait(at_rest)
        self.stalled = at_rest and stuck and not is_done
        return self._for("at rest", at_rest, _EXIT_SECONDS if gone else 0)

    def _is_over_without_ranks(self) -> bool:
        logs = self._journals.logs.values()
        if any(log.alone or log.blind for log in logs):
            return True
        started = [rank.pid for rank in self._handle.record.ranks if rank.pid]
        processes = _processes([*started, *(pid for pid, _ in host_meter.walk(started))])
        joining = any(log.waiting and "init_process_group" in log.waiting.doing for log in logs)
        if self._cluster:
            return self._for("left alone", self._cluster.all_wait(joining), _ALONE_SECONDS)
        self.stalled = joining and self._idle.seconds(processes) > _ALONE_SECONDS
        return self.stalled or self._for("unobserved", self._handle.record.too_old, OUTSIDE_SECONDS)


def _blindness(told: str) -> str:
    return f"trainkit could not observe it ({told.strip().splitlines()[-1]})"


def _processes(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def _is_alive(pid: int) -> bool:
    return any(map(is_alive, _processes([pid])))


def _merge(plan: Plan, parts: list[Trial]) -> Trial:
    ranks = [replace(part.record.ranks[0], rank=rank) for rank, part in enumerate(parts)]
    telling = next((part for part in parts if part.record.ending not in ("exited", "stopped")), parts[0])
    logs: list[RankLog] = [part.logs[0] for part in parts]
    failed, done = any(rank.crash and not rank.crash.lost_peer for rank in ranks), any(log.done for log in logs)
    return Trial(
        plan,
        logs,
        replace(telling.record, ranks=ranks),
        stalled=any(part.stalled for part in parts) and not (failed or done),
        is_cut_off=any(part.is_cut_off for part in parts),
        is_built_in=parts[0].is_built_in,
        unobserved=next((part.unobserved for part in parts if part.unobserved), ""),
    )


_PROCESS_BYTES = 300 * MiB  # of a rank before it has built anything
_FULLEST = 0.8  # of the memory, for weights and gradients; the rest is for activations


def first_trial(trials: Trials, plan: Plan, may_fake: bool) -> Trial | str:
    """Run the job as written, or return why it needs fake tensors. It also sets `trials.program` for later trials."""
    trial = _where_it_runs(trials, plan.launched(guards_size=may_fake))
    if any(log.too_big == "perhaps" for log in trial.logs):
        if reason := _too_large(trials, plan):
            return reason
        trial = _where_it_runs(trials, plan)
    if any(log.too_big == "meta" for log in trial.logs):
        return "The model's parameters are on the meta device."
    if may_fake and trial.ran_out_of_memory:
        return "With DDP, the model ran out of memory here."
    if trials.agreed(_why_it_differs(trial)):
        trials.session.status("running again, with the files that it downloaded")
        return trials.run(trial.plan)
    return trial


def _why_it_differs(trial: Trial) -> str:
    """Later trials skip the preparation of data that this one did, and so would draw other random numbers."""
    return "downloads" if trial.record.protection and trial.record.protection.kept_downloads else ""


def _where_it_runs(trials: Trials, plan: Plan) -> Trial:
    trial = _on_several_ranks(trials, plan)
    if trial.failure and not trial.steps_done and trial.logs[0].claimed_gpus and not _is_ddps(trial):
        # Its path for GPUs may need more than the CPU can stand in for, and it has one without them.
        trials.session.status("running again, without claiming a GPU")
        second = _on_several_ranks(trials, plan.launched(claims_gpus=False))
        trial = second if second.steps_done or _is_ddps(second) else trial
    if diagnosis.mixes_devices(trial) and plan.launch.device == "auto" and trials.program.loop:
        on_cpu = trials.run(trial.plan.launched(device="cpu"))  # the functions may have been written for the CPU
        if not (on_cpu.failure and on_cpu.failure[1].frames == (trial.failure or on_cpu.failure)[1].frames):
            on_cpu.logs[0].notes.append("On a GPU the code mixes devices and raises, so it was run on the CPU.")
            trial = on_cpu
    if trial.failure and trial.has_skipped and not crashes.is_sure_despite_skipping(crash := trial.failure[1]):
        trials.session.status("running again, without skipping batches")
        trial = trials.run(replace(trial.plan, onward=Onward(skips_batches=False)))
        trial.unconfirmed = crash if trial.is_cut_off else None
    if trial.setup and not trial.setup.is_built_in_script and trial.complete and _has_only_zeros(trial):
        trials.session.status("running again, with gradients that are not zero")
        trial = trials.run(trial.plan.launched(offsets_gradients=True))
        trial.logs[0].notes.append("Every gradient was zero, so each rank added a small number of its own to them.")
    return trial


def _has_only_zeros(trial: Trial) -> bool:
    sketches = [sketch for log in trial.logs for step in log.steps for sketch in (step.gradients or {}).values()]
    return bool(sketches) and not any(any(sketch.values) for sketch in sketches)


def _on_several_ranks(trials: Trials, plan: Plan) -> Trial:
    program, ranks, source = trials.program, trials.resources.ranks, trials.program.source
    if trials.cluster or program.ranks:
        pass
    elif program.loop:
        trials.program = program.on_ranks(ranks, Sharing.OWN_COPIES)
    elif program.needs_torchrun:
        trials.program = program.on_ranks(ranks)
    elif source and not (source.folder or source.starts_ranks()):  # no library can start ranks from a cell
        trials.program = program.on_ranks(ranks, Sharing.UNTIL_JOINED)
    can_fork_ranks = bool(source) and not (trials.program.ranks or trials.cluster)
    trial = trials.run(plan.launched(may_ask_for_ranks=can_fork_ranks))
    if trial.logs[0].wants_ranks:  # forking them saves each trial the time that Lightning takes to import
        trials.program = program.on_ranks(trial.logs[0].wants_ranks, Sharing.UNTIL_JOINED)
        trial = trials.run(plan)
    trains_alone = any(log.alone for log in trial.logs)  # torchrun's variables may break such a script
    if _needs_ranks(trial) and (trials.program.ranks or 1) == 1 and not trials.cluster and not _starts_ranks(trials):
        trials.session.status(f"running on {ranks} ranks")
        sharing = Sharing.UNTIL_JOINED if trial.loaded else Sharing.ONE_COPY  # alone, it got as far as its model
        trials.program = program.on_ranks(ranks, sharing)
        trial = trials.run(plan)
    on_ranks = (trials.program.ranks or 1) > 1 or trials.cluster
    if on_ranks and _needs_ranks(trial) and (trial.loaded or trains_alone):
        trials.session.status(f"running on {ranks} ranks, with its models wrapped in DDP")
        trials.program = replace(trials.program, sharing=Sharing.OWN_COPIES)
        trial = trials.run(plan.launched(wraps_models=True, wraps_untrained=trial.logs[0].is_untrained))
    return trial


def _needs_ranks(trial: Trial) -> bool:
    is_cut_short = trial.stalled or trial.unobserved or trial.logs[0].deepspeed or trial.record.ending != "exited"
    return not trial.has_ranks and not is_cut_short


def _starts_ranks(trials: Trials) -> bool:
    """Two copies of such a launcher would be two jobs."""
    words = trials.program.command
    return any(word.endswith(("torchrun", "torch.distributed.run", "torch.distributed.launch")) for word in words)


def _is_ddps(trial: Trial) -> bool:
    """Whether it failed in backward or in DDP's own checks, which no device is to blame for."""
    frames = trial.failure[1].frames if trial.failure else []
    return any(frame.function in ("backward", "_check_reducer_finalized") for frame in frames)


def _too_large(trials: Trials, plan: Plan) -> str:
    """Why the model cannot be run for real, or nothing."""
    trials.session.status("weighing the model")
    size = trials.run(replace(plan, steps=0, on_shapes=True)).logs[0].size
    if size is None:
        return ""  # the memory limit still guards the real run
    ranks, cluster = trials.resources.ranks, trials.cluster
    here = cluster.local_ranks if cluster else ranks
    # Beside the weights, a rank holds their gradients, DDP's buckets, and a copy while it rebuilds them.
    each = size.total_bytes + 3 * size.trainable_bytes
    if size.card_bytes and (on_a_card := each * math.ceil(here / size.cards)) > size.card_bytes:
        needed, there, place = on_a_card, size.card_bytes, "each GPU has"
    else:
        needed = here * (_PROCESS_BYTES + (size.total_bytes if size.cards else each))
        there, place = trials.resources.memory_limit or limits().usable_bytes, "the run may use"
    reason = (
        f"On {plural(here, 'rank')} the model would need about {format_bytes(needed)} before activations "
        f"(modelled), and {place} {format_bytes(there)}."
    )
    return trials.agreed(reason if needed > _FULLEST * there else "")
