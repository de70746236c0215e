"""`watch`: tell a leak from a plateau, and name what holds the memory."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from trainkit.errors import BadInput, require_callable, require_count, require_env, require_seconds
from trainkit.job.commands import runnable_command
from trainkit.observers.heap import remedies as known_remedies
from trainkit.runner.records import Job
from trainkit.runner.relay import Relay
from trainkit.runner.run import Run
from trainkit.runner.source import Source
from trainkit.units import parse_size
from trainkit.verbs.watch import outside, pipeline


def watch(
    make_loader: Callable[[], Any] | Iterable[Any] | Source | None = None,
    step: Callable[[Any], object] | None = None,
    *,
    epochs: int | None = None,
    seconds: float | None = None,
    remedies: bool | Sequence[str] = False,
    ranks: int = 1,
    memory_limit: int | str | None = None,
    env: Mapping[str, str] | None = None,
    pid: int | None = None,
    command: Sequence[str] | str | None = None,
) -> Run:
    """Run a loader, and `step(batch)` on each batch, and report whether memory grows and what holds it.

    `make_loader` returns a DataLoader, a dataset or any iterable, or is one. It runs for `epochs`, or without them
    until the verdict is clear, and for at most `seconds`: by default 120 with `epochs` and 40 without.
    `remedies` reruns it with other DataLoader settings: True, or some of "no-workers", "persistent-on",
    "persistent-off", "spawn" and "smaller-prefetch". `ranks` is how many copies of the job will share a machine,
    and multiplies the projections.

    `pid` instead follows a running job for `seconds`, read-only. `command` starts a program, and follows it
    until it exits or `seconds` are up. These two give the curves and the verdict, but cannot name the holder.
    """
    targets = {"make_loader": make_loader, "pid": pid, "command": command}
    given = [name for name, value in targets.items() if value is not None]
    if len(given) != 1:
        raise BadInput(f"watch takes one of make_loader, pid and command, and got {' and '.join(given) or 'none'}")
    seconds = None if seconds is None else require_seconds("seconds", seconds)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    variables = require_env(env)
    options = pipeline.Options(
        epochs=None if epochs is None else require_count("epochs", epochs),
        seconds=seconds,
        remedies=known_remedies.chosen(remedies),
        ranks=require_count("ranks", ranks),
        memory_limit=limit,
        env=variables,
    )
    if make_loader is not None:
        ship = _shipment(make_loader, step)
        drive = partial(pipeline.drive, options)
        return Run(drive, verb="watch", ship=ship, preload=True, preload_modules=[pipeline.LOOP_MODULE])
    _refuse(given[0], step=step is not None, epochs=epochs, remedies=remedies, ranks=ranks != 1)
    if pid is not None:
        _refuse("pid", memory_limit=limit, env=env)
        return Run(partial(outside.attach, outside.readable_process(pid), seconds), verb="watch", warm=False)
    words = runnable_command(command, variables)
    job = Job(command=words, env=variables, timeout=seconds, memory_limit=limit, patient=True)
    relay = Relay()
    run = Run(partial(outside.start, job, relay), verb="watch", warm=False)
    run.session.echoes = relay.echoes
    return run


def _refuse(target: str, **arguments: object) -> None:
    if names := [name for name, value in arguments.items() if value]:
        raise BadInput(f"{' and '.join(names)} cannot be used with {target}, which is watched from outside")


def _shipment(make_loader: object, step: object) -> dict[str, Any] | Source:
    if isinstance(make_loader, Source):
        if step is not None:
            raise BadInput("A source defines its own step")
        make_loader.require("make_loader")
        return make_loader
    if step is not None:
        require_callable("step", step)
    is_data = hasattr(make_loader, "__iter__") or hasattr(make_loader, "__getitem__")
    if isinstance(make_loader, str | bytes | os.PathLike) or not (callable(make_loader) or is_data):
        hint = " To follow a running job, write pid=." if isinstance(make_loader, int) else ""
        raise BadInput(
            f"make_loader must be a function, a DataLoader or a dataset, not {type(make_loader).__name__}.{hint}"
        )
    return {"make_loader": make_loader, "step": step}
