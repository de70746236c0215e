"""Mistakes in the training loop that raise no error."""

from collections import defaultdict
from itertools import combinations

from trainkit.gradients.diagnosis.evidence import Evidence, locate, named, restructure
from trainkit.gradients.records import Mistake, WorkerDraw
from trainkit.report import Finding, Fix

# By id, in order of harm: the headline, the reason, and the fix.
_WORDS = {
    "optimizer-misses-params": (
        "The optimizer holds parameters that the model no longer uses",
        "The model, or a part of it, was rebuilt or wrapped after the optimizer was made. {names} {get} gradients, "
        "but no optimizer updates them.",
        "Create the optimizer after the model has its final form.",
    ),
    "grads-discarded": (
        "Gradients are cleared before the optimizer uses them",
        "In each step, `zero_grad` deletes the result of a backward pass that nothing has read.",
        "Call `zero_grad()` right after `optimizer.step()`.",
    ),
    "grads-not-cleared": (
        "Gradients are never cleared between steps",
        "PyTorch adds each new gradient to the old one, so every step also applies all the earlier gradients.",
        "Call `optimizer.zero_grad()` after each `optimizer.step()`.",
    ),
    "not-finite": (
        "In step {step}, {what} becomes NaN or infinite",
        "The optimizer then uses it, and the weights do not recover.",
        "Guard that operation: clamp a divisor or the argument of `log` and `sqrt`, and handle empty masks. If the "
        "loss grew from step to step, lower the learning rate.",
    ),
    "trains-in-eval": (
        "The whole model is in eval mode while it is trained",
        "In eval mode, dropout is off and BatchNorm does not update its statistics. This was seen in step {step}.",
        "Call `model.train()` after each validation, and before the first step.",
    ),
}
IDS = (*_WORDS, "workers-repeat-random")


def mistakes(evidence: Evidence) -> list[Finding]:
    trial, found = evidence.trial, []
    for id in ["not-finite"] if trial.is_built_in else _WORDS:
        if seen := [mistake for log in trial.logs for mistake in log.mistakes if mistake.id == id]:
            found.append(_finding(min(seen, key=lambda each: (each.step, each.what != "the loss")), evidence))
    return [*found, *filter(None, [_repeated_draws(evidence)])]


def _finding(mistake: Mistake, evidence: Evidence) -> Finding:
    names, sites = list(mistake.names), list(mistake.sites)
    words = {"step": mistake.step + 1, "what": mistake.what, "get": "gets" if len(names) == 1 else "get"}
    words["names"] = named(names) if names else "Its parameters"
    headline, why, advice = (text.format(**words) for text in _WORDS[mistake.id])
    if mistake.id == "not-finite" and evidence.origin:
        site, operation = evidence.origin
        note = f"first produced here, by {operation}" if operation else "its input already holds such a value"
        sites.insert(0, (site, note))
    return Finding(mistake.id, headline, why, names, locate(sites), {"step": mistake.step + 1}, restructure(advice))


def _repeated_draws(evidence: Evidence) -> Finding | None:
    log = evidence.trial.logs[0]
    groups: dict[tuple[int, str], list[WorkerDraw]] = defaultdict(list)
    for draw in sorted(log.draws, key=lambda draw: draw.time):
        if log.loader and draw.dataset == log.loader.dataset:
            groups[draw.parent, draw.generator].append(draw)
    for draws in groups.values():
        last_two = [draw for draw in draws if draw.worker == 0][-2:]
        if any(one.worker != other.worker and _are_alike(one, other) for one, other in combinations(draws, 2)):
            return _repeated(draws[0], "as each other", "Each worker gets a copy of this generator, in the same state.")
        if log.epoch_ended and len(last_two) == 2 and draws[0].continues and _are_alike(*last_two):
            return _repeated(
                draws[0], "in every epoch", "Each epoch starts new workers, with this generator in the same state."
            )
    return None


def _are_alike(one: WorkerDraw, other: WorkerDraw) -> bool:
    return one.before == other.before and (one.continues or one.after == other.after)


def _repeated(draw: WorkerDraw, how: str, why: str) -> Finding:
    name = draw.generator.removesuffix(".").removesuffix(".rand")
    advice = "Seed it in `worker_init_fn` from `torch.initial_seed() % 2**32`, which differs for each worker and epoch."
    return Finding(
        "workers-repeat-random",
        f"The DataLoader workers draw the same random numbers {how}",
        f"{why} So the random augmentations repeat.",
        [name],
        locate([(draw.site, f"draws from `{name}`")]),
        fixes=[Fix("seed-each-worker", summary=advice)],
    )
