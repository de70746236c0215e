"""`check`: run a model on real DDP ranks, name what is wrong, and try the fixes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit.errors import BadInput, require_choice, require_count, require_flag, require_seconds
from trainkit.observers.ddp.records import Plan
from trainkit.report import Report
from trainkit.runner import gpu_probe
from trainkit.runner.handover import functions_in, program_in
from trainkit.runner.run import Run
from trainkit.runner.scripts import Program, is_script
from trainkit.runner.session import Session
from trainkit.runner.source import Source
from trainkit.units import parse_size
from trainkit.verbs.check import torchrun
from trainkit.verbs.check.drive import Investigation
from trainkit.verbs.check.reporting import has_failed
from trainkit.verbs.check.trials import RANK_MODULES, Resources, Trials

MOST_RANKS = 64
MOST_STEPS = 200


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
    plan = Plan(require_count("steps", steps, least=2, most=MOST_STEPS), device=device)
    launched = torchrun.torchrun_ranks()
    resources = Resources(
        launched or require_count("ranks", ranks, least=2, most=MOST_RANKS),
        None if timeout is None else require_seconds("timeout", timeout),
        None if memory_limit is None else parse_size(memory_limit, "memory_limit"),
    )

    def investigate(program: Program | None, session: Session) -> Report:
        trials = Trials(session, resources, torchrun.cluster() if launched else None, program)
        first, obstacle = replace(plan, script=bool(program), claim_gpus=bool(program)), ""
        if device == "auto" and not (launched or fake):
            obstacle = gpu_probe.why_not_on_gpus(session, (program and program.ranks) or ranks, bool(program))
        report = Investigation(trials, replace(first, device="cpu") if obstacle else first, fixes, fake).run()
        session.failed = has_failed(report)
        return gpu_probe.with_fallback(report, obstacle)

    start = partial(Run, verb="check", preload_modules=RANK_MODULES, allow_network=allow_network)

    def run_program(program: Program) -> Run:
        return start(partial(investigate, program), **program.run_options)

    def call_functions(session: Session) -> Report:
        report = investigate(None, session)
        if isinstance(make_model, Source) and is_script(make_model) and report.facts.get("failed_to_load"):
            # A leftover loop or `init_process_group` beside the functions makes it a script after all.
            as_script = run_program(Program.of_source(make_model)).wait_within(session)
            report = report if as_script.verdict == "inconclusive" else as_script
            session.failed = has_failed(report)
        return report

    if program := program_in("check", make_model, command):
        if not (make_batch is None and step is None and ddp is None):
            raise BadInput("A script has its own batches, step and DDP keywords, so leave those arguments out")
        if fake:
            raise BadInput("Fake tensors need make_model and make_batch. Check a script with a smaller configuration.")
        return run_program(program)
    if not isinstance(ddp, Mapping | None):
        raise BadInput(f"ddp must be a dict of DistributedDataParallel's keywords, not {type(ddp).__name__}")
    if isinstance(make_model, Source) and ddp is not None:
        raise BadInput("A file or cell defines DDP itself")
    ship = functions_in("check", make_model, make_batch, step, DDP=dict(ddp or {}))
    return start(call_functions, ship=ship, preload=True)
