"""The report when there are no figures, and whose fault that is."""

import re
from dataclasses import replace

from trainkit.messages import crashes
from trainkit.observers.frames import Crash
from trainkit.report import Finding, Location, Report
from trainkit.units import format_bytes
from trainkit.verbs.fit.diagnosis import FIGURES
from trainkit.verbs.fit.records import Evidence

# "a and b must have same reduction dim", "shape '[2, 3]' is invalid for input of size 8", "to have 3 channels"
_SHAPES_DISAGREE = re.compile(
    r"same reduction dim|cannot be multiplied|is invalid for input of size|must match|to match target|broadcast"
    r"|to have \d+ channels|[Dd]imension out of range|normalized_shape|[Ss]ize mismatch|same number of dimensions"
    r"|[Ee]xpected .{0,60}(size|shape|\dD)|[Ii]nvalid channel dimensions|too many indices|too small"
)


def is_shape_error(crash: Crash) -> bool:
    """Shapes are traced exactly, so a mismatch between them is the same on any device."""
    return bool(_SHAPES_DISAGREE.search(crash.message[:500])) and not re.search(r"\b[Mm]eta\b", crash.message)


def without_figures(findings: list[Finding], is_ours: bool = False) -> Report:
    verdict = "inconclusive" if is_ours or not findings else crashes.verdict_for(findings)
    keys = (*FIGURES, "fits")
    return Report(
        "fit",
        verdict,
        "" if findings else "Stopped before the steps had run.",
        findings=findings,
        facts=dict.fromkeys(keys),
        unknown=dict.fromkeys(keys, "the steps did not run to their end"),
    )


def untraceable(cause: Finding, on_real_tensors: str) -> Report:
    detail = f"Under the trace it raised: {cause.headline.removesuffix('.')}. {on_real_tensors}"
    headline = "The job could not be traced, and the fault may be in the tracing"
    return without_figures([replace(cause, id="fit-untraceable", headline=headline, detail=detail, fixes=[])], True)


def needs_values(evidence: Evidence, findings: list[Finding]) -> Report:
    obstacle = evidence.obstacle
    assert obstacle is not None
    detail = f"The trace reached {obstacle.reader}. Computing the forward passes on the CPU instead "
    if evidence.tried_on_host:
        detail += "did not get to the end."
    else:
        detail += f"would take {format_bytes(2 * obstacle.host_bytes)} or more of this machine's memory."
    locations = [Location(frame.file, frame.line, frame.code) for frame in obstacle.frames[:2]]
    headline = "The step needs tensors' values, not only their shapes"
    return without_figures([Finding("fit-needs-values", headline, detail, locations=locations), *findings], True)
