"""`fit`: account for a training job's GPU memory, and say whether it fits on a GPU."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit import alone
from trainkit.errors import BadInput, require_callable, require_choice, require_count, require_dtype, require_seconds
from trainkit.gpu_memory.fit.records import Settings
from trainkit.gpu_memory.fit.trials import FitRuns
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT, parse_gpu
from trainkit.gpu_memory.settings import parse_conf
from trainkit.inject.loop.options import SHARDINGS, TrainingOptions
from trainkit.report import Report
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.session import Session
from trainkit.units import format_bytes, parse_size

MOST_STEPS, MOST_CARDS = 500, 4096
_PRELOADED = [
    "trainkit.gpu_memory.fit.observe.following",
    "trainkit.inject.loop.training",
    "trainkit.inject.loop.loading",
]


def fit(
    make_model: Any = None,
    make_batch: Any = None,
    step: Callable[[Any, Any], Any] | None = None,
    *,
    command: Sequence[str] | str | None = None,
    gpu: int | str | None = None,
    input_shape: Any = None,
    steps: int = 3,
    autocast: Any = None,
    optimizer: Any = "AdamW",
    conf: str = "",
    weights: Any = None,
    checkpoint: bool = False,
    ddp: bool | Mapping[str, Any] | None = None,
    cards: int = 1,
    shard: str | None = None,
    accumulate: int = 1,
    batch_size: int | None = None,
    batch_dim: int = 0,
    context: int | str | None = None,
    measure: bool = True,
    search: bool = True,
    timeout: float | None = 600,
    allow_network: bool = False,
) -> Run:
    """Account for the GPU memory of a few training steps, and find the largest batch that fits on `gpu`.

    `gpu` is a GPU's name, such as "T4", or a size. The job is a `command`, a `Source`, a model, or three functions.
    A model without a batch gets a made-up input, of `input_shape` if that is given.
    A command, or a source that is a script, is traced as it is written. Every job runs in a temporary copy of its
    folder. `allow_network` is for a job that streams its data.

    `make_model` and `make_batch` are functions without arguments, or a module and a batch. `step(model, batch)`
    returns the loss. With a CUDA device that has room, and `measure`, the steps are measured; otherwise they are
    traced on shapes alone and the figures are modelled, with `context` assumed for the CUDA context.

    `autocast` and `weights` are dtypes or their names. `optimizer` is a function of the parameters, such as
    `torch.optim.AdamW`, or a name: a class in torch.optim, "AdamW-fused" or "SGD-momentum". `checkpoint` wraps the
    model's repeated blocks. `ddp` is True or DistributedDataParallel's keywords. With several `cards`, one rank is
    traced: `shard` is "optimizer" (ZeroRedundancyOptimizer) or "full" (FSDP2). `accumulate` is the passes in a step.

    `batch_size` repeats or cuts each batch along `batch_dim`. `conf` holds PYTORCH_CUDA_ALLOC_CONF options.
    `search=False` skips the search for the largest batch and for remedies, which takes most of the time.
    """
    parse_conf(conf)
    require_count("cards", cards, most=MOST_CARDS)
    if not (ddp is None or isinstance(ddp, bool | Mapping)):
        raise BadInput(f"ddp must be True, False or a dict of DistributedDataParallel's keywords, not {ddp!r:.80}")
    if getattr(optimizer, "__module__", "").startswith("torch.optim.") and isinstance(optimizer, type):
        optimizer = optimizer.__name__
    if not isinstance(optimizer, str):
        require_callable("optimizer", optimizer)
    if cards > 1 and ddp is False and not shard:
        raise BadInput(f"cards={cards} needs `ddp` or `shard`, and both are off")
    if shard is not None:
        require_choice("shard", shard, SHARDINGS)
        if cards == 1:
            raise BadInput(f"shard={shard!r} divides among GPUs: give their number, as in cards=4")
    loop = TrainingOptions(
        optimizer=optimizer,
        autocast=None if autocast is None else require_dtype("autocast", autocast) or "off",
        weights=None if weights is None else require_dtype("weights", weights),
        checkpoint=bool(checkpoint),
        ddp={} if ddp is True else dict(ddp) if isinstance(ddp, Mapping) else ddp,
        shard=shard,
        accumulate=require_count("accumulate", accumulate),
    )
    given = [name for name, value in vars(loop).items() if value not in (getattr(TrainingOptions, name), False, "off")]
    program = Program.of("fit", make_model, command, loop, make_batch=make_batch, step=step)
    program = alone.with_input_shape(program, input_shape)
    if given and not program.loop:
        raise BadInput(f"A script is traced as it is written, so set {' and '.join(given)} in the script itself")
    if isinstance(program.code, dict) and not isinstance(optimizer, str):  # it may be a cell's own function
        program = replace(program, code=program.code | {"optimizer": optimizer}).with_loop(optimizer=None)
    program = _on_gpus(program.with_loop(switched_off=_switched_off()), cards)
    card = None if gpu is None else parse_gpu(gpu)
    if context is None:
        context = card.context if card else ASSUMED_CONTEXT
    settings = Settings(
        steps=require_count("steps", steps, most=MOST_STEPS),
        cards=cards,
        batch_size=None if batch_size is None else require_count("batch_size", batch_size),
        batch_dim=require_count("batch_dim", batch_dim, least=0),
        conf=conf,
        capacity=card.memory if card else None,
        chip=card.chip if card else None,
        context=0 if context == 0 else parse_size(context, "context"),
    )
    if settings.capacity is not None and settings.capacity <= settings.context:
        raise BadInput(
            f"gpu={gpu!r} is {format_bytes(settings.capacity)}, no more than the {format_bytes(settings.context)} "
            'that the CUDA context takes. Give a size such as "24GiB".'
        )
    seconds = None if timeout is None else require_seconds("timeout", timeout)

    def work(session: Session) -> Report:
        def trace(ready: Program) -> Report:
            loop = ready.loop if isinstance(ready.loop, TrainingOptions) else None
            return FitRuns(ready, replace(settings, loop=loop), session, seconds).work(measure, search)

        report = alone.answer(session, "fit", "GPU memory", program, trace)
        has_no_answer = report.facts.get("peak_allocated_bytes") is None and report.facts.get("fits") is None
        session.failed = bool(report.findings) and has_no_answer
        kept: dict[str, Any] = {"batch_size": batch_size, "context": context, "conf": conf, "timeout": timeout}
        again = partial(fit, gpu=gpu, search=False, measure=False, **kept)
        return alone.or_its_model(session, program, report, again)

    return Run(work, verb="fit", preload_modules=_PRELOADED, allow_network=allow_network, **program.run_options)


def _on_gpus(program: Program, gpus: int) -> Program:
    if source := program.source:  # in a notebook without a GPU, an earlier cell has chosen the CPU
        on_gpu = {name: type(to)("cuda") for name, to in source.inherited.items() if _is_cpu_device(name, to)}
        program = replace(program, code=replace(source, inherited={**source.inherited, **on_gpu}))
    starts_ranks = program.command or program.ranks
    return program.on_ranks(gpus) if program.needs_torchrun or (gpus > 1 and not starts_ranks) else program


def _is_cpu_device(name: str, value: object) -> bool:
    return name.lower() == "device" and type(value).__name__ in ("str", "device") and str(value) == "cpu"


def _switched_off() -> tuple[str, ...]:
    """These switches belong to the caller's process, so they would not travel with its functions."""
    if (torch := sys.modules.get("torch")) is None:
        return ()
    switches = {name: getattr(torch.backends.cuda, f"{name}_enabled")() for name in ("flash_sdp", "mem_efficient_sdp")}
    return tuple(name for name, on in (switches | {"cudnn": torch.backends.cudnn.enabled}).items() if not on)
