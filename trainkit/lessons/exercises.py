"""Marks the lessons' exercises. Each runs the learner's code, and says whether it is right and why."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import trainkit
from trainkit.errors import BadInput
from trainkit.exhibits import Curves, Exhibit, Lanes
from trainkit.lessons import allocator
from trainkit.lessons.checkpoint_cost import compare_costs
from trainkit.report import Report
from trainkit.units import format_bytes

RESERVED_TO_ALLOCATED = 1.1
DETECTOR_CARD, FEWEST_BOXES = "16GiB", 50
SEPARATE_LARGE_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": "65536"}

Function = Callable[..., Any]


def frozen_stem(guess: str | None, make_model: Function, make_batch: Function) -> Report:
    reasons = {
        "trains": "Something that goes into the checkpoint requires a gradient, so backward enters it.",
        "gets no gradient": "Nothing that goes into the reentrant checkpoint requires a gradient, so backward never "
        "enters it. `use_reentrant=False` cures that.",
    }
    return _mark_guess(guess, "The backbone", reasons, "checkpoint-no-grad", make_model, make_batch)


def lowest_peak(guess: int | None, make_stack: Function, make_batch: Function) -> Report:
    sizes = (1, 2, 4, 8)
    if waiting := _ask(guess, sizes):
        return waiting
    seen = compare_costs({f"groups of {size}": partial(make_stack, size) for size in sizes}, make_batch).wait()
    if seen.verdict != "healthy":
        return _unmarked(seen)
    peak, best = min((seen.facts[f"groups of {size}"]["peak_bytes"], size) for size in sizes)
    why = "The peak is every checkpoint's input, plus the inside of the one group that backward is rebuilding."
    return _mark(guess == best, f"Groups of {best} have the lowest peak, {format_bytes(peak)}. {why}", seen)


def three_in_one(guess: str | None, make_model: Function, make_batch: Function) -> Report:
    reasons = {
        "works": "One inner backward pass adds up all the uses, and each hook fires once. Count checkpoints, not uses.",
        "fails": "A parameter sits under more than one reentrant checkpoint, so its hook fires more than once.",
    }
    return _mark_guess(guess, "It", reasons, "ddp-ready-twice", make_model, make_batch)


def contrast(make_model: Function, make_views: Function, step: Function) -> Report:
    seen = trainkit.check(make_model, make_views, step, fixes=False).wait()
    if _found(seen, "ddp-ready-twice"):
        return _mark(False, "Two forwards share one backward pass, so the backbone is under two checkpoints.", seen)
    if seen.verdict != "healthy":
        return _unmarked(seen)
    job = {"make_model": make_model, "make_batch": make_views, "step": step}
    compared = trainkit.launch(_changed_contrast, job, device="cpu").wait()
    if compared.verdict != "healthy":
        return _unmarked(compared)
    if change := compared.results[0]:
        return _mark(False, f"The error is gone, but {change}.", seen)
    return _mark(True, "One forward has one checkpoint, and the loss and gradients are what they were.", seen)


def _changed_contrast(job: dict[str, Any]) -> str:
    import torch

    from trainkit.lessons.same_work import difference, of_training

    def joined(model: Function, views: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.sub(*model(torch.cat(list(views), dim=1)).chunk(2)).square().mean()

    return difference(of_training(job), of_training(job | {"step": joined}))


def warm_up(train: Function, lengths: Iterable[int], curriculum: Sequence[int]) -> Report:
    lengths = list(lengths)
    without_one = [lengths[:index] + lengths[index + 1 :] for index in range(len(lengths))]
    if list(curriculum) not in [lengths, *without_one]:
        return Report("exercise", "faulty", "The clips have to keep their order, with at most one step added.")
    seen = allocator.observe(train, lengths=lengths).wait()
    if not seen.facts or seen.facts["out_of_memory"]:
        return _unmarked(seen)
    # Against the curriculum's own need, or one huge clip would pass by raising both figures.
    needed = allocator.observe(train, lengths=[max(curriculum)]).wait().facts["peak_allocated_bytes"]
    ratio = seen.facts["peak_reserved_bytes"] / needed
    is_right = ratio < RESERVED_TO_ALLOCATED
    why = (
        "Every clip fits in the first segments." if is_right else "What would let every clip reuse the first segments?"
    )
    return _mark(is_right, f"It reserves {ratio:.2f} times what the longest clip needs. {why}", seen)


def fewer_boxes(train: Function, most_boxes: int) -> Report:
    if not isinstance(most_boxes, int) or most_boxes < FEWEST_BOXES:
        return Report("exercise", "faulty", f"Match a whole number of boxes at a time, {FEWEST_BOXES} or more.")
    seen = allocator.observe(train, card=DETECTOR_CARD, most_boxes=most_boxes).wait()
    if not seen.facts:
        return _unmarked(seen)
    if seen.facts["out_of_memory"]:
        why = "The largest tensor is still too large for what the stranded memory leaves."
        return _mark(False, f"It runs out of memory at step {seen.facts['steps']}. {why}", seen)
    return _mark(True, "It finishes. With its largest tensor bounded, there is always room for another segment.", seen)


def bounded_cache(make_dataset: Function) -> Report:
    from torch.utils.data import DataLoader

    seen = trainkit.watch(lambda: DataLoader(make_dataset(), batch_size=8), epochs=4, prove=False).wait()
    if seen.facts.get("growth") == "leak":
        return _mark(False, "It still leaks: no key comes up twice, so the cache grows in every epoch.", seen)
    if seen.verdict != "healthy":
        return _unmarked(seen)
    read = trainkit.launch(_what_two_readings_lost, make_dataset, device="cpu").wait()
    if read.verdict != "healthy":
        return _unmarked(read)
    if problem := read.results[0]:
        return _mark(False, f"The leak is gone, but {problem}.", seen)
    return _mark(True, "The cache is full after one epoch, and the gain still varies.", seen)


def _what_two_readings_lost(make_dataset: Function) -> str:
    """Two readings of one sample should be one spectrogram, with two gains."""
    dataset = make_dataset()
    first, second = dataset[0].clone(), dataset[0]
    if first.equal(second):
        return "so is the random gain"
    return "" if (first / first.sum()).allclose(second / second.sum(), rtol=1e-3) else "so is the cache"


def kept_vectors(loader: Any, step: Function) -> Report:
    seen = trainkit.watch(loader, step, epochs=3, prove=False, env=SEPARATE_LARGE_BLOCKS).wait()
    if _found(seen, "pinned-views"):
        return _mark(False, "Each vector is a view, which keeps the vectors of all its sentence's tokens.", seen)
    if seen.verdict == "inconclusive" or not all("growth" in finding.facts for finding in seen.findings):
        return _unmarked(seen)
    counted = trainkit.launch(_keeps_one_vector_each, loader, step, device="cpu").wait()
    if counted.results != [True]:
        return _mark(False, "The step has to keep one vector for each sentence.", seen)
    return _mark(True, "A copy owns only its own numbers, and lets the other tokens' vectors go.", seen)


def _keeps_one_vector_each(loader: Any, step: Function) -> bool:
    import torch

    tokens = next(iter(loader))
    step(tokens)
    kept = step.__globals__.get("vectors", [])
    return bool(kept) and torch.as_tensor(kept[-1]).shape[:-1] == (len(tokens),)


def _mark_guess(guess: str | None, subject: str, reasons: Mapping[str, str], fault: str, *job: Function) -> Report:
    """`reasons` has two outcomes: that of a healthy job, and then that of one in which `check` finds `fault`."""
    if waiting := _ask(guess, reasons):
        return waiting
    make_model, make_batch = job
    seen = trainkit.check(make_model, make_batch, fixes=False).wait()
    if seen.verdict != "healthy" and not _found(seen, fault):
        return _unmarked(seen)
    if_healthy, if_faulty = reasons
    outcome = if_faulty if _found(seen, fault) else if_healthy
    return _mark(guess == outcome, f"{subject} {outcome}. {reasons[outcome]}", seen)


def _ask(guess: object, choices: Mapping[str, str] | Sequence[int]) -> Report | None:
    listed = " or ".join(f"`{choice!r}`" for choice in choices)
    if guess is None:
        return Report("exercise", "inconclusive", f"Set `guess` to {listed}, and run the cell again.")
    if guess not in list(choices):
        raise BadInput(f"guess must be {listed.replace('`', '')}, not {guess!r:.80}")
    return None


def _found(seen: Report, finding_id: str) -> bool:
    return any(finding.id == finding_id for finding in seen.findings)


def _mark(is_right: bool, why: str, seen: Report) -> Report:
    """With the run's picture, but not its findings, whose fix would give the answer away."""
    shown: list[Exhibit] = [*(each for finding in seen.findings for each in finding.exhibits), *seen.exhibits]
    pictures: list[Exhibit] = [replace(each, folded=False) for each in shown if isinstance(each, Curves | Lanes)]
    return Report("exercise", "healthy" if is_right else "faulty", why, seen.basis, exhibits=pictures[:1])


def _unmarked(seen: Report) -> Report:
    """Something else happened, such as a typo or Stop, and the run's own report says what."""
    if seen.verdict == "faulty":
        return replace(seen, verb="exercise", summary=f"Something else went wrong. {seen.summary}")
    return replace(seen, verdict="inconclusive", summary=f"Not marked. {seen.summary}")
