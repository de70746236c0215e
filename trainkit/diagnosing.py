"""`diagnose`: run `check`, `fit` and `watch` on one job. It has no diagnosis of its own."""

import ast
import os
from collections.abc import Sequence
from functools import partial

from trainkit.diagnosing_diagnose_drive import drive, parts_for
from trainkit.errors import BadInput
from trainkit.gpu_memory.gpus import parse_gpu
from trainkit.run.commands import runnable_command
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.source import Source

_FUNCTIONS = ("make_model", "make_batch", "make_loader")


def diagnose(
    source_or_command: Source | Sequence[str] | str | os.PathLike[str] | None = None,
    gpu: int | str | None = None,
    *,
    command: Sequence[str] | str | None = None,
    allow_network: bool = False,
) -> Run:
    """Run `check`, `fit` and `watch` on one job, and report the most serious finding first.

    The job is a `Source`, the path of a script, or a command. A script or a command runs only for a while, in
    a temporary copy of its folder. `gpu` is the card for `fit`: a name such as "T4", or a size. `allow_network` is for
    a job that streams its data.
    """
    if (source_or_command is None) == (command is None):
        raise BadInput("diagnose takes one job: a script, or a command after --")
    if gpu is not None:
        parse_gpu(gpu)
    job = _job(command if source_or_command is None else source_or_command)
    run = Run(partial(drive, parts_for(job, gpu)), verb="diagnose", warm=False, allow_network=allow_network)
    run.source = job
    return run


def _job(given: object) -> Source | Program:
    if isinstance(given, Source):
        return _as_it_runs(given)
    if isinstance(given, str) and "\n" in given.strip():
        raise BadInput("That looks like a script's text. Pass `tk.Source(text)`, or paste it under `%%trainkit`.")
    is_path = isinstance(given, str) and given.endswith(".py") and (" " not in given or os.path.isfile(given))
    if is_path or isinstance(given, os.PathLike):
        return _as_it_runs(Source.from_file(os.path.expanduser(given)))  # type: ignore[call-overload]
    if not isinstance(given, str | list | tuple):
        raise BadInput(f"diagnose takes a script or a command, not a {type(given).__name__}. A model goes to `check`.")
    return Program.of_command(runnable_command(given, {}))


def _as_it_runs(source: Source) -> Source | Program:
    """A program that calls its own `make_model` is a script."""
    called = {ast.unparse(node.func) for node in ast.walk(ast.parse(source.text)) if isinstance(node, ast.Call)}
    offered = {name for name in _FUNCTIONS if source.binds(name)}
    if source.acts() and (offered & called or not offered & {"make_batch", "make_loader"}):
        return Program(code=source)
    return source
