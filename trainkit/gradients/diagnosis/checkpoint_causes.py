"""Faults that checkpointing causes by itself, with or without DDP. Each function returns its finding, or None."""

from trainkit.gradients.diagnosis.evidence import (
    UNFINISHED_REDUCTION,
    Evidence,
    describe,
    firing_counts,
    locate_regions,
    named,
)
from trainkit.gradients.records import Region
from trainkit.report import Finding, Fix


def keyword(evidence: Evidence) -> Finding | None:
    regions = [region for region in evidence.trace.regions.values() if region.kind == "reentrant" and region.keywords]
    if not regions or not evidence.trial.says("Unexpected keyword arguments|only supported when use_reentrant=False"):
        return None
    region = regions[-1]
    how = "leaves out `use_reentrant`, so it is reentrant" if region.implicit else "is reentrant"
    return Finding(
        "checkpoint-kwarg",
        f"A reentrant checkpoint is given the keyword `{region.keywords[0]}`",
        f"This call {how}, and a reentrant checkpoint accepts only positional arguments for your function.",
        names=region.keywords,
        locations=locate_regions([region]),
        fixes=[Fix("positional-arguments", summary="Pass the value by position, or bind it with `functools.partial`.")],
    )


def no_gradient(evidence: Evidence) -> Finding | None:
    """A gradient can only enter an autograd Function through inputs and outputs that are plain tensors."""
    if not (evidence.trial.crash or evidence.trial.complete or evidence.predicted):
        return None  # backward may never have run
    for trace in evidence.traces[:1] if evidence.trial.crash else evidence.traces:
        regions = [region for region in trace.regions.values() if region.cut]
        fired = firing_counts(trace)
        inside = list(dict.fromkeys(name for region in regions for name in region.parameters))
        names = [name for name in inside if name not in fired and _deserves_gradient(evidence, name, regions)]
        if regions:  # what comes before such a region is cut off as well
            names += [name for name in evidence.lost_gradients(trace) if name not in names]
        if not evidence.trial.crash and evidence.comparison:  # a tied weight gets part of its gradient elsewhere
            names += [name for name in inside if name in evidence.comparison.wrong and name not in names]
        stops_here = evidence.trial.says(
            f"{UNFINISHED_REDUCTION}|does not require grad|none of output has requires_grad|undefined"
        )
        if not names or (evidence.trial.crash and not stops_here):
            continue
        regions = [region for region in regions if set(region.parameters) & set(names)] or regions
        region = regions[0]
        if region.cut == "inputs":
            why = "No tensor passed to it requires a gradient, as happens after a frozen layer or on raw data"
            advice = "Call `requires_grad_()` on an input. In transformers: `model.enable_input_require_grads()`."
        else:
            why = "It returns its tensors inside a list, dict or object, where autograd does not look"
            advice = "Return a tensor, or a flat tuple of tensors."
        detail = f"{why}, so backward never enters it. {evidence.consequence()}"
        if evidence.trial.says(UNFINISHED_REDUCTION):
            detail += " PyTorch calls these parameters unused, but they are used."
        return Finding(
            "checkpoint-no-grad",
            f"The {describe(region)} gives no gradient to {named(names)}",
            detail,
            names=names,
            locations=locate_regions(regions),
            facts={"cut": region.cut, "hand_written": region.kind == "function"},
            fixes=[Fix("restructure", summary=advice)],
        )
    return None


def _deserves_gradient(evidence: Evidence, name: str, regions: list[Region]) -> bool:
    """If it does not, the checkpoint is not the cause, because the loss does not use its output."""
    if not evidence.reference_got_further or any(r.kind == "function" and name in r.parameters for r in regions):
        return True
    return evidence.reference_uses(name)


def reentrant_limit(evidence: Evidence) -> Finding | None:
    regions = [region for region in evidence.trace.regions.values() if region.kind == "reentrant"]
    if not regions or not (evidence.reference_got_further or evidence.predicted):
        return None
    if evidence.trial.says(r"(incompatible|not compatible) with \.grad\(\)"):
        cause, headline = "checkpoint-autograd-grad", "`torch.autograd.grad` cannot pass through a reentrant checkpoint"
        detail = (
            "A gradient penalty, or `backward(inputs=...)`, needs a graph that this form of checkpoint never builds."
        )
    elif evidence.trial.says("backward through the graph a second time") and not evidence.predicted:
        cause = "checkpoint-captured-tensor"
        headline = "A reentrant checkpoint runs backward through a graph that is needed again"
        detail = (
            "Its function uses a tensor from outside that is not one of its tensor arguments, through a closure, "
            "an attribute or a list. Its inner backward follows that tensor and frees the graph behind it."
        )
    else:
        return None
    last = evidence.trace.regions.get(evidence.trace.last_recomputed)
    blamed = [last] if last and last.kind == "reentrant" else regions
    return Finding(
        cause,
        headline,
        f"{detail} {evidence.consequence()}",
        names=_parameters(blamed),
        locations=locate_regions(blamed),
    )


def other_code(evidence: Evidence) -> Finding | None:
    region = next((region for trace in evidence.traces for region in trace.regions.values() if region.strayed), None)
    is_harmed = evidence.trial.crash or evidence.predicted or (evidence.comparison and evidence.comparison.differs)
    if not region or not is_harmed:
        return None
    advice = "Pass the layer directly to `checkpoint`, or write `lambda x, layer=layer: ...`."
    return Finding(
        "checkpoint-recompute-mismatch",
        f"The {describe(region)} runs different code when backward runs it again",
        f"The second run reads `{region.strayed}`, which the first did not. A closure reads its variables "
        f"when it runs, so after a loop every recomputation gets the loop's last value. {evidence.consequence()}",
        names=region.parameters,
        locations=locate_regions([region]),
        facts={"hand_written": region.kind == "function"},
        fixes=[Fix("restructure", summary=advice)],
    )


def recompute_mismatch(evidence: Evidence) -> Finding | None:
    regions = [region for region in evidence.trial.regions() if region.unstable][:1]
    crash, trace = evidence.trial.crash, evidence.trace
    if evidence.trial.says(UNFINISHED_REDUCTION) and not regions:  # the second run took another branch
        lost = set(evidence.lost_gradients(trace))
        regions = [r for r in trace.regions.values() if r.kind == "reentrant" and lost & set(r.parameters)][-1:]
    elif crash and not regions:
        in_checkpoint = any(frame.file.replace("\\", "/").endswith("utils/checkpoint.py") for frame in crash.frames)
        last = trace.regions.get(trace.last_recomputed)
        recomputing = in_checkpoint and any(frame.function in ("backward", "unpack_hook") for frame in crash.frames)
        if crash.type == "CheckpointError" or (recomputing and evidence.reference_got_further):
            regions = [last] if last else [region for region in trace.regions.values() if region.kind != "function"]
    elif evidence.right_without_checkpoints and evidence.comparison and not regions:
        # The error starts in the faulty checkpoint and spreads to everything before it, so look from the end.
        wrong = evidence.comparison.wrong.keys() | evidence.comparison.missing.keys()
        every = [region for trace in evidence.traces for region in reversed(trace.regions.values())]
        regions = [region for region in every if region.unrestored] or [r for r in every if wrong & {*r.parameters}]
        regions = (regions or every)[:1]
        if evidence.comparison.could_be_rounding and not any(region.unrestored for region in regions):
            return None
    if not regions:
        return None
    region = regions[0]
    if region.unstable:
        why = f"`{region.unstable}` gave a different output for the same input, so the gradients are wrong."
        advice = "Save the random generators' states in `forward` and restore them in `backward`, or use `checkpoint`."
    elif region.unrestored:
        why = f"It takes random numbers from {region.unrestored}, whose state is not restored for the second run."
        advice = "Draw the random values before the checkpoint and pass them in, or use torch's default generator."
    else:
        why = (
            "Something that it reads changes between the two runs: a buffer, an attribute, an input or a loop variable."
        )
        advice = "Pass in everything that the function reads, and move its side effects outside the checkpoint."
    return Finding(
        "checkpoint-recompute-mismatch",
        f"The {describe(region)} computes something else when backward runs it again",
        why if region.unstable else f"{why} {evidence.consequence()}",
        names=_parameters(regions),
        locations=locate_regions(regions),
        facts={"hand_written": region.kind == "function"},
        fixes=[Fix("restructure", summary=advice)],
    )


def implicit_reentrant(evidence: Evidence) -> Finding | None:
    """Advice, never a fault by itself."""
    regions = [region for region in evidence.trace.regions.values() if region.implicit and not region.in_backward]
    if not regions:
        return None
    return Finding(
        "checkpoint-implicit-reentrant",
        "`checkpoint` is called without `use_reentrant`, so it is reentrant",
        locations=locate_regions(regions),
    )


def _parameters(regions: list[Region]) -> list[str]:
    return list(dict.fromkeys(name for region in regions for name in region.parameters))
