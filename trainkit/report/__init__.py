"""What every tool returns: a verdict, findings with their fixes, and the evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Literal

from trainkit.exhibits import Basis, Exhibit

Verdict = Literal["healthy", "faulty", "inconclusive"]
Answer = Literal["passed", "failed", "not checked"]
Outcome = Literal["works", "fails", "wrong-gradients", "untested"]


@dataclass
class Location:
    """A line of the user's code. `note` says what happens there, or names the module path."""

    file: str
    line: int
    code: str = ""
    note: str = ""


@dataclass
class Fix:
    """A remedy. `outcome` is `works` only if it was run and seen to work."""

    id: str
    outcome: Outcome = "untested"
    summary: str = ""  # what to do, in a sentence
    detail: str = ""  # what was seen when it ran, and what it costs
    edit: str = ""  # code to paste; lines that start with "- " and "+ " are shown as a diff
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class Finding:
    """One cause. `id` leads to its catalog entry, and `names` holds what to blame, the likeliest first."""

    id: str
    headline: str
    detail: str = ""  # the reasoning for this case; the general explanation is in the catalog
    names: list[str] = field(default_factory=list)
    locations: list[Location] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    fixes: list[Fix] = field(default_factory=list)  # the recommended one first
    exhibits: list[Exhibit] = field(default_factory=list)


@dataclass
class Question:
    """One thing that a tool tried to check. `detail` says what the check covered, or why there was none."""

    topic: str
    answer: Answer
    detail: str = ""
    left_out: list[str] = field(default_factory=list)  # parts of the job that a passed check says nothing about


def verdict_of(questions: Sequence[Question]) -> Verdict:
    answers = {question.answer for question in questions}
    return "faulty" if "failed" in answers else "healthy" if answers == {"passed"} else "inconclusive"


@dataclass(repr=False)
class Report:
    """The result of a tool, with the root cause first in `findings`.

    Figures in `facts`, the findings' included, have the report's `basis` unless `basis_of` lists their key.
    A fact that could not be established is None, and `unknown` gives the reason under the same key.
    """

    verb: str
    verdict: Verdict
    summary: str
    basis: Basis = "measured"
    findings: list[Finding] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    basis_of: dict[str, Basis] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)
    exhibits: list[Exhibit] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # versions and hardware of the run
    questions: list[Question] = field(default_factory=list)

    def answering(self, questions: Sequence[Question]) -> "Report":
        """This report with its table of questions, and with the verdict that follows from them."""
        return replace(self, questions=list(questions), verdict=verdict_of(questions))

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data. A result that JSON cannot hold appears as its repr."""
        from trainkit.report.storage import to_dict

        return {key: value for key, value in to_dict(self).items() if value or key != "questions"}

    def save(self, path: str | PathLike[str]) -> None:
        """Write `.json` (which `load` reopens), a self-contained `.html` page, or `.md` for a bug report."""
        from trainkit.report.storage import save

        save(self, path)

    def __repr__(self) -> str:
        from trainkit.views.text import render

        return render(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        from trainkit.views.html import bundle

        return bundle(self)
