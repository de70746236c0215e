"""Starts `check`'s trials. The first one finds out what it takes to run the job on several ranks here."""

import atexit
import math
import os
import pickle
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any

from trainkit.gradients.records import Changes, Plan
from trainkit.gradients.trial import PEERS_SECONDS, Trial, TrialFollower
from trainkit.inject import startup
from trainkit.inject.rendezvous import Rendezvous
from trainkit.inject.sandbox.settings import Sharing
from trainkit.inject.tracing.records import torchrun_variables
from trainkit.logs import crashes
from trainkit.run.host_meter import limits
from trainkit.run.program import Program
from trainkit.run.records import Job
from trainkit.run.session import Session
from trainkit.units import MiB, format_bytes, plural

_ON_CPU: dict[str, startup.OnCpu] = {"cpu": "always", "cuda": "never", "auto": "if-needed"}
# "Expected all tensors to be on the same device", "Expected a 'cuda' device type for generator"
_MIXED_DEVICES = r"same device|device type tensor to numpy|Input type .* should be the same|Expected a .\w+. device"
_PROCESS_BYTES = 300 * MiB  # of a rank before it has built anything
_FULLEST = 0.8  # of the memory, for weights and gradients; the rest is for activations
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_WAIT = timedelta(hours=1)
_LEAVING_SECONDS = 30


@dataclass
class Trials:
    session: Session
    program: Program  # `first` sets its ranks
    ranks: int
    timeout: float | None = None
    memory_limit: int | None = None
    cluster: "Cluster | None" = None

    def first(self, plan: Plan, may_fake: bool) -> Trial | str:
        """Run the job as written, or return why it needs fake tensors."""
        trial = self._until_it_runs(replace(plan, guards_size=may_fake))
        if any(log.too_big == "perhaps" for log in trial.logs):
            if reason := self._why_too_large(plan):
                return reason
            trial = self._until_it_runs(plan)
        if any(log.too_big == "meta" for log in trial.logs):
            return "The model's parameters are on the meta device."
        if may_fake and trial.ran_out_of_memory:
            return "With DDP, the model ran out of memory here."
        # Later trials skip the preparation of data that this one did, and so would draw other random numbers.
        if self._agreed(bool(trial.record.protection and trial.record.protection.kept_downloads)):
            return self.run(trial.plan, "running again, with the files that it downloaded")
        return trial

    def _until_it_runs(self, plan: Plan) -> Trial:
        """Run the job again wherever its result may come from the way that trainkit ran it."""
        trial = self._on_several_ranks(plan)
        if trial.crash and not trial.steps_done and trial.logs[0].claimed_gpus and not _failed_in_backward(trial):
            # Its path for GPUs may need more than the CPU can stand in for, and it has one without them.
            self.session.status("running again, without claiming a GPU")
            second = self._on_several_ranks(replace(plan, claims_gpus=False))
            trial = second if second.steps_done or _failed_in_backward(second) else trial
        if trial.is_built_in and plan.device == "auto" and trial.device == "cuda" and trial.says(_MIXED_DEVICES):
            on_cpu = self.run(replace(trial.plan, device="cpu"))  # the functions may have been written for the CPU
            if not (on_cpu.crash and trial.crash and on_cpu.crash.frames == trial.crash.frames):
                on_cpu.logs[0].notes.append("On a GPU the code mixes devices and raises, so it was run on the CPU.")
                trial = on_cpu
        if (crash := trial.crash) and trial.has_skipped and not crashes.is_sure_despite_skipping(crash):
            trial = self.run(replace(trial.plan, skips_batches=False), "running again, without skipping batches")
            trial.unconfirmed = crash if trial.is_cut_off else None
        if trial.setup and not trial.is_built_in and trial.complete and _has_only_zeros(trial):
            trial = self.run(replace(trial.plan, offsets_gradients=True), "running again, with gradients other than 0")
            trial.logs[0].notes.append("Every gradient was zero, so each rank added a small number of its own to them.")
        return trial

    def _on_several_ranks(self, plan: Plan) -> Trial:
        """A job may start its own ranks, expect torchrun's variables, or know nothing of DDP."""
        given, source = self.program, self.program.source
        if self.cluster or given.ranks:
            pass
        elif given.loop:
            self.program = given.on_ranks(self.ranks, Sharing.OWN_COPIES)
        elif given.needs_torchrun:
            self.program = given.on_ranks(self.ranks)
        elif source and not (source.folder or source.starts_ranks()):  # no library can start ranks from a cell
            self.program = given.on_ranks(self.ranks, Sharing.UNTIL_JOINED)
        trial = self.run(replace(plan, may_ask_for_ranks=bool(source) and not (self.program.ranks or self.cluster)))
        if trial.logs[0].wants_ranks:  # forking them saves each trial the time that Lightning takes to import
            self.program = given.on_ranks(trial.logs[0].wants_ranks, Sharing.UNTIL_JOINED)
            trial = self.run(plan)
        trains_alone = any(log.alone for log in trial.logs)  # torchrun's variables may break such a script
        is_on_ranks = (self.program.ranks or 1) > 1 or bool(self.cluster)
        is_launcher = any(word.endswith(_LAUNCHERS) for word in given.command)  # two copies would be two jobs
        if _needs_ranks(trial) and not (is_on_ranks or is_launcher):
            sharing = Sharing.UNTIL_JOINED if trial.loaded else Sharing.ONE_COPY  # alone, it got as far as its model
            self.program, is_on_ranks = given.on_ranks(self.ranks, sharing), True
            trial = self.run(plan, f"running on {self.ranks} ranks")
        if _needs_ranks(trial) and is_on_ranks and (trial.loaded or trains_alone):
            self.program = replace(self.program, sharing=Sharing.OWN_COPIES)
            plan = replace(plan, wraps_models=True, wraps_untrained=trial.logs[0].is_untrained)
            trial = self.run(plan, f"running on {self.ranks} ranks, with its models wrapped in DDP")
        return trial

    def run(self, plan: Plan, status: str = "") -> Trial:
        if status:
            self.session.status(status)
        program = self.program.with_loop(steps=plan.steps, accumulate=1 + plan.changes.accumulate)
        if plan.on_shapes:
            program = replace(program, ranks=None, env=torchrun_variables(self.ranks))
            return self._agreed(None if self.cluster and self.cluster.rank else self._start(program, plan))
        if self.cluster is None:
            return self._start(program, plan)
        # Each of torchrun's workers runs one rank, and then all read the same records and decide alike.
        program = replace(program, env={**program.env, **{name: os.environ[name] for name in _TORCHRUN_VARIABLES}})
        own = self._start(program, replace(plan, rendezvous=self.cluster.next_rendezvous()))
        self.cluster.all_wait(True)
        return _merge(plan, self.cluster.exchange(own))

    def _start(self, program: Program, plan: Plan) -> Trial:
        """Start the job with `plan` in each of its processes, and follow it to its end."""
        config = startup.JobConfig(
            replace(plan, changes=Changes(accumulate=plan.changes.accumulate), edits=()) if plan.edits else plan,
            edits=dict(plan.edits),
            seed=True,
            on_cpu="never" if plan.on_shapes else _ON_CPU[plan.device],
            gpus=1 if program.loop else program.ranks or self.ranks,  # the built-in script can share a GPU
            claim_gpus=plan.claims_gpus,
        )
        job = Job(
            device="cpu" if plan.on_shapes else plan.device,
            process_group=not plan.on_shapes,
            rendezvous=plan.rendezvous,
            timeout=self.timeout,
            memory_limit=self.memory_limit,
            sample_seconds=0.25,
            grace_seconds=PEERS_SECONDS,
        )
        handle = program.start(self.session, config, job)
        follower = TrialFollower(handle, plan, self.cluster.all_wait if self.cluster and plan.rendezvous else None)
        self.session.follow(handle, follower)
        return follower.trial(was_stopped=self.session.stopping.is_set(), is_built_in=bool(program.loop))

    def _why_too_large(self, plan: Plan) -> str:
        """Why the model cannot be run for real, or nothing."""
        size = self.run(replace(plan, steps=0, on_shapes=True), "weighing the model").logs[0].size
        if size is None:
            return ""  # the memory limit still guards the real run
        here = self.cluster.local_ranks if self.cluster else self.ranks
        # Beside the weights, a rank holds their gradients, DDP's buckets, and a copy while it rebuilds them.
        each = size.total_bytes + 3 * size.trainable_bytes
        if size.gpu_bytes and (on_a_gpu := each * math.ceil(here / size.gpus)) > size.gpu_bytes:
            needed, there, place = on_a_gpu, size.gpu_bytes, "each GPU has"
        else:
            needed = here * (_PROCESS_BYTES + (size.total_bytes if size.gpus else each))
            there, place = self.memory_limit or limits().usable_bytes, "the run may use"
        reason = (
            f"On {plural(here, 'rank')} the model would need about {format_bytes(needed)} before activations "
            f"(modelled), and {place} {format_bytes(there)}."
        )
        return self._agreed(reason if needed > _FULLEST * there else "")

    def _agreed(self, value: Any) -> Any:
        """The first value that is not empty among torchrun's workers, so that all make the same decision."""
        if self.cluster is None:
            return value
        self.cluster.next_rendezvous()
        return next(filter(None, self.cluster.exchange(value)), value)


def _needs_ranks(trial: Trial) -> bool:
    is_cut_short = trial.stalled or trial.unobserved or trial.logs[0].deepspeed or trial.record.ending != "exited"
    return not trial.has_ranks and not is_cut_short


def _failed_in_backward(trial: Trial) -> bool:
    """Or in DDP's own checks. No device is to blame for those."""
    frames = trial.crash.frames if trial.crash else []
    return any(frame.function in ("backward", "_check_reducer_finalized") for frame in frames)


def _has_only_zeros(trial: Trial) -> bool:
    sketches = [sketch for log in trial.logs for step in log.steps for sketch in (step.gradients or {}).values()]
    return bool(sketches) and not any(any(sketch.values) for sketch in sketches)


def _merge(plan: Plan, parts: list[Trial]) -> Trial:
    """One trial from those of torchrun's workers, which have one rank each."""
    ranks = [replace(part.record.ranks[0], rank=rank) for rank, part in enumerate(parts)]
    telling = next((part for part in parts if part.record.ending not in ("exited", "stopped")), parts[0])
    trial = replace(telling, plan=plan, logs=[part.logs[0] for part in parts])
    trial.record = replace(telling.record, ranks=ranks)
    trial.stalled = any(part.stalled for part in parts) and not (trial.crash or any(log.done for log in trial.logs))
    trial.is_cut_off = any(part.is_cut_off for part in parts)
    trial.unobserved = next((part.unobserved for part in parts if part.unobserved), "")
    return trial


def torchrun_ranks() -> int | None:
    """How many ranks torchrun has started, if this process is one of several."""
    if "TORCHELASTIC_RUN_ID" in os.environ and all(name in os.environ for name in _TORCHRUN_VARIABLES):
        ranks = int(os.environ["WORLD_SIZE"])
        return ranks if ranks > 1 else None
    return None


class Cluster:
    """Under torchrun, each worker runs one rank of every trial. The workers share records through torchrun's store."""

    def __init__(self) -> None:
        # The store must outlive each trial, so this process holds it. No user code runs here, and nothing forks.
        from torch.distributed import rendezvous

        self._store, self.rank, self.ranks = next(rendezvous("env://"))
        self._root = f"trainkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        self._round, self._waits = 0, False
        atexit.register(self._leave_together)

    def next_rendezvous(self) -> Rendezvous:
        self._round, self._waits = self._round + 1, False
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        local = int(os.environ["LOCAL_RANK"]), self.local_ranks
        return Rendezvous(host, port, self._key("group"), self.rank, self.ranks, *local)

    def all_wait(self, own_rank_waits: bool) -> bool:
        """Whether no worker's rank can go on. One that has ended counts as waiting."""
        change, self._waits = int(own_rank_waits) - self._waits, own_rank_waits
        return self._store.add(self._key("waiting"), change) >= self.ranks

    def exchange(self, value: Any) -> list[Any]:
        """Every worker's value for the current rendezvous, in order of rank."""
        data = pickle.dumps(value)
        pieces = [data[start : start + 2**22] for start in range(0, len(data), 2**22)]  # the store caps a value at 8 MB
        for index, piece in enumerate(pieces):
            self._store.set(self._key(f"record/{self.rank}/{index}"), piece)
        self._store.set(self._key(f"pieces/{self.rank}"), str(len(pieces)))
        self._store.wait([self._key(f"pieces/{rank}") for rank in range(self.ranks)], _WAIT)
        return [self._read(rank) for rank in range(self.ranks)]

    def _read(self, rank: int) -> Any:
        count = int(self._store.get(self._key(f"pieces/{rank}")))
        return pickle.loads(b"".join(self._store.get(self._key(f"record/{rank}/{index}")) for index in range(count)))

    def _key(self, name: str) -> str:
        return f"{self._root}/{self._round}/{name}"

    def _leave_together(self) -> None:
        """torchrun ends every worker when one exits with a failure, so none exits until the report is written."""
        with suppress(RuntimeError, OSError, ValueError):  # the store's host may be the first to go
            sys.stdout.flush()
            self._store.add(f"{self._root}/leaving", 1)
            deadline = time.monotonic() + _LEAVING_SECONDS
            while self._store.add(f"{self._root}/leaving", 0) < self.ranks and time.monotonic() < deadline:
                time.sleep(0.02)


@cache
def own_cluster() -> Cluster:
    return Cluster()
