"""A report with every kind of part, and the same text in every place that can hold a user's words."""

from trainkit.exhibits import Curves, Lane, Lanes, Line, Listing, Mark, Note, Span, Table
from trainkit.report import Finding, Fix, Location, Report


def full_report(text="plain"):
    exhibits = [
        Note(text, text),
        Listing(text, text, folded=True),
        Table(text, [text, "b"], [[text, "2"]], "recorded", ["bad"], text),
        Curves(text, [Line(text, [0, 1, 2], [1, None, 3 << 20])], "measured", text, marks=[Mark(1, text)]),
        Lanes(text, [Lane(text, [Span(0, 4096, text, text)])], {text: "blue"}, "modelled", caption=text),
    ]
    fixes = [Fix("non-reentrant", "works", text, text, f"- {text}\n+ {text}"), Fix("static-graph", "wrong-gradients")]
    finding = Finding("ddp-ready-twice", text, text, [text + "."], [Location(text, 3, text, text)], {"rank": 1}, fixes)
    return Report(
        "check",
        "faulty",
        text,
        findings=[finding],
        facts={"peak_bytes": None},
        unknown={"peak_bytes": text},
        exhibits=exhibits,
        results=[text, {"loss": 0.5}],
        environment={"torch": text},
    )
