"""Joins the reports of `check`, `fit` and `watch`."""

from collections.abc import Mapping
from dataclasses import replace

from trainkit.exhibits import Listing, Note, Table, Tone
from trainkit.report import Finding, Report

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
