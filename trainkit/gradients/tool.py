"""`check`: run a model on real DDP ranks, name what is wrong, and try the fixes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainkit.errors import BadInput, require_choice, require_count, require_flag, require_seconds
from trainkit.gradients import torchrun
from trainkit.gradients.records import Launch, Plan
from trainkit.gradients.report import has_failed
from trainkit.gradients.tool_check_drive import Investigation
from trainkit.gradients.trials import Resources, Trials
from trainkit.inject.loop.options import TrainingOptions
from trainkit.report import Report
from trainkit.run import gpu_probe
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.session import Session
from trainkit.units import parse_size

MOST_RANKS = 64
MOST_STEPS = 200
_PRELOADED = ["trainkit.gradients.observe.rank", "trainkit.inject.loop.loading", "trainkit.inject.cpu"]


def check(
    make_model: Any = None,
    make_batch: Any = None,
    step: Callable[[Any, Any], Any] | None = None,
    *,
    command: Sequence[str] | str | None = None,
    ddp: Mapping[str, Any] | None = None,
    ranks: int = 2,
    steps: int = 8,
    fixes: bool = True,
    fake: bool | None = None,
    device: str = "auto",
    timeout: float | None = 600,
    memory_limit: int | str | None = None,
    allow_network: bool = False,
) -> Run:
    """Compare every rank's gradients under DDP, at every step, with plain autograd's without checkpointing.

    The job is a `command`, a `Source` that holds a script, or three functions. A script or command runs as it is,
    for `steps` optimizer steps and on to the end of its epoch, in a temporary copy of its folder.

    `make_model` and `make_batch` are functions, or a module and a batch, which are copied and never changed.
    `step(model, batch)` gets the DDP wrapper, returns the loss and does not call backward; without it, a loss is
    made from the model's output. `ddp` holds DistributedDataParallel's keywords.

    `fixes=False` stops at the diagnosis. `fake=True` traces three functions on fake tensors, which by default happens
    only to a model that is too large for the machine. `timeout` is in seconds for each trial. `ranks` is ignored
    where the job starts its own, and under torchrun. `allow_network` is for a job that streams its data.
    """
    require_flag("fixes", fixes)
    require_flag("fake", False if fake is None else fake)
    require_choice("device", device, ("auto", "cpu", "cuda"))
    require_count("steps", steps, least=2, most=MOST_STEPS)
    launched = torchrun.torchrun_ranks()
    resources = Resources(
        launched or require_count("ranks", ranks, least=2, most=MOST_RANKS),
        None if timeout is None else require_seconds("timeout", timeout),
        None if memory_limit is None else parse_size(memory_limit, "memory_limit"),
    )
    if not isinstance(ddp, Mapping | None):
        raise BadInput(f"ddp must be a dict of DistributedDataParallel's keywords, not {type(ddp).__name__}")
    loop = TrainingOptions(steps, compares_gradients=True)
    program = Program.of("check", make_model, command, loop, make_batch=make_batch, step=step, ddp=ddp and dict(ddp))
    if fake and not program.loop:
        raise BadInput("Fake tensors need make_model and make_batch. Check a script with a smaller configuration.")

    def drive(session: Session) -> Report:
        picks_its_gpus = program.loop is None
        launch, obstacle = Launch(device, claims_gpus=picks_its_gpus), ""
        if device == "auto" and not (launched or fake):
            obstacle = gpu_probe.why_not_on_gpus(session, program.ranks or ranks, picks_its_gpus)
        plan = Plan(steps, replace(launch, device="cpu") if obstacle else launch)
        trials = Trials(session, resources, torchrun.cluster() if launched else None, program)
        report = Investigation(trials, plan, fixes, fake if program.loop else False).run()
        session.failed = has_failed(report)
        return gpu_probe.with_fallback(report, obstacle)

    return Run(drive, verb="check", preload_modules=_PRELOADED, allow_network=allow_network, **program.run_options)
