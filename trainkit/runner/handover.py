"""The job as a verb is handed it: a command, a script, or three functions."""

import inspect
from collections.abc import Sequence
from typing import Any

from trainkit.errors import BadInput, require_callable
from trainkit.job.commands import runnable_command
from trainkit.runner.scripts import Program, is_script
from trainkit.runner.source import Source


def program_in(verb: str, job: Any, command: Sequence[str] | str | None) -> Program | None:
    """None if the job is three functions."""
    if (job is None) == (command is None):
        raise BadInput(f"{verb} takes one job: a script, a command after --, or make_model and make_batch")
    if command is not None:
        return Program.of_command(runnable_command(command, {}))
    return Program.of_source(job) if isinstance(job, Source) and is_script(job, "make_model", "make_batch") else None


def functions_in(verb: str, make_model: Any, make_batch: Any, step: Any, **extras: Any) -> dict[str, Any] | Source:
    """What to ship. `extras` go with functions that are passed one by one."""
    if isinstance(make_model, Source):
        if not (make_batch is None and step is None):
            raise BadInput("A file or cell defines make_batch and step itself, so they cannot also be passed")
        make_model.require("make_model", "make_batch")
        return make_model
    if not callable(make_model):
        raise BadInput(f"make_model must be a module or a function that returns one, not {type(make_model).__name__}")
    if make_batch is None:
        raise BadInput(f"{verb} needs make_batch: a batch, or a function that returns one")
    if step is not None:
        require_callable("step", step)
    _require_signature(verb, "make_model", make_model)
    _require_signature(verb, "make_batch", make_batch)
    _require_signature(verb, "step", step, "model", "batch")
    return {"make_model": make_model, "make_batch": make_batch, "step": step, **extras}


def _require_signature(verb: str, name: str, function: Any, *arguments: str) -> None:
    if inspect.isfunction(function) or inspect.isclass(function):
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise BadInput(f"{verb} calls {name}({', '.join(arguments)}), which does not fit: {error}") from None
        except ValueError:  # some builtins have no signature
            return
