"""Faults in how the ranks relate to each other. Each function returns its finding, or None."""

import math

from trainkit.gradients.diagnosis.comparison import are_same, compare, turned_and_scaled
from trainkit.gradients.diagnosis.evidence import Evidence, counted, locate, locate_calls, named, restructure
from trainkit.gradients.records import Fingerprint, Stop
from trainkit.gradients.trial import Trial
from trainkit.logs import crashes
from trainkit.logs.crashes import LEFT_THE_LOOP, has_left_the_loop
from trainkit.report import Finding, Fix
from trainkit.units import name_ranks, plural

_TELLING_SIZE = 16  # smaller inputs may be equal by chance
_ROUTES = {
    "uneven-batches": (
        "The ranks have different numbers of batches, so one ends its epoch while another still trains.",
        "Give every rank the same number of batches, with a `DistributedSampler`. Or stop all ranks when one ends.",
    ),
    "skipped-step": (
        "A rank skipped the backward of a batch that the others trained on, and has been ahead of them since.",
        "Skip a batch on all ranks or on none: share the decision with `all_reduce`, or call backward on `0 * loss`.",
    ),
    "ahead": (
        "A rank has skipped a batch or had fewer, so it will finish this loop before the others.",
        "Give every rank the same number of steps. To skip a step, share the decision with `all_reduce`.",
    ),
    "left-the-loop": LEFT_THE_LOOP,
    "validation-through-wrapper": (
        "One rank evaluates through the DDP wrapper, whose forward first broadcasts the buffers to all the others.",
        "Evaluate with `model.module(...)`, or on every rank.",
    ),
    "different-collectives": (
        "A collective, such as `all_reduce`, needs every rank. PyTorch matches these calls only by their order.",
        "Make the same collective calls in the same order on every rank. To run the model on one rank only, "
        "call `model.module`.",
    ),
}


def rank_mismatch(evidence: Evidence) -> Finding | None:
    trial = evidence.trial
    stops = _deadlocked(trial) if trial.stalled else trial.mismatch
    if not stops or not trial.has_ranks:
        return None
    groups: dict[str, list[int]] = {}
    for stop in stops:
        groups.setdefault(stop.doing, []).append(stop.rank)
    clauses = ", while ".join(f"{name_ranks(ranks[:1])} {doing}" for doing, ranks in list(groups.items())[:2])
    route = _route(stops)
    why, advice = _ROUTES[route]
    when = f"In step {trial.steps_done + 1}" if trial.loaded else "Before the first step"
    outcome = (
        "every rank was waiting, so trainkit ended the job" if trial.stalled else "a real job would hang here, or abort"
    )
    if route == "ahead":
        when, outcome = "trainkit did not run to the end of that loop. There,", "the last rank would wait forever"
    own_data = " Each rank had its own data and random seed." if trial.is_built_in else ""
    return Finding(
        "ddp-rank-mismatch",
        f"The ranks {'wait for each other' if trial.stalled else 'make different calls'}: {clauses}",
        f"{why} {when} {outcome}.{own_data}",
        locations=locate((stops[ranks[0]].site, _who(ranks, stops[ranks[0]])) for ranks in groups.values()),
        facts={"route": route, "ranks": [_facts(stop) for stop in stops]},
        fixes=restructure(advice),
        exhibits=crashes.whereabouts(trial.record.ranks)[1] if trial.stalled else [],
    )


def _deadlocked(trial: Trial) -> list[Stop]:
    stops = []
    for rank, log in enumerate(trial.logs):
        if log.stop or not log.waiting:
            stops.append(log.stop or Stop(rank, "has exited", None))
        else:
            site = next((frame for frame in reversed(log.waiting.stack) if frame.is_user), None)
            stops.append(Stop(rank, log.waiting.doing or "waits for a result from the GPU", site, log.waiting.position))
    return stops


def _route(stops: list[Stop]) -> str:
    if any("buffers" in stop.doing and not stop.position.training for stop in stops):
        return "validation-through-wrapper"
    if any("of its loop" in stop.doing for stop in stops):
        return "ahead"
    if any("loader of" in stop.doing or "run out of batches" in stop.doing for stop in stops):
        return "uneven-batches"
    if has_left_the_loop([stop.position for stop in stops]):
        return "left-the-loop"
    ended = [stop.position for stop in stops if stop.position.epoch_ended]
    training = [stop.position for stop in stops if stop.position.batches and not stop.position.epoch_ended]
    if not ended or not training:
        return "different-collectives"
    # Both have done the same number of backward passes. A rank that needed more batches for them has skipped some.
    return "skipped-step" if ended[0].batches >= training[0].batches else "uneven-batches"


def _who(ranks: list[int], stop: Stop) -> str:
    position = stop.position
    if not position.batches:
        return name_ranks(ranks)
    batches = plural(position.batches, "batch", "batches")
    where = f"after its epoch of {batches}" if position.epoch_ended else f"in batch {position.batches:,}"
    return f"{name_ranks(ranks)}, {where}"


def _facts(stop: Stop) -> dict[str, object]:
    position = stop.position
    counts = {"steps": position.steps, "batches": position.batches or None}
    return {"rank": stop.rank, "doing": stop.doing, "last_collective": position.last_collective or None, **counts}


def lost_at_a_collective(evidence: Evidence) -> Finding | None:
    if not evidence.exact or not evidence.reference:
        return None
    names, _ = turned_and_scaled(evidence.reference, evidence.exact)
    gathers = list(dict.fromkeys(gather for trace in evidence.reference.traces() for gather in trace.gathers))
    if not names:
        return None
    what = f"`{gathers[0].function}`" if gathers[0].function else f"`{gathers[0].name}`"
    why = "Its backward does not sum" if gathers[0].function else "Its output has no graph, so it loses"
    return Finding(
        "ddp-gather-gradient",
        f"{what} loses part of the gradient of {named(names)}",
        f"{why} the gradient that flows from each rank's loss to the other ranks' tensors. That changes the direction "
        f"of the gradients of {counted(names)}. If you intend this, call `.detach()` on the tensor that you gather.",
        names=names,
        locations=locate((gather.site, f"`{gather.function or gather.name}`") for gather in gathers),
        facts={"collective": gathers[0].name},
    )


def scaled_at_a_collective(evidence: Evidence) -> str:
    """A note, since a learning rate makes up for a common factor, and Adam does not see it."""
    if not evidence.exact or not evidence.reference:
        return ""
    turned, factors = turned_and_scaled(evidence.reference, evidence.exact)
    if turned or not factors:
        return ""
    factor = sorted(factors.values())[len(factors) // 2]
    return f"A collective scales the gradients of {counted(factors)} by {factor:.2g}, and keeps their direction."


def state_drift(evidence: Evidence) -> Finding | None:
    comparison, trial = evidence.comparison, evidence.trial
    if not comparison or trial.not_compared:
        return None
    steps = [log.steps[min(evidence.step, len(log.steps) - 1)] for log in trial.logs if log.steps]
    if names := comparison.weights_apart:
        route, why, advice = _weights_route(evidence, comparison.skipped_step is not None)
    elif names := _buffers_that_matter(evidence):
        route = "buffers"
        why = "Training reads this buffer. Each rank has its own values, and DDP does not broadcast them."
        advice = "Give it the same initial values on every rank, and `all_reduce` the statistics that update it."
    else:
        return None
    reads = locate((site, f"uses `{names[0]}`") for site in steps[0].trace.buffer_uses.get(names[0], ()))
    return Finding(
        "ddp-state-drift",
        f"{named(names)} {'differ' if len(names) > 1 else 'differs'} between the ranks",
        f"{why} There is no error, but each rank trains a different model.",
        names=names,
        locations=reads or locate([(steps[0].site, "the optimizer's step")]) or locate_calls(steps[0].trace),
        facts={"route": route},
        fixes=restructure(advice),
    )


def _buffers_that_matter(evidence: Evidence) -> list[str]:
    """Random initial values that equal updates replace, as in a queue or spectral norm, do not count."""
    plain, same, equal_start = evidence.reference, evidence.same_buffers, evidence.equal_start
    if not (plain and same and equal_start and evidence.comparison and compare(plain, same).wrong):
        return []
    first, last = (plain.logs[-1].steps[index].buffers for index in (0, plain.steps_done - 1))
    constant = [name for name in first if name in last and are_same(first[name], last[name])]
    lasting = constant + compare(equal_start, None).buffers_apart
    return [name for name in evidence.comparison.buffers_apart if name in lasting]


def _weights_route(evidence: Evidence, skips: bool) -> tuple[str, str, str]:
    if skips:
        why = f"At step {evidence.step + 1} one rank skips an optimizer step that the others take."
        return "skipped-optimizer-step", why, "Decide on a value that all ranks share, such as the averaged gradients."
    if evidence.step == 0:
        why = "The weights differ before the first step: something changed them after DDP had copied rank 0's."
        advice = "Load or initialise the weights before wrapping the model, or do the same on every rank."
        return "at-start", why, advice
    why = (
        f"The gradients are averaged, yet by step {evidence.step + 1} the weights differ. The ranks' optimizers or "
        "learning rates differ, or a line changes the weights from one rank's own data."
    )
    return "updates", why, "Make every update from values that all ranks share, and step schedulers on every rank."


def same_data(evidence: Evidence) -> Finding | None:
    trial = evidence.trial
    compared = min(trial.steps_done, trial.plan.steps)
    if not trial.setup or trial.setup.is_wrapped_by_check or not compared:
        return None
    batches = [[part for step in log.steps[:compared] for part in step.batches] for log in trial.logs]
    inputs = [[part for step in log.steps[:compared] for part in step.inputs] for log in trial.logs]

    def alike(ranks: list[list[Fingerprint]]) -> bool:
        return bool(ranks[0]) and all(len(r) == len(ranks[0]) and all(map(are_same, r, ranks[0])) for r in ranks)

    # With the same batches, a model may still get its own slice, which has another shape, or its own noise.
    whole = alike(inputs) or bool({part.shape for part in inputs[0]} & {part.shape for part in batches[0]})
    # Evaluation on one rank draws from the same generator, and leaves that rank ahead in the same sequence.
    same_start = alike([each[:1] for each in inputs]) and math.prod(inputs[0][0].shape) >= _TELLING_SIZE
    shifted = same_start and not any(are_same(inputs[0][0], later) for later in inputs[0][1:])
    if not (alike(batches) and whole if any(batches) else alike(inputs) or shifted):
        return None
    first = trial.logs[0].steps[0]
    if compared > 1 and all(alike([first.inputs, step.inputs]) for step in trial.logs[0].steps[1:compared]):
        return None  # placeholder data, whose samples are all equal
    seen = f"For {plural(compared, 'step')} all {len(trial.logs)} ranks got the same data"
    if not any(batches) and not alike(inputs):
        seen = f"All {len(trial.logs)} ranks began with the same batch, so they read the same sequence of batches"
    loader = trial.logs[0].loader
    lines = [(loader.created_at, "makes the loader"), (loader.site, "reads it")] if loader else []
    advice = "Add each rank's number to the seed that picks its batches."
    if loader and loader.is_stream:
        advice = (
            "An IterableDataset takes no sampler, so split the stream in `__iter__`: let each rank keep every "
            "`world_size`-th item, starting at its own rank. Give all ranks the same number of batches."
        )
    elif loader:
        advice = "Pass `sampler=DistributedSampler(dataset)` instead of `shuffle`, and call `set_epoch` each epoch."
    return Finding(
        "ddp-same-data",
        "Every rank trains on the same batches",
        f"{seen}. The extra ranks only repeat the work of the first.",
        locations=locate(lines) or locate_calls(first.trace),
        fixes=restructure(advice),
    )


def same_order(evidence: Evidence) -> Finding | None:
    """Advice, never a fault by itself."""
    if not (site := evidence.trial.logs[0].same_order):
        return None
    return Finding(
        "ddp-set-epoch",
        "`set_epoch` is not called, so every epoch has the same order",
        locations=locate([(site, "starts an epoch")]),
        fixes=[Fix("set-epoch", summary="Call `sampler.set_epoch(epoch)` before each epoch.")],
    )
