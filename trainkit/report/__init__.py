"""What every verb returns: a verdict, findings with their fixes, and the evidence."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal

from trainkit.exhibits import Basis, Exhibit

Verdict = Literal["healthy", "faulty", "inconclusive"]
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


@dataclass(repr=False)
class Report:
    """The result of a verb, with the root cause first in `findings`.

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

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data. A result that JSON cannot hold appears as its repr."""
        from trainkit.report.storage import to_dict

        return to_dict(self)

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
