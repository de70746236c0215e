"""The public function `watch`. It checks its arguments and starts a `Run`."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit.errors import BadInput, require_choice, require_count, require_env, require_seconds
from trainkit.host_memory import starting
from trainkit.host_memory.records import LOADER_CHANGES, WatchPlan
from trainkit.host_memory.starting import Target
from trainkit.inject.loop.options import LoadingOptions
from trainkit.report import Report
from trainkit.run import gpu_probe
from trainkit.run.commands import runnable_command
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.real_job import RealJob
from trainkit.run.session import Session
from trainkit.run.source import Source
from trainkit.units import parse_size

_PRELOADED = ["trainkit.host_memory.observe.steps", "trainkit.inject.cpu", "trainkit.inject.loop.loading"]


def watch(
    make_loader: Callable[[], Any] | Iterable[Any] | Source | Program | None = None,
    step: Callable[[Any], object] | None = None,
    *,
    epochs: int | None = None,
    seconds: float | None = None,
    remedies: bool | Sequence[str] = False,
    prove: bool | None = None,
    ranks: int = 1,
    memory_limit: int | str | None = None,
    env: Mapping[str, str] | None = None,
    pid: int | None = None,
    command: Sequence[str] | str | None = None,
    allow_network: bool = False,
) -> Run:
    """Report whether a job's memory grows, which object holds it, and which edit stops the growth.

    `make_loader` is a DataLoader, a dataset or any iterable, or a function that returns one. `step(batch)` gets each
    batch. A `Source` defines these two functions, or is a whole script.

    The job runs for `epochs`, or without them until the verdict is clear. `seconds` is the time limit: by default 120
    with `epochs`, and 40 without. `ranks` is how many copies of the job will share a machine. The estimates are
    multiplied by it.

    `prove` runs the job again with the suggested edit. It is on by default, except for a `command`.
    `remedies` runs it again with other DataLoader settings. Pass True, or some of "no-workers", "persistent-on",
    "persistent-off", "spawn" and "smaller-prefetch".

    `command` is a real job, which runs as a plain child process until it exits or `seconds` have passed. The report
    also says why it failed or where it is stuck. Every other run is in a temporary copy of the job's folder. Pass
    `allow_network=True` if such a run streams its data.

    `pid` reads the memory of a job that is already running. It cannot name the object that holds the memory.
    """
    targets = {"make_loader": make_loader, "pid": pid, "command": command}
    given = [name for name, value in targets.items() if value is not None]
    if len(given) != 1:
        raise BadInput(f"watch takes one of make_loader, pid and command, and got {' and '.join(given) or 'none'}")
    seconds = None if seconds is None else require_seconds("seconds", seconds)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    variables = require_env(env)
    if prove not in (None, True, False):
        raise BadInput(f"prove must be True or False, not {prove!r:.80}")
    target = Target(
        epochs=None if epochs is None else require_count("epochs", epochs),
        seconds=seconds,
        remedies=_remedies(remedies),
        prove=command is None if prove is None else prove,
        ranks=require_count("ranks", ranks),
        memory_limit=limit,
        env=variables,
    )
    start = partial(Run, verb="watch", allow_network=allow_network)
    if make_loader is not None:
        program = Program.of("watch", make_loader, None, LoadingOptions(), step=step)
        target = replace(target, program=program.on_ranks(2) if program.needs_torchrun else program)
        return start(partial(_start, target), preload_modules=_PRELOADED, **program.run_options)
    _refuse(given[0], step=step is not None, epochs=epochs, remedies=remedies, ranks=ranks != 1)
    if pid is not None:
        _refuse("pid", memory_limit=limit, env=env, prove=prove, allow_network=allow_network)
        from trainkit.host_memory import attaching

        return Run(partial(attaching.attach, attaching.readable_process(pid), seconds), verb="watch", warm=False)
    words = runnable_command(command, variables)
    job = RealJob(words, variables, seconds, limit)
    target = replace(target, program=Program(command=words), real_job=job)
    run = start(partial(_start, target), warm=False)
    run.session.real_job = job
    return run


def _start(target: Target, session: Session) -> Report:
    ranks = target.program.ranks or 1
    obstacle = "" if target.is_real else gpu_probe.why_not_on_gpus(session, ranks, True, target.env)
    target = replace(target, on_cpu=bool(obstacle))
    session.status(shlex.join(target.command))
    with starting.start(session, target, WatchPlan(target.is_real, target.epochs)) as started:
        from trainkit.host_memory.investigation import investigate  # imported here, so that it loads during start-up

        report = investigate(target, session, started)
    return gpu_probe.with_fallback(report, obstacle)


def _remedies(remedies: object) -> list[str]:
    """The argument is a bool, one name or several names."""
    if isinstance(remedies, bool):
        return list(LOADER_CHANGES) if remedies else []
    if not isinstance(remedies, Iterable):
        raise BadInput(f"remedies must be True or a list of names, not {remedies!r:.80}")
    names = [remedies] if isinstance(remedies, str) else list(remedies)
    for name in names:
        require_choice("each of remedies", name, LOADER_CHANGES)
    return list(dict.fromkeys(names))


def _refuse(target: str, **arguments: object) -> None:
    if names := [name for name, value in arguments.items() if value]:
        raise BadInput(f"{' and '.join(names)} cannot be used with {target}, because that job runs its own loop")
