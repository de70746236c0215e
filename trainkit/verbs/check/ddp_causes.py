"""Faults in how a model meets DDP. Each function returns its finding, or None."""

import re

from trainkit.messages import crashes
from trainkit.observers.ddp.records import Trace
from trainkit.report import Finding, Fix
from trainkit.runner.records import RankRecord
from trainkit.units import name_ranks
from trainkit.verbs.check.evidence import Evidence, counted, firing_counts, locate, locate_uses, named
from trainkit.verbs.check.trial import Trial

_READY_TWICE = "ready only once|marked as ready twice"
_UNFINISHED = "finished reduction|undefined, but still allreduced"
_EVERY_RANK = Fix(
    "restructure",
    summary="Let every rank make the same collective calls in the same order, and branch only on what you do "
    "with the result. For work on one rank alone, call `model.module`.",
)


def rank_mismatch(evidence: Evidence) -> Finding | None:
    trial = evidence.trial
    if trial.stalled:
        return _deadlock(trial)
    if not (stops := trial.standoff):
        return None
    groups: dict[str, list[int]] = {}
    for stop in stops:
        groups.setdefault(stop.doing, []).append(stop.rank)
    clauses = [f"{name_ranks(ranks[:1])} {doing}" for doing, ranks in groups.items()]
    when = f"in step {trial.steps_done + 1}" if any(log.steps for log in trial.logs) else "before the first step"
    return Finding(
        "ddp-rank-mismatch",
        f"The ranks part ways: {', while '.join(clauses[:2])}",
        f"This happens {when}, with each rank on its own data and random seed. Collectives pair up by their order "
        "alone, so a real job would hang here, abort, or mix up tensors.",
        locations=locate((stops[ranks[0]].site, name_ranks(ranks)) for ranks in groups.values()),
        facts={"ranks": [{"rank": stop.rank, "doing": stop.doing} for stop in stops]},
        fixes=[_EVERY_RANK],
    )


def _deadlock(trial: Trial) -> Finding:
    doing = {rank.rank: _waiting_in(rank) for rank in trial.record.ranks}
    locations, stacks = crashes.whereabouts(trial.record.ranks)
    if not all(doing.values()):
        headline = f"Step {trial.steps_done + 1} sat idle, and was ended"
        return Finding("timeout", headline, "A rank was waiting outside torch.", locations=locations, exhibits=stacks)
    return Finding(
        "ddp-rank-mismatch",
        "The ranks wait for each other: " + ", ".join(f"rank {rank} {what}" for rank, what in [*doing.items()][:4]),
        f"In step {trial.steps_done + 1} every rank sat idle in a different exchange, so the job was ended.",
        locations=locations,
        facts={"ranks": [{"rank": rank, "doing": what} for rank, what in doing.items()]},
        fixes=[_EVERY_RANK],
        exhibits=stacks,
    )


def _waiting_in(rank: RankRecord) -> str:
    if rank.crash:  # under torchrun, a rank that is ended first takes its peers' connections with it
        frames = rank.crash.frames
    elif not (frames := rank.stack):
        return ""
    innermost, in_users_code = frames[-1], any(frame.is_user for frame in frames)
    if any(frame.function == "meet" for frame in frames) or (innermost.function == "all_gather" and not in_users_code):
        return "has gone on to its next exchange"
    if re.search(r"torch.(autograd|_tensor)", innermost.file):
        return "is in backward"
    if re.search(r"torch.(distributed|nn.parallel|_ops)", innermost.file) or ".wait(" in innermost.code:
        return "is in a collective" if innermost.function.startswith("_") else f"is in `{innermost.function}`"
    return ""


def ready_twice(evidence: Evidence) -> Finding | None:
    settings, raised = evidence.settings, evidence.says(_READY_TWICE)
    drifting = evidence.comparison.drifting if evidence.comparison else {}
    if not (raised or evidence.predicted or (drifting and not evidence.crash)) or (
        settings.static_graph and not raised
    ):
        return None
    for trace in evidence.traces:
        counts = firing_counts(trace)
        repeated = [name for name, count in counts.items() if count > 1]
        hidden = [name for name in counts if name in trace.unreachable] if settings.find_unused_parameters else []
        if not trace.synced_forwards or not (repeated or hidden):
            continue
        names = hidden or repeated
        route, why, advice = _hidden_route(trace, names[0]) if hidden else _repeated_route(trace, names[0])
        # Backward stops at the first of them, and its companions are the ones that would have followed.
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
            locations=locate_uses(trace, names) or locate((site, "calls the model") for site in trace.forwards),
            facts={"route": route, "parameter_name": names[0], "silent": not raised and not evidence.predicted},
            fixes=[Fix("restructure", summary=advice)],
        )
    return None


def _repeated_route(trace: Trace, name: str) -> tuple[str, str, str]:
    inner = [firing.region for firing in trace.firings if firing.parameter == name and firing.region is not None]
    if not inner:
        why = "The step runs backward more than once after one forward, and DDP accepts one gradient for each."
        return (
            "several-backwards",
            why,
            "Add the losses and call backward once, or put all but the last in `no_sync()`.",
        )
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
    why = (
        f"It is used in {where}{', and also outside' * (outside or calls < 2)}. "
        f"{'Each' if calls > 1 else 'That'} runs a backward pass of its own, so the gradient arrives in parts, "
        "and DDP takes the first part for the whole."
    )
    return "repeated-checkpoint", why, advice


def _hidden_route(trace: Trace, name: str) -> tuple[str, str, str]:
    search = "`find_unused_parameters=True` marks as ready whatever the output of `forward` does not lead to. "
    uses = [use for use in trace.uses if use.parameter == name]
    last = len(trace.forwards) - 1
    if any(firing.parameter == name and firing.region is not None for firing in trace.firings):
        why = "A reentrant checkpoint hides this parameter from that search, and then delivers its gradient."
        return "checkpoint-find-unused", search + why, "Recompute with `checkpoint(..., use_reentrant=False)`."
    if not uses or any(use.forward is None for use in uses):
        why = "This parameter is used outside `forward`, so its gradient arrives after that."
        return "outside-forward", search + why, "Move that use into `forward`."
    if all(use.forward != last for use in uses):
        why = "Only the last forward of a step counts, and this parameter is used by an earlier one."
        return "earlier-forward", search + why, "Do both passes in one call of `forward`."
    if not trace.output_searchable:
        why = f"That search cannot see the tensors inside the `{trace.output_type}` that `forward` returns."
        return "opaque-output", search + why, "Return tensors, or tuples, lists or dicts of them."
    why = "This parameter reaches the loss through a tensor that `forward` keeps and does not return."
    return "not-returned", search + why, "Return every tensor that the loss uses from `forward`."


def static_graph_changed(evidence: Evidence) -> Finding | None:
    differs = evidence.comparison is not None and evidence.comparison.differs
    if not evidence.settings.static_graph or not (evidence.crash or differs or evidence.trial.stalled):
        return None
    counts = [firing_counts(step.trace) for log in evidence.trial.logs for step in log.steps if step.gradients]
    if evidence.says(_UNFINISHED):
        counts.append(firing_counts(evidence.trace))
    regions = [[r.parameters for r in t.regions.values() if r.kind != "non-reentrant"] for t in evidence.trial.traces()]
    uses = [{name: sum(name in inside for inside in step) for name in evidence.trainable} for step in regions]
    changing = [name for name in evidence.trainable if any(len({c[name] for c in kind}) > 1 for kind in (counts, uses))]
    names = list(dict.fromkeys(changing + evidence.sometimes_used * evidence.usage_changes))
    said = evidence.says("graph has changed|static_graph set to True")
    if not said and (not names or (evidence.crash and not evidence.reference_got_further)):
        return None
    traces = [*evidence.trial.traces(), *(evidence.reference.traces() if evidence.reference else ())]
    return Finding(
        "ddp-static-graph-changed",
        "`static_graph=True`, but the graph changes" + (f" around {named(names)}" if names else ""),
        f"DDP counts each parameter's gradients in the first step and relies on that count. {evidence.consequence()}",
        names=names,
        locations=next(filter(None, (locate_uses(trace, names) for trace in traces)), []) if names else [],
    )


def unused_parameters(evidence: Evidence) -> Finding | None:
    settings = evidence.settings
    expects_all = not (settings.find_unused_parameters or settings.static_graph)
    drifts = not evidence.crash and evidence.comparison and evidence.comparison.drifting
    if not (evidence.says(_UNFINISHED) or (expects_all and (drifts or (evidence.predicted and not evidence.crash)))):
        return None
    trace = evidence.trace
    fired = firing_counts(trace)
    names = [name for name in evidence.trainable if name not in fired]
    if not names or not trace.synced_forwards or (trace.regions and evidence.lost_gradients(trace) == names):
        return None
    advice = "Freeze them with `requires_grad_(False)` before wrapping the model, or delete them."
    if sometimes := [name for name in names if name in evidence.sometimes_used]:
        why = f"A branch uses {counted(sometimes)} on some steps or ranks and not on others."
        advice = "Give them a zero gradient when the branch is skipped: add `0 * p.sum()` to the output for each."
    elif any(use.parameter == names[0] for use in trace.uses):
        why = "They are used, but the loss does not depend on the result."
    else:
        why = "No line of the step uses them with gradients on."
    traces = [trace, *(evidence.reference.traces() if evidence.reference else ())]
    created_at = evidence.trial.setup.created_at if evidence.trial.setup else {}
    origins = locate((site, "created here") for site in dict.fromkeys(map(created_at.get, names)))
    return Finding(
        "ddp-unused-params",
        f"{named(names)} {'get' if len(names) > 1 else 'gets'} no gradient, and DDP waits for one",
        f"{why} {evidence.consequence()}",
        names=names,
        locations=next(filter(None, (locate_uses(trace, names) for trace in traces)), origins),
        facts={"always": not sometimes},
        fixes=[Fix("restructure", summary=advice)],
    )


def inplace_buffer(evidence: Evidence) -> Finding | None:
    reference, setup = evidence.reference, evidence.trial.setup
    if not reference or not setup or not evidence.reference_got_further or evidence.right_without_checkpoints:
        return None
    traces = [log.steps[evidence.step].trace for log in reference.logs]
    names = [name for trace in traces for name in trace.overwritten_buffers]
    if evidence.crash:
        if not evidence.says("modified by an inplace operation"):
            return None
        exposed = names + [name for trace in traces for name in trace.exposed_buffers]
        names = [name for name in exposed if f" {list(setup.buffers.get(name, ()))}]" in evidence.crash.message]
    elif not (evidence.comparison and evidence.comparison.wrong):
        return None
    if not (names := list(dict.fromkeys(names))):
        return None
    return Finding(
        "ddp-inplace-buffer",
        f"DDP overwrites the buffer `{names[0]}` while backward still needs it",
        f"The step calls the model {len(evidence.trace.forwards)} times. Each call begins by copying rank 0's buffers "
        f"over the others' in place, including one that an earlier call saved for backward. {evidence.consequence()}",
        names=names,
        locations=locate((site, "calls the model") for site in evidence.trace.forwards),
        fixes=[
            Fix("restructure", summary="Compute with a `.clone()` of the buffer, or join the inputs into one call.")
        ],
    )


def unsynced(evidence: Evidence) -> Finding | None:
    trace, drifting = evidence.trace, evidence.comparison.drifting if evidence.comparison else {}
    static_and_blind = evidence.settings.static_graph and not trace.output_flattens
    if evidence.predicted and not evidence.crash and (static_and_blind or not trace.synced_forwards):
        drifting = {name: 1.0 for name in evidence.trainable if name in firing_counts(trace)}
    if not drifting:
        return None
    names = list(drifting)
    if not trace.forwards:
        why = "The step never calls the DDP wrapper, only what is inside it, and DDP acts only after its own `forward`."
        advice = "Call `model(...)`, and not `model.module` or its methods. Move what you need into `forward`."
    elif not trace.synced_forwards:
        why = "Every call of the DDP wrapper is under `no_sync()` or `no_grad()`, so it never prepares an all-reduce."
        advice = "Make the last forward before each optimizer step through `model(...)`, outside `no_sync()`."
    elif static_and_blind:
        why = f"`static_graph=True` starts from the output's tensors, and finds none inside a `{trace.output_type}`."
        advice = "Return tensors, or tuples, lists or dicts of them."
    elif late := [name for name in names if name not in evidence.trainable]:
        names, why = (
            late,
            "These parameters were frozen or absent when DDP wrapped the model, so it does not know them.",
        )
        advice = "Wrap the model again after unfreezing or adding parameters."
    else:
        why = "Part of the gradient arrives when DDP is not listening for it."
        advice = "Compute the whole loss from one call of `model(...)`, and call backward once."
    return Finding(
        "ddp-unsynced-grads",
        f"The gradients of {named(names)} are not averaged across ranks",
        f"{why} {evidence.consequence()}",
        names=names,
        locations=locate((site, "calls the model") for site in trace.forwards)
        or locate((site, "bypasses DDP") for site in dict.fromkeys(use.entry for use in trace.uses)),
        fixes=[Fix("restructure", summary=advice)],
    )
