"""Finds out how a job has to be run: on how many processes, on which device, and on real tensors or fake ones."""

import math
from dataclasses import replace

from trainkit.gradients import diagnosis
from trainkit.gradients.records import Onward, Plan
from trainkit.gradients.trial import Trial
from trainkit.gradients.trials import Trials
from trainkit.inject.sandbox.settings import Sharing
from trainkit.run.host_meter import limits
from trainkit.units import MiB, format_bytes, plural

_PROCESS_BYTES = 300 * MiB  # of a rank before it has built anything
_FULLEST = 0.8  # of the memory, for weights and gradients; the rest is for activations


def first_trial(trials: Trials, plan: Plan, may_fake: bool) -> Trial | str:
    """The job as written, or why it needs fake tensors.

    Its plan, and the program that `trials` is left with, are those for every later trial.
    """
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
    if trial.failure and any(log.fast_forwarded for log in trial.logs):
        trials.session.status("running again, without skipping batches")
        trial = trials.run(replace(trial.plan, onward=Onward(skips_batches=False)))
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
    trial = trials.run(plan)
    if _needs_ranks(trial) and (trials.program.ranks or 1) == 1 and not trials.cluster and not _starts_ranks(trials):
        trials.session.status(f"running on {ranks} ranks")
        sharing = Sharing.UNTIL_JOINED if trial.loaded else Sharing.ONE_COPY  # alone, it got as far as its model
        trials.program = program.on_ranks(ranks, sharing)
        trial = trials.run(plan)
    on_ranks = (trials.program.ranks or 1) > 1 or trials.cluster
    if on_ranks and _needs_ranks(trial) and trial.loaded:
        trials.session.status(f"running on {ranks} ranks, with its models wrapped in DDP")
        trials.program = replace(trials.program, sharing=Sharing.OWN_COPIES)
        trial = trials.run(plan.launched(wraps_models=True))
    return trial


def _needs_ranks(trial: Trial) -> bool:
    is_cut_short = trial.stalled or trial.unobserved or trial.record.ending != "exited"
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
