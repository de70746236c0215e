"""`diagnose`: run `check`, `fit` and `watch` on one job. It has no diagnosis of its own."""

import ast
import os
from collections.abc import Callable, Sequence
from functools import partial

from trainkit.allocator.cards import parse_gpu
from trainkit.errors import BadInput
from trainkit.job.commands import runnable_command
from trainkit.report import Report
from trainkit.runner.run import Run
from trainkit.runner.scripts import Program, Script, is_script
from trainkit.runner.session import Session
from trainkit.runner.source import Source
from trainkit.verbs.check.verb import check
from trainkit.verbs.diagnose.report import QUESTIONS, combine
from trainkit.verbs.fit.verb import fit
from trainkit.verbs.watch.running import Target
from trainkit.verbs.watch.verb import watch, watch_trial

_POLL_SECONDS = 0.2
_FUNCTIONS = ("make_model", "make_batch", "make_loader")

Parts = dict[str, Callable[[], Run] | str]  # for each verb, how to start it or why it does not apply


def diagnose(
    source_or_command: Source | Sequence[str] | str | os.PathLike[str] | None = None,
    gpu: int | str | None = None,
    *,
    command: Sequence[str] | str | None = None,
) -> Run:
    """Run `check`, `fit` and `watch` on one job, and report the most serious finding first.

    The job is a `Source`, the path of a script, or a command. A script or a command runs only for a while, under
    the file guard. `gpu` is the card for `fit`: a name such as "T4", or a size.
    """
    if (source_or_command is None) == (command is None):
        raise BadInput("diagnose takes one job: a script, or a command after --")
    if gpu is not None:
        parse_gpu(gpu)
    job = _job(command if source_or_command is None else source_or_command)
    run = Run(partial(_drive, _parts(job, gpu)), verb="diagnose", warm=False)
    run.source = job
    return run


def _job(given: object) -> Source | tuple[str, ...]:
    if isinstance(given, Source):
        return _as_it_runs(given)
    if isinstance(given, str) and "\n" in given.strip():
        raise BadInput("That looks like a script's text. Pass `tk.Source(text)`, or paste it under `%%trainkit`.")
    is_path = isinstance(given, str) and given.endswith(".py") and (" " not in given or os.path.isfile(given))
    if is_path or isinstance(given, os.PathLike):
        return _as_it_runs(Source.from_file(os.path.expanduser(given)))  # type: ignore[call-overload]
    if not isinstance(given, str | list | tuple):
        raise BadInput(f"diagnose takes a script or a command, not a {type(given).__name__}. A model goes to `check`.")
    return runnable_command(given, {})


def _as_it_runs(source: Source) -> Source:
    """A program that calls its own `make_model` is a script. As a module, its loop would run without the guard."""
    called = {ast.unparse(node.func) for node in ast.walk(ast.parse(source.text)) if isinstance(node, ast.Call)}
    offered = {name for name in _FUNCTIONS if source.binds(name)}
    if is_script(source) and (offered & called or not offered & {"make_batch", "make_loader"}):
        return Script(source.text, source.filename, source.inherited)
    return source


def _parts(job: Source | tuple[str, ...], gpu: int | str | None) -> Parts:
    if not isinstance(job, Source):
        watching = partial(watch_trial, Program.of_command(job), Target(prove=True))
        return {"check": partial(check, command=job), "fit": partial(fit, command=job, gpu=gpu), "watch": watching}
    parts: Parts = {"check": partial(check, job), "fit": partial(fit, job, gpu=gpu), "watch": partial(watch, job)}
    if isinstance(job, Script):
        return parts
    if job.binds("make_model") and job.binds("make_batch"):
        return parts | {"watch": "`make_model` and `make_batch` have no loop to watch. Give the whole script."}
    if job.binds("make_loader"):
        return parts | dict.fromkeys(("check", "fit"), "`make_loader` has no model. Give the whole script.")
    raise BadInput(f"{job.filename} only defines things. Give the script that trains, or its command.")


def _drive(parts: Parts, session: Session) -> Report:
    ended: dict[str, Report] = {}
    left_out = {verb: part for verb, part in parts.items() if isinstance(part, str)}
    for verb in QUESTIONS:
        if isinstance(start := parts[verb], str) or session.stopping.is_set():
            continue
        run, shown = start(), None
        session.history = run.session.history
        session.publish(combine(ended, left_out, verb))
        while not (run.done.wait(_POLL_SECONDS) or session.stopping.is_set()):
            session.shown = run.session.shown
            session.status(": ".join(filter(None, [verb, run.session.status_line])))
            if (so_far := run.session.partial) is not shown and so_far and so_far.findings:
                session.publish(combine(ended | {verb: (shown := so_far)}, left_out, verb))
        ended[verb] = run.wait_within(session)
        session.failed |= run.state == "failed"
    return combine(ended, left_out)
