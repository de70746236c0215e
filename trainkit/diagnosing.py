"""`diagnose`: runs `check`, `fit` and `watch` on one job, and joins their reports."""

import ast
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit import alone
from trainkit.errors import BadInput, require_count, require_seconds
from trainkit.exhibits import Listing, Note
from trainkit.gpu_memory.fit.tool import fit
from trainkit.gpu_memory.gpus import parse_gpu
from trainkit.gradients.report import TENSORS_ON_THE_CPU
from trainkit.gradients.tool import MOST_STEPS, check
from trainkit.host_memory.tool import watch
from trainkit.inject.loop.options import ModelAlone, TrainingOptions
from trainkit.logs.crashes import RUNS
from trainkit.logs.missing import MISSING
from trainkit.report import Finding, Question, Report
from trainkit.run.commands import runnable_command
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.session import Session
from trainkit.run.source import Source
from trainkit.units import parse_size, plural

# In order of harm: a job that trains wrongly, one that cannot start, and one that dies later.
TOPICS = {"check": "Gradients", "fit": "GPU memory", "watch": "Host memory"}
_WORST_FIRST = ("faulty", "inconclusive", "healthy")
Starters = dict[str, Callable[[Any], Run]]  # for each tool that applies, how to start it on a job


def diagnose(
    source_or_command: Any = None,
    gpu: int | str | None = None,
    *,
    command: Sequence[str] | str | None = None,
    batch: Any = None,
    input_shape: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    search: bool = True,
    timeout: float | None = 600,
    memory_limit: int | str | None = None,
    allow_network: bool = False,
) -> Run:
    """Run `check`, `fit` and `watch` on one job, and report the most serious finding first.

    The job is a model or its class, a `Source`, the path of a script or a notebook, or a command. It runs for a short
    time, in a temporary copy of its folder. A model gets `batch`, or else a made-up input of `input_shape`.
    `gpu` is a name such as "T4", or a size. The other options are those of `check` and `fit`.
    """
    if (source_or_command is None) == (command is None):
        raise BadInput("diagnose takes one job: a model, a script, or a command after --")
    for value, require in (
        (gpu, parse_gpu),
        (steps, partial(require_count, "steps", least=2, most=MOST_STEPS)),
        (batch_size, partial(require_count, "batch_size")),
        (timeout, partial(require_seconds, "timeout")),
        (memory_limit, lambda size: parse_size(size, "memory_limit")),
    ):
        if value is not None:
            require(value)
    job = _job(command if source_or_command is None else source_or_command, batch)
    if input_shape or isinstance(job, Program):
        job = alone.with_input_shape(job if isinstance(job, Program) else Program(), input_shape)
    common: dict[str, Any] = {"timeout": timeout} | ({"steps": steps} if steps else {})
    batches = () if batch is None else (batch,)
    starters: Starters = {
        "check": lambda job: check(job, *batches, memory_limit=memory_limit, **common),
        "fit": lambda job: fit(job, *batches, gpu=gpu, batch_size=batch_size, search=search, **common),
        "watch": lambda job: watch(job, memory_limit=memory_limit),
    }
    if isinstance(job, Source) and not job.binds("make_batch"):
        starters = {"watch": starters["watch"]}
    elif not isinstance(job, Program) or job.alone:
        del starters["watch"]
    run = Run(partial(_drive, job, starters), verb="diagnose", warm=False, allow_network=allow_network)
    run.source = job
    if isinstance(job, Program) and job.alone:
        run.again = partial(diagnose, job, gpu=gpu, batch_size=batch_size, search=search, **common)
    return run


def _job(given: Any, batch: Any) -> Any:
    """A `Program`, or what `check` and `fit` take beside their own functions or batch."""
    if callable(given):
        return (
            given
            if batch is not None
            else Program.of("diagnose", given, None, TrainingOptions(), make_batch=None, step=None)
        )
    if batch is not None:
        raise BadInput("`batch` goes with a model. A script or a command has batches of its own.")
    if isinstance(given, Program):
        return given
    if isinstance(given, str) and "\n" in given.strip():
        raise BadInput("That looks like a script's text. Pass `tk.Source(text)`, or paste it under `%%trainkit`.")
    is_path = (
        isinstance(given, str) and given.endswith((".py", ".ipynb")) and (" " not in given or os.path.isfile(given))
    )
    if is_path or isinstance(given, os.PathLike):
        given = Source.from_file(os.path.expanduser(given))
    if isinstance(given, str | list | tuple):
        return Program.of_command(runnable_command(given, {}))
    if not isinstance(given, Source):
        raise BadInput(f"diagnose takes a model, a script or a command, not a {type(given).__name__}")
    if given.is_model_alone():
        return Program(code=given, loop=TrainingOptions(alone=ModelAlone()))
    called = {ast.unparse(node.func) for node in ast.walk(ast.parse(given.text)) if isinstance(node, ast.Call)}
    offered = {name for name in ("make_model", "make_batch", "make_loader") if given.binds(name)}
    is_script = given.acts() and (offered & called or not offered & {"make_batch", "make_loader"})
    return Program(code=given) if is_script else given


def _drive(job: Any, starters: Starters, session: Session) -> Report:
    """Each tool gives its first answer. Only then does each try its fixes, or search for the largest batch."""
    session.takes_turns = True
    runs: dict[str, Run] = {}
    reports: dict[str, Report] = {}
    open_questions = dict.fromkeys(starters, "waiting")

    def follow(tool: str) -> None:
        run, shown = runs[tool], reports.get(tool)

        def pass_on() -> None:
            nonlocal shown
            session.status(": ".join(filter(None, [tool, run.session.status_line])))
            if (so_far := run.session.partial) is not shown and so_far and so_far.findings:
                session.publish(combine(reports | {tool: (shown := so_far)}, open_questions))

        session.history = run.session.history
        session.publish(combine(reports, open_questions | {tool: "running"}))
        reports[tool] = run.wait_within(session, pass_on)

    try:
        for tool, start in starters.items():
            if session.stopping.is_set():
                open_questions[tool] = "stopped"
            elif reason := _why_it_cannot_run(tool, reports.get("check"), session):
                open_questions[tool] = reason
            else:
                runs[tool] = start(job)
                follow(tool)
                if (chosen := runs[tool].session.chosen) and isinstance(job, Program):
                    session.chosen, job = chosen, (alone.model_of_script(job, reports[tool]) or job)
                    job = job.with_loop(alone=replace(job.alone, chosen=chosen))
        for tool, run in runs.items():
            run.session.may_refine.set()
            follow(tool)
    finally:
        for run in runs.values():
            run.stop() if run.state == "running" else None
    session.failed = any(run.state == "failed" for run in runs.values())
    return combine(reports, open_questions)


def _why_it_cannot_run(tool: str, checked: Report | None, session: Session) -> str:
    """Going by what `check` saw of the job as it is written."""
    stop = checked and checked.facts.get("stopped_in_step")
    if checked is None or (tool == "fit" and session.chosen):
        return ""
    if session.chosen or checked.facts.get("failed_to_load") or not checked.facts:
        is_traceable = tool == "fit" and any(finding.id == "needs-gpu" for finding in checked.findings)
        return "" if is_traceable else "the job did not start"
    return f"the job crashed in step {stop}" if tool == "watch" and stop and stop <= checked.facts["steps"] + 1 else ""


def combine(reports: Mapping[str, Report], open_questions: Mapping[str, str]) -> Report:
    """`open_questions` says, for each tool that applies and has no report, why it has none."""
    ranked = sorted(reports.values(), key=lambda each: (_WORST_FIRST.index(each.verdict), [*TOPICS].index(each.verb)))
    joined = Report("diagnose", "inconclusive", "", ranked[0].basis if ranked and ranked[0].findings else "measured")
    for report in ranked:
        _add(report, joined)
    questions: dict[str, Question] = {}
    for tool, topic in TOPICS.items():
        asked = reports[tool].questions if tool in reports else []
        if not asked and tool in open_questions:
            asked = [Question(topic, "not checked", "see above" if tool in reports else open_questions[tool])]
        questions |= {each.topic: each for each in asked if each.topic not in questions}
    if "fit" in reports and reports["fit"].verdict == "healthy":  # its trace has checked the devices
        questions = {
            topic: replace(each, left_out=[part for part in each.left_out if part != TENSORS_ON_THE_CPU])
            for topic, each in questions.items()
        }
    joined = joined.answering(sorted(questions.values(), key=lambda question: question.topic != RUNS))
    joined.summary = _summary(joined, reports.get("check"))
    return joined


def _summary(joined: Report, checked: Report | None) -> str:
    failed, unchecked = (
        sum(each.answer == answer for each in joined.questions) for answer in ("failed", "not checked")
    )
    summary = f"{failed} of {plural(len(joined.questions), 'check')} failed." if failed else "No problem was found."
    if not failed and unchecked:
        summary = (
            f"{joined.findings[0].headline}." if joined.findings else f"{summary[:-1]}, but not everything was checked."
        )
    if checked and "made_up" in checked.facts:
        is_missing_first = any(finding.id == MISSING for finding in joined.findings[:1])
        return checked.facts["made_up"] if is_missing_first else f"{summary} {checked.facts['made_up']}"
    return summary


def _add(report: Report, joined: Report) -> None:
    """A failure or an output that several tools met is told once, by the first."""
    told = {_cause(finding) for finding in joined.findings}
    findings = [finding for finding in report.findings if _cause(finding) not in told]
    shown = [*joined.exhibits, *(each for finding in joined.findings for each in finding.exhibits)]
    printed = {each.text for each in shown if isinstance(each, Listing | Note)}
    evidence = [each for each in report.exhibits if not (isinstance(each, Listing | Note) and each.text in printed)]
    if findings and report.verdict != "healthy":
        findings[0], evidence = replace(findings[0], exhibits=[*findings[0].exhibits, *evidence]), []
    joined.findings += findings
    joined.exhibits += evidence
    joined.environment |= report.environment
    whole = ("verdict", "summary", "basis", "facts", "basis_of", "unknown")
    joined.facts[report.verb] = {key: getattr(report, key) for key in whole}
    joined.basis_of[report.verb] = report.basis
    for key in (key for finding in findings for key in finding.facts):
        if (basis := report.basis_of.get(key, report.basis)) != joined.basis:
            joined.basis_of[key] = basis


def _cause(finding: Finding) -> tuple[str, object]:
    """`user-error` covers any exception, so those are told apart by their type."""
    return finding.id, finding.facts.get("exception") if finding.id == "user-error" else None
