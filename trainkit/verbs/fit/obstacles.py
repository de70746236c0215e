"""The report when there are no figures, and whose fault that is."""

import re
from dataclasses import replace

from trainkit.messages import crashes
from trainkit.observers.frames import Crash
from trainkit.observers.tracing.records import Trace
from trainkit.report import Finding, Location, Report
from trainkit.report.exhibits import Listing
from trainkit.units import format_bytes
from trainkit.verbs.fit.diagnosis import FIGURES
from trainkit.verbs.fit.records import Evidence

# "a and b must have same reduction dim", "shape '[2, 3]' is invalid for input of size 8", "to have 3 channels"
_SHAPES_DISAGREE = re.compile(
    r"same reduction dim|cannot be multiplied|is invalid for input of size|must match|to match target|broadcast"
    r"|to have \d+ channels|[Dd]imension out of range|normalized_shape|[Ss]ize mismatch|same number of dimensions"
    r"|[Ee]xpected .{0,60}(size|shape|\dD)|[Ii]nvalid channel dimensions|too many indices|too small"
)
_GPU_PACKAGES = re.compile(r"(?i)\b(apex|flash.attn|xformers|triton|transformer.engine|unsloth|liger.kernel)\b")
_IN_TRACING = re.compile(r"trainkit.(observers.tracing|verbs)|torch.distributed")
_NOT_OF_TRACING = ("NameError", "ImportError", "ModuleNotFoundError", "SyntaxError", "FileNotFoundError")


def is_shape_error(crash: Crash) -> bool:
    """Shapes are traced exactly, so a mismatch between them is the same on any device."""
    return bool(_SHAPES_DISAGREE.search(crash.message[:500])) and not re.search(r"\b[Mm]eta\b", crash.message)


def is_the_scripts_own(crash: Crash, has_begun: bool) -> bool:
    """Whether a script would fail in the same way on a GPU. `has_begun` once a model has been called."""
    if _GPU_PACKAGES.search(crash.message) or re.search(r"(?i)\bmeta\b|cuda|nccl|nvml", crash.message):
        return False
    if crash.type in _NOT_OF_TRACING or is_shape_error(crash):
        return True
    return not has_begun and not any(_IN_TRACING.search(frame.file) for frame in crash.frames[-8:])


def needs_deepspeed(crash: Crash | None) -> bool:
    return crash is not None and "deepspeed" in f"{crash.message} {crash.frames[-1].file}".lower()


def deepspeed() -> Report:
    detail = (
        "Its ZeRO stages 1 and 3 divide memory much as ZeroRedundancyOptimizer and FSDP2 do. For an estimate, give "
        '`fit` the model and a batch, with `cards` and `shard="optimizer"` or `shard="full"`.'
    )
    return without_figures([Finding("fit-untraceable", "trainkit cannot model DeepSpeed", detail)], True)


def blind(why: str) -> Report:
    finding = Finding("fit-untraceable", "trainkit could not start tracing in the job's Python")
    finding.exhibits.append(Listing(why, "Why"))
    return without_figures([finding], True)


def no_training(has_torch: bool, trace: Trace | None) -> Report:
    if not has_torch:
        headline = "No process of the job imported torch where trainkit could see it"
    elif trace and trace.step_ends():
        headline = "The job trained on the CPU, though it was shown a GPU"
    else:
        headline = f"The job ended before its first {'optimizer step' if trace else 'backward pass'}"
    return without_figures([Finding("fit-no-training", headline)], True)


def without_figures(findings: list[Finding], is_ours: bool = False) -> Report:
    verdict = "inconclusive" if is_ours or not findings else crashes.verdict_for(findings)
    keys = (*FIGURES, "fits")
    return Report(
        "fit",
        verdict,
        "" if findings else "Stopped before the steps had run.",
        "modelled",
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
