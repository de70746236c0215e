"""`diagnose`: run `check`, `fit` and `watch` on one job. It has no diagnosis of its own.

Joins the reports of `check`, `fit` and `watch`.
Chooses the verbs that apply to a job, and runs them one after another.
"""

import ast
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from trainkit.errors import BadInput
from trainkit.exhibits import Listing, Note, Table, Tone
from trainkit.gpu_memory.fit.tool import fit
from trainkit.gpu_memory.gpus import parse_gpu
from trainkit.gradients.tool import check
from trainkit.host_memory.tool import watch
from trainkit.report import Finding, Report
from trainkit.run.commands import runnable_command
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.session import Session
from trainkit.run.source import Source

# In order of harm: a job that trains wrongly, one that cannot start, and one that dies later.
QUESTIONS = {"check": "Right under DDP?", "fit": "Fits on the GPU?", "watch": "RAM steady?"}
_WORST_FIRST = ("faulty", "inconclusive", "healthy")
_CRASHED = "crashed"  # "faulty" beside "Fits on the GPU?" would say that it does not fit
_TONES: dict[str, Tone] = {"faulty": "bad", _CRASHED: "bad", "inconclusive": "warn", "healthy": "good"}


def combine(reports: Mapping[str, Report], left_out: Mapping[str, str], running: str | None = None) -> Report:
    """`left_out` says why a verb does not apply. Any other verb without a report has yet to run, or was stopped."""
    ranked = sorted(
        reports.values(), key=lambda each: (_WORST_FIRST.index(each.verdict), [*QUESTIONS].index(each.verb))
    )
    is_whole = running is None and {*reports, *left_out} == {*QUESTIONS}
    worst = ranked[0].verdict if ranked else "inconclusive"
    rows = [_row(verb, reports.get(verb), left_out.get(verb), running) for verb in QUESTIONS]
    summary = " ".join(f"`{verb}`: {word}." for verb, (_, word, _) in zip(QUESTIONS, rows, strict=True))
    joined = Report("diagnose", worst if is_whole or worst == "faulty" else "inconclusive", summary)
    joined.basis = ranked[0].basis if ranked and not _has_crashed(ranked[0]) else "measured"
    tones = [_TONES.get(word, "quiet") for _, word, _ in rows]
    joined.exhibits = [Table("", ["Question", "Verdict", "Answer"], rows, None, tones)]
    for report in ranked:
        _add(report, joined)
    return joined


def _row(verb: str, report: Report | None, reason: str | None, running: str | None) -> list[str]:
    question = f"`{verb}`: {QUESTIONS[verb]}"
    if verb == running:
        return [question, "running", ""]
    if report is None:
        return [question, "waiting" if running and not reason else "not run", reason or ("" if running else "Stopped.")]
    if _has_crashed(report):
        return [question, _CRASHED, f"No answer. {report.findings[0].headline}"]
    answer = report.summary or " ".join(finding.headline for finding in report.findings[:1])
    return [question, report.verdict, f"{answer} ({report.basis})"]


def _has_crashed(report: Report) -> bool:
    return any(finding.id == "user-error" for finding in report.findings[:1])


def _add(report: Report, joined: Report) -> None:
    """A failure or an output that several verbs met is told once, by the first."""
    told = {_cause(finding) for finding in joined.findings}
    findings = [finding for finding in report.findings if _cause(finding) not in told]
    shown = [*joined.exhibits, *(each for finding in joined.findings for each in finding.exhibits)]
    printed = {each.text for each in shown if isinstance(each, Listing)}
    evidence = [each for each in report.exhibits if not (isinstance(each, Listing) and each.text in printed)]
    evidence = [each for each in evidence if not (isinstance(each, Note) and each in shown)]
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
