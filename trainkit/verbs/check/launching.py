"""Finds out how a script has to be started to train on several ranks."""

from dataclasses import replace

from trainkit.observers.ddp.records import Plan
from trainkit.verbs.check.trial import Trial
from trainkit.verbs.check.trials import Trials


def first_trial(trials: Trials, plan: Plan) -> Trial:
    """The script as written. Its plan, and the program that `trials` is left with, are those for every later trial."""
    trial = _on_several_ranks(trials, plan)
    if trial.failure and not trial.steps_done and trial.logs[0].claimed_gpus and not _is_ddps(trial):
        # Its path for GPUs may need more than the CPU can stand in for, and it has one without them.
        trials.session.status("running again, without claiming a GPU")
        second = _on_several_ranks(trials, replace(plan, claim_gpus=False))
        trial = second if second.steps_done or _is_ddps(second) else trial
    if trial.failure and any(log.fast_forwarded for log in trial.logs):
        trials.session.status("running again, without skipping batches")
        trial = trials.run(replace(trial.plan, fast_forward=False))
    if trial.setup and trial.complete and _has_only_zeros(trial):
        trials.session.status("running again, with gradients that are not zero")
        trial = trials.run(replace(trial.plan, nudge=True))
        trial.logs[0].notes.append("Every gradient was zero, so each rank added a small number of its own to them.")
    return trial


def _has_only_zeros(trial: Trial) -> bool:
    sketches = [sketch for log in trial.logs for step in log.steps for sketch in (step.gradients or {}).values()]
    return bool(sketches) and not any(any(sketch.values) for sketch in sketches)


def _on_several_ranks(trials: Trials, plan: Plan) -> Trial:
    assert trials.program is not None
    program, ranks = trials.program, trials.resources.ranks
    # Lightning would start the other ranks from the script's file, which a cell does not have.
    if program.script and not program.script.folder and "lightning" in program.script.text and not trials.cluster:
        trials.program = program.on_ranks(ranks)
    trial = trials.run(plan)
    if _needs_ranks(trial) and (trials.program.ranks or 1) == 1 and not trials.cluster and not _starts_ranks(trials):
        trials.session.status(f"running on {ranks} ranks")
        trials.program = program.on_ranks(ranks)
        trial = trials.run(plan)
    on_ranks = (trials.program.ranks or 1) > 1 or trials.cluster
    if on_ranks and _needs_ranks(trial) and trial.loaded:
        trials.session.status(f"running on {ranks} ranks, with its models wrapped in DDP")
        trial = trials.run(replace(plan, wrap=True))
    return trial


def _needs_ranks(trial: Trial) -> bool:
    is_cut_short = trial.stalled or trial.unobserved or trial.record.ending != "exited"
    return not trial.has_ranks and not is_cut_short


def _starts_ranks(trials: Trials) -> bool:
    """Two copies of such a launcher would be two jobs."""
    words = trials.program.command if trials.program else ()
    return any(word.endswith(("torchrun", "torch.distributed.run", "torch.distributed.launch")) for word in words)


def _is_ddps(trial: Trial) -> bool:
    """Whether it failed in backward or in DDP's own checks, which no device is to blame for."""
    frames = trial.failure[1].frames if trial.failure else []
    return any(frame.function in ("backward", "_check_reducer_finalized") for frame in frames)
