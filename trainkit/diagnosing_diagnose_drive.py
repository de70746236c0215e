"""Chooses the verbs that apply to a job, and runs them one after another."""

from collections.abc import Callable
from functools import partial

from trainkit.diagnosing_diagnose_reporting import QUESTIONS, combine
from trainkit.errors import BadInput
from trainkit.gpu_memory.fit.tool import fit
from trainkit.gradients.tool import check
from trainkit.host_memory.tool import watch
from trainkit.report import Report
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.session import Session
from trainkit.run.source import Source

Parts = dict[str, Callable[[], Run] | str]  # for each verb, how to start it or why it does not apply


def parts_for(job: Program | Source, gpu: int | str | None) -> Parts:
    parts: Parts = {"check": partial(check, job), "fit": partial(fit, job, gpu=gpu), "watch": partial(watch, job)}
    if isinstance(job, Program):
        return parts
    if job.binds("make_model") and job.binds("make_batch"):
        return parts | {"watch": "`make_model` and `make_batch` have no loop to watch. Give the whole script."}
    if job.binds("make_loader"):
        return parts | dict.fromkeys(("check", "fit"), "`make_loader` has no model. Give the whole script.")
    raise BadInput(f"{job.filename} only defines things. Give the script that trains, or its command.")


def drive(parts: Parts, session: Session) -> Report:
    ended: dict[str, Report] = {}
    left_out = {verb: part for verb, part in parts.items() if isinstance(part, str)}
    shown: Report | None = None

    def pass_on(verb: str, run: Run) -> None:
        nonlocal shown
        session.status(": ".join(filter(None, [verb, run.session.status_line])))
        if (so_far := run.session.partial) is not shown and so_far and so_far.findings:
            session.publish(combine(ended | {verb: (shown := so_far)}, left_out, verb))

    for verb in QUESTIONS:
        if isinstance(start := parts[verb], str) or session.stopping.is_set():
            continue
        run = start()
        session.history = run.session.history
        session.publish(combine(ended, left_out, verb))
        ended[verb] = run.wait_within(session, partial(pass_on, verb, run))
        session.failed |= run.state == "failed"
    return combine(ended, left_out)
