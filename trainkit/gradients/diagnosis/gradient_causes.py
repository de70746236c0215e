"""Faults that DDP or checkpointing causes in the gradients. Each public function returns its finding, or None."""

from collections import Counter
from dataclasses import replace

from trainkit.gradients.diagnosis.evidence import (
    UNFINISHED_REDUCTION,
    Evidence,
    counted,
    describe,
    locate,
    locate_calls,
    locate_uses,
    named,
    restructure,
)
from trainkit.gradients.records import Region, Round, Step, Unregistered
from trainkit.report import Finding, Fix, Location

READY_TWICE = "ready only once|marked as ready twice"
_LACKS_A_GRADIENT = f"{UNFINISHED_REDUCTION}|does not require grad|none of output has requires_grad|undefined"
_UNREGISTERED = {
    "replaced": (
        "It was replaced by a new `Parameter` after DDP had wrapped the model, so DDP's hook is still on the old one.",
        "Copy the values into it under `torch.no_grad()`, with `.copy_()`, or replace it before wrapping the model.",
    ),
    "late": (
        "These parameters were frozen or absent when DDP wrapped the model, so it does not know them.",
        "Wrap the model again after unfreezing or adding parameters.",
    ),
    "unsharded": (
        "They are in no module that `fully_shard` was called on, so FSDP2 does not average their gradients.",
        "Call `fully_shard` on the whole model too, after its parts.",
    ),
    "outside": (
        "The optimizer trains them, but they are in no module that DDP wraps.",
        "Make them part of the wrapped model, or give their module a DDP wrapper of its own.",
    ),
}


def ready_twice(evidence: Evidence) -> Finding | None:
    flags, raised = evidence.flags, evidence.trial.says(READY_TWICE)
    drifts = evidence.comparison and evidence.comparison.drifting and not evidence.trial.crash
    may_be_silent = (drifts or evidence.predicted) and not flags.static_graph
    if not (raised or may_be_silent):
        return None
    for trace in evidence.traces:
        counts = trace.hook_call_counts()
        repeated = [name for name, count in counts.items() if count > 1]
        hidden = [name for name in counts if name in trace.unreachable] if flags.find_unused_parameters else []
        if not trace.expected or not (repeated or hidden):
            continue
        names = hidden or repeated
        route, why, advice = _hidden_route(trace, names[0]) if hidden else _repeated_route(trace, names[0])
        # Backward stops at the first such parameter. Add the others of the same checkpoints.
        if route in ("repeated-checkpoint", "checkpoint-find-unused"):
            regions = [region for region in trace.regions.values() if region.kind != "non-reentrant"]
            shared = [region for region in regions if hidden or names[0] in region.parameters]
            inside = (name for region in shared for name in region.parameters)
            names += [
                n for n in inside if (n in trace.unreachable if hidden else all(n in r.parameters for r in shared))
            ]
        names = list(dict.fromkeys(names))
        return Finding(
            "ddp-ready-twice",
            f"`{names[0]}` is marked ready twice in one backward pass",
            f"{why} {evidence.consequence()}",
            names=names,
            locations=locate_uses(trace, names) or locate_calls(trace),
            facts={"route": route, "parameter_name": names[0], "silent": not raised and not evidence.predicted},
            fixes=restructure(advice),
        )
    return None


def _repeated_route(trace: Round, name: str) -> tuple[str, str, str]:
    inner = [call.region for call in trace.hook_calls if call.parameter == name and call.region is not None]
    if not inner:
        why = "The step runs backward several times after one forward, but DDP accepts one gradient for a parameter."
        advice = "Add the losses and call backward once, or run every backward pass except the last under `no_sync()`."
        return "several-backwards", why, advice
    region = trace.regions.get(inner[0])
    holders = [r for r in trace.regions.values() if name in r.parameters and r.kind != "non-reentrant"]
    calls = sum(not holder.in_backward for holder in holders)
    outside = any(use.parameter == name and use.region is None for use in trace.uses)
    if region and region.kind == "reentrant":
        where = f"{calls} reentrant checkpoints" if calls > 1 else "a reentrant checkpoint"
        advice = "Put all its uses inside one checkpoint, or none."
    else:
        function = f"`{region.function}`" if region else "a hand-written autograd Function"
        where = f"{calls} calls of {function}" if calls > 1 else function
        advice = f"Replace {function} with `checkpoint(..., use_reentrant=False)`."
    if outside or calls < 2:
        where += ", and also outside"
    why = (
        f"It is used in {where}. "
        f"{'Each' if calls > 1 else 'That'} runs a backward pass of its own, so the gradient arrives in parts. "
        "DDP treats the first part as the complete gradient."
    )
    return "repeated-checkpoint", why, advice


def _hidden_route(trace: Round, name: str) -> tuple[str, str, str]:
    search = (
        "With `find_unused_parameters=True`, DDP searches the graph from the output of `forward`. "
        "It marks each parameter that it does not find as ready. "
    )
    uses = [use for use in trace.uses if use.parameter == name]
    last = len(trace.forwards) - 1
    if any(call.parameter == name and call.region is not None for call in trace.hook_calls):
        why = "A reentrant checkpoint hides this parameter from that search, but its gradient still arrives later."
        return "checkpoint-find-unused", search + why, "Recompute with `checkpoint(..., use_reentrant=False)`."
    if not uses or any(use.forward is None for use in uses):
        why = "This parameter is used outside `forward`, so its gradient arrives after that."
        return "outside-forward", search + why, "Move that use into `forward`."
    if all(use.forward != last for use in uses):
        why = "DDP searches only the last forward pass of a step, and this parameter is used by an earlier one."
        return "earlier-forward", search + why, "Do both passes in one call of `forward`."
    if not trace.output_searchable:
        why = f"That search cannot see the tensors inside the `{trace.output_type}` that `forward` returns."
        return "opaque-output", search + why, "Return tensors, or tuples, lists or dicts of them."
    why = "This parameter reaches the loss through a tensor that `forward` keeps and does not return."
    return "not-returned", search + why, "Return every tensor that the loss uses from `forward`."


def static_graph_changed(evidence: Evidence) -> Finding | None:
    trial = evidence.trial
    differs = evidence.comparison is not None and evidence.comparison.differs
    if not evidence.flags.static_graph or not (trial.crash or differs or trial.stalled):
        return None
    ended = [step.trace for log in trial.logs for step in log.steps if step.gradients is not None]
    ended += [evidence.trace] if evidence.waits_for_a_gradient else []
    calls = {(name, counts[name]) for t in ended for counts in [t.hook_call_counts()] for name in t.expected}
    uses = {(name, _inner_backwards(t, name)) for t in trial.traces() for name in t.expected}
    variants = Counter(name for name, _ in calls) | Counter(name for name, _ in uses)
    changing = [name for name in evidence.trainable if variants[name] > 1]
    names = list(dict.fromkeys(changing + (evidence.sometimes_used if evidence.usage_changes else [])))
    said = trial.says("graph has changed|static_graph set to True")
    if not said and (not names or (trial.crash and not evidence.reference_got_further)):
        return None
    traces = (trace for each in evidence.trials for trace in each.traces())
    return Finding(
        "ddp-static-graph-changed",
        "`static_graph=True`, but the graph changes" + (f" for {named(names)}" if names else ""),
        f"DDP counts each parameter's gradients in the first step and relies on that count. {evidence.consequence()}",
        names=names,
        locations=next(filter(None, (locate_uses(trace, names) for trace in traces)), []) if names else [],
    )


def _inner_backwards(trace: Round, name: str) -> int:
    return sum(name in region.parameters for region in trace.regions.values() if region.kind != "non-reentrant")


def unused_parameters(evidence: Evidence) -> Finding | None:
    trial, flags = evidence.trial, evidence.flags
    expects_all = not (flags.find_unused_parameters or flags.static_graph)
    drifts = not trial.crash and evidence.comparison and evidence.comparison.drifting and evidence.trace.hook_calls
    if not (evidence.waits_for_a_gradient or (expects_all and (drifts or (evidence.predicted and not trial.crash)))):
        return None
    trace = evidence.trace
    counts = trace.hook_call_counts()
    names = [name for name in trace.expected if name not in counts]
    if not names or (trace.regions and evidence.lost_gradients(trace) == names):
        return None
    if finding := _unregistered(evidence, names, trace.unregistered):
        return finding
    advice = "Freeze them with `requires_grad_(False)` before wrapping the model, or delete them."
    sometimes = [name for name in names if name in evidence.sometimes_used]
    if sometimes and evidence.reference and len({step.site for step in evidence.reference.logs[0].steps} - {None}) > 1:
        why = "One wrapper holds networks that are trained in turn, and each backward reaches only some of them."
        advice = "Give each network a DDP wrapper of its own."
    elif sometimes:
        why = f"A branch uses {counted(sometimes)} on some steps or ranks and not on others."
        advice = "Give them a zero gradient when the branch is skipped: add `0 * p.sum()` to the output for each."
    elif any(use.parameter == names[0] for use in trace.uses):
        why = "They are used, but the loss does not depend on the result."
    else:
        why = "The step never uses them while gradients are enabled."
    traces = [trace, *(evidence.reference.traces() if evidence.reference else ())]
    created_at = trial.setup.created_at if trial.setup else {}
    origins = locate((site, "created here") for site in dict.fromkeys(map(created_at.get, names)))
    return Finding(
        "ddp-unused-params",
        f"{named(names)} {'get' if len(names) > 1 else 'gets'} no gradient, and DDP waits for one",
        f"{why} {evidence.consequence()}",
        names=names,
        locations=next(filter(None, (locate_uses(trace, names) for trace in traces)), origins),
        facts={"always": not sometimes},
        fixes=restructure(advice),
    )


def inplace_buffer(evidence: Evidence) -> Finding | None:
    trial = evidence.trial
    reference, setup = evidence.reference, trial.setup
    if not reference or not setup or not evidence.reference_got_further or evidence.right_without_checkpoints:
        return None
    traces = [log.steps[evidence.step].trace for log in reference.logs]
    names = [name for trace in traces for name in trace.overwritten_buffers]
    if trial.crash:
        if not trial.says("modified by an inplace operation"):
            return None
        exposed = names + [name for trace in traces for name in trace.exposed_buffers]
        names = [name for name in exposed if f" {list(setup.buffers.get(name, ()))}]" in trial.crash.message]
    elif not (evidence.comparison and evidence.comparison.wrong):
        return None
    if not (names := list(dict.fromkeys(names))):
        return None
    return Finding(
        "ddp-inplace-buffer",
        f"DDP overwrites the buffer `{names[0]}` while backward still needs it",
        f"The step calls the model {len(evidence.trace.forwards)} times. Before each call, DDP copies rank 0's buffers "
        f"to the other ranks. That changes a buffer that an earlier call saved for backward. {evidence.consequence()}",
        names=names,
        locations=locate_calls(evidence.trace),
        fixes=restructure("Compute with a `.clone()` of the buffer, or join the inputs into one call."),
    )


def unsynced(evidence: Evidence) -> Finding | None:
    trace, names = evidence.trace, list(evidence.comparison.drifting if evidence.comparison else {})
    static_and_blind = evidence.flags.static_graph and not trace.output_flattens
    if evidence.predicted and not evidence.trial.crash and (static_and_blind or not trace.expected):
        counts = trace.hook_call_counts()
        names = [name for name in evidence.trainable if name in counts]
    if not names or evidence.trial.not_compared:
        return None
    step = next((s for log in evidence.trial.logs for s in log.steps if s.trace is trace), Step(trace, None))
    locations = locate_calls(trace)
    if finding := _unregistered(evidence, names, step.unregistered):
        return finding
    if names[0] in trace.expected and static_and_blind:
        why = (
            f"With `static_graph=True`, DDP must find the output tensors. It cannot look inside `{trace.output_type}`."
        )
        advice = "Return tensors, or tuples, lists or dicts of them."
    elif names[0] in trace.expected:
        why = "Part of the gradient arrives or changes when DDP does not expect it, so that part is not averaged."
        advice = "Compute the whole loss from one call of `model(...)`, and call backward once."
    elif trace.unsynced_forward:
        why = "The last forward before the optimizer steps is under `no_sync()` or `no_grad()`, so nothing is averaged."
        advice = "Make the last forward before each optimizer step through `model(...)`, outside `no_sync()`."
        notes = [(site, "not averaged") for site in trace.backwards] + [(step.site, "steps on that gradient")]
        locations = locate(notes) or locations
    elif trace.forwards and any(use.forward is not None for use in trace.uses if use.parameter in names):
        why = "This backward pass runs inside `forward`. DDP expects gradients only after `forward` returns."
        advice = "Return that loss from `forward`, and call its `backward` and its optimizer in the training loop."
        locations = locate((site, "runs backward") for site in trace.backwards) or locations
    else:
        why = "The step never calls the DDP wrapper. It calls the model inside, so DDP does not average the gradients."
        advice = "Call `model(...)`, and not `model.module` or its methods. Move what you need into `forward`."
        entries = dict.fromkeys(use.entry for use in trace.uses if use.parameter in names)
        locations = locate((site, "bypasses DDP") for site in entries)
    return _unsynced(evidence, names, why, advice, locations)


def _unregistered(evidence: Evidence, names: list[str], unregistered: dict[str, Unregistered]) -> Finding | None:
    for kind, (why, advice) in _UNREGISTERED.items():
        if found := [name for name in names if name in unregistered and unregistered[name].kind == kind]:
            locations = locate([(unregistered[found[0]].created_at, "created here")])
            return _unsynced(evidence, found, why, advice, locations)
    return None


def _unsynced(evidence: Evidence, names: list[str], why: str, advice: str, locations: list[Location]) -> Finding:
    headline = f"The gradients of {named(names)} are not averaged across ranks"
    detail = f"{why} {evidence.consequence()}"
    return Finding("ddp-unsynced-grads", headline, detail, names, locations, fixes=restructure(advice))


def keyword(evidence: Evidence) -> Finding | None:
    regions = [region for region in evidence.trace.regions.values() if region.kind == "reentrant" and region.keywords]
    if not regions or not evidence.trial.says("Unexpected keyword arguments|only supported when use_reentrant=False"):
        return None
    region = regions[-1]
    how = "leaves out `use_reentrant`, so it is reentrant" if region.implicit else "is reentrant"
    headline = f"A reentrant checkpoint is given the keyword `{region.keywords[0]}`"
    detail = f"This call {how}, and a reentrant checkpoint accepts only positional arguments for your function."
    fix = Fix("positional-arguments", summary="Pass the value by position, or bind it with `functools.partial`.")
    return replace(_blaming([region], "checkpoint-kwarg", headline, detail), names=region.keywords, fixes=[fix])


def no_gradient(evidence: Evidence) -> Finding | None:
    """A gradient can only enter an autograd Function through inputs and outputs that are plain tensors."""
    trial = evidence.trial
    if not (trial.crash or trial.complete or evidence.predicted):
        return None  # backward may never have run
    for trace in evidence.traces[:1] if trial.crash else evidence.traces:
        regions = [region for region in trace.regions.values() if region.cut]
        counts = trace.hook_call_counts()
        inside = list(dict.fromkeys(name for region in regions for name in region.parameters))
        names = [name for name in inside if name not in counts and _deserves_gradient(evidence, name, regions)]
        if regions:  # what comes before such a region is cut off as well
            names += [name for name in evidence.lost_gradients(trace) if name not in names]
        if not trial.crash and evidence.comparison:  # a tied weight gets part of its gradient elsewhere
            names += [name for name in inside if name in evidence.comparison.wrong and name not in names]
        if not names or (trial.crash and not trial.says(_LACKS_A_GRADIENT)):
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
        if trial.says(UNFINISHED_REDUCTION):
            detail += " PyTorch calls these parameters unused, but they are used."
        headline = f"The {describe(region)} gives no gradient to {named(names)}"
        finding = _blaming(regions, "checkpoint-no-grad", headline, detail, advice)
        return replace(finding, names=names, facts=finding.facts | {"cut": region.cut})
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
    return _blaming(blamed, cause, headline, f"{detail} {evidence.consequence()}")


def other_code(evidence: Evidence) -> Finding | None:
    region = next((region for trace in evidence.traces for region in trace.regions.values() if region.strayed), None)
    is_harmed = evidence.trial.crash or evidence.predicted or (evidence.comparison and evidence.comparison.differs)
    if not region or not is_harmed:
        return None
    advice = "Pass the layer directly to `checkpoint`, or write `lambda x, layer=layer: ...`."
    headline = f"The {describe(region)} runs different code when backward runs it again"
    detail = (
        f"The second run reads `{region.strayed}`, which the first did not. A closure reads its variables "
        f"when it runs, so after a loop every recomputation gets the loop's last value. {evidence.consequence()}"
    )
    return _blaming([region], "checkpoint-recompute-mismatch", headline, detail, advice)


def recompute_mismatch(evidence: Evidence) -> Finding | None:
    trial = evidence.trial
    regions = [region for region in trial.regions() if region.unstable][:1]
    crash, trace = trial.crash, evidence.trace
    if trial.says(UNFINISHED_REDUCTION) and not regions:  # the second run took another branch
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
    headline = f"The {describe(region)} computes something else when backward runs it again"
    detail = why if region.unstable else f"{why} {evidence.consequence()}"
    return _blaming(regions, "checkpoint-recompute-mismatch", headline, detail, advice)


def implicit_reentrant(evidence: Evidence) -> Finding | None:
    """Advice, never a fault by itself."""
    regions = [region for region in evidence.trace.regions.values() if region.implicit and not region.in_backward]
    headline = "`checkpoint` is called without `use_reentrant`, so it is reentrant"
    return Finding("checkpoint-implicit-reentrant", headline, locations=_locate_regions(regions)) if regions else None


def _blaming(regions: list[Region], id: str, headline: str, detail: str, advice: str = "") -> Finding:
    """A finding at these checkpoints, which names the parameters inside them."""
    names = list(dict.fromkeys(name for region in regions for name in region.parameters))
    facts = {"hand_written": regions[0].kind == "function"}
    return Finding(id, headline, detail, names, _locate_regions(regions), facts, restructure(advice) if advice else [])


def _locate_regions(regions: list[Region]) -> list[Location]:
    return locate((region.site, describe(region)) for region in regions)
