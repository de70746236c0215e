"""`fit`: account for a training job's GPU memory, and say whether it fits on a card."""

import random
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit.allocator.cards import ASSUMED_CONTEXT, parse_gpu
from trainkit.allocator.settings import parse_conf
from trainkit.errors import BadInput, require_callable, require_choice, require_count, require_dtype, require_seconds
from trainkit.runner.handover import functions_in, program_in
from trainkit.runner.run import Run
from trainkit.runner.scripts import Program, is_script
from trainkit.runner.source import Source
from trainkit.units import format_bytes, parse_size
from trainkit.verbs.fit.drive import Effort, drive_functions, drive_script
from trainkit.verbs.fit.records import SHARDINGS, Settings

MOST_STEPS, MOST_CARDS = 500, 4096
_READS_ITS_RANK = re.compile(r"environ\[.(LOCAL_)?RANK.\]")  # os.environ["LOCAL_RANK"]


def fit(
    make_model: Any = None,
    make_batch: Any = None,
    step: Callable[[Any, Any], Any] | None = None,
    *,
    command: Sequence[str] | str | None = None,
    gpu: int | str | None = None,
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

    `gpu` is a card's name, such as "T4", or a size. The job is a `command`, a `Source`, or three functions.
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
    program = _program(make_model, make_batch, step, command, require_count("cards", cards, most=MOST_CARDS))
    loop = {"autocast": autocast, "weights": weights, "checkpoint": checkpoint, "ddp": ddp, "shard": shard}
    loop |= {"optimizer": optimizer != "AdamW", "accumulate": accumulate != 1}
    given = [name for name, value in loop.items() if value]
    if program and given:
        raise BadInput(f"A script is traced as it is written, so set {' and '.join(given)} in the script itself")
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
            raise BadInput(f"shard={shard!r} divides among cards: give their number, as in cards=4")
    card = None if gpu is None else parse_gpu(gpu)
    if context is None:
        context = card.context if card else ASSUMED_CONTEXT
    is_source = isinstance(make_model, Source)
    settings = Settings(
        steps=require_count("steps", steps, most=MOST_STEPS),
        autocast=None if autocast is None else require_dtype("autocast", autocast),
        weights=None if weights is None else require_dtype("weights", weights),
        optimizer=optimizer if is_source or isinstance(optimizer, str) else None,
        checkpoint=bool(checkpoint),
        ddp=dict(ddp) if isinstance(ddp, Mapping) else {} if ddp or (cards > 1 and shard != "full") else None,
        cards=cards,
        shard=shard,
        accumulate=require_count("accumulate", accumulate),
        batch_size=None if batch_size is None else require_count("batch_size", batch_size),
        batch_dim=require_count("batch_dim", batch_dim, least=0),
        conf=conf,
        capacity=card.memory if card else None,
        chip=card.chip if card else None,
        context=0 if context == 0 else parse_size(context, "context"),
        switched_off=_switched_off(),
        from_source=tuple(name for name, value in (("AUTOCAST", autocast), ("DDP", ddp)) if value is None),
    )
    if settings.capacity is not None and settings.capacity <= settings.context:
        raise BadInput(
            f"gpu={gpu!r} is {format_bytes(settings.capacity)}, no more than the {format_bytes(settings.context)} "
            'that the CUDA context takes. Give a size such as "24GiB".'
        )
    effort = Effort(bool(measure), bool(search), None if timeout is None else require_seconds("timeout", timeout))
    if program:
        return _run_script(program, settings, effort, allow_network)
    ship = functions_in("fit", make_model, make_batch, step, optimizer=optimizer, random_state=random.getstate())
    as_script = None
    if is_source and is_script(make_model) and not given:
        as_script = partial(_run_script, _script(make_model, cards), settings, effort, allow_network)
    work = partial(drive_functions, settings, effort, as_script)
    modules = ["trainkit.verbs.fit.in_job.predicting"]
    return Run(work, verb="fit", ship=ship, preload=True, preload_modules=modules, allow_network=allow_network)


def _run_script(program: Program, settings: Settings, effort: Effort, allow_network: bool) -> Run:
    work = partial(drive_script, program, replace(settings, own_loop=True), effort)
    modules = ["trainkit.verbs.fit.in_job.following"]
    return Run(work, verb="fit", preload_modules=modules, allow_network=allow_network, **program.run_options)


def _program(job: Any, make_batch: Any, step: Any, command: Any, cards: int) -> Program | None:
    words = command.split() if isinstance(command, str) else command
    if isinstance(words, list | tuple) and [*words[:1]] == ["deepspeed"]:  # answered whether or not it is here
        return Program(command=("deepspeed",))
    program = program_in("fit", job, command)
    if program and not (make_batch is None and step is None):
        raise BadInput("A script has its own batches and step, so leave those arguments out")
    return _script(job, cards) if program and command is None else program


def _script(source: Source, cards: int) -> Program:
    # In a notebook without a GPU, an earlier cell has settled on the CPU.
    on_card = {name: type(to)("cuda") for name, to in source.inherited.items() if _is_cpu_device(name, to)}
    program = Program.of_source(replace(source, inherited={**source.inherited, **on_card}))
    return program.on_ranks(cards) if cards > 1 or _READS_ITS_RANK.search(source.text) else program


def _is_cpu_device(name: str, value: object) -> bool:
    return name.lower() == "device" and type(value).__name__ in ("str", "device") and str(value) == "cpu"


def _switched_off() -> tuple[str, ...]:
    """These switches belong to the caller's process, so they would not travel with its functions."""
    if (torch := sys.modules.get("torch")) is None:
        return ()
    switches = {name: getattr(torch.backends.cuda, f"{name}_enabled")() for name in ("flash_sdp", "mem_efficient_sdp")}
    return tuple(name for name, on in (switches | {"cudnn": torch.backends.cudnn.enabled}).items() if not on)
