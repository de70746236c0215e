"""Chooses the verbs that apply to a job, and runs them one after another."""

from collections.abc import Callable
from functools import partial

from trainkit.errors import BadInput
from trainkit.report import Report
from trainkit.runner.run import Run
from trainkit.runner.scripts import Program, Script
from trainkit.runner.session import Session
from trainkit.runner.source import Source
from trainkit.verbs.check.verb import check
from trainkit.verbs.diagnose.reporting import QUESTIONS, combine
from trainkit.verbs.fit.verb import fit
from trainkit.verbs.watch.running import Target
from trainkit.verbs.watch.verb import watch, watch_trial

_POLL_SECONDS = 0.2

Parts = dict[str, Callable[[], Run] | str]  # for each verb, how to start it or why it does not apply


def parts_for(job: Source | tuple[str, ...], gpu: int | str | None) -> Parts:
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


def drive(parts: Parts, session: Session) -> Report:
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
