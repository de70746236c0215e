"""Checks the lessons' exercises. Each function runs the learner's code, and says whether it is right and why."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ParamSpec

import trainkit
from trainkit.errors import BadInput
from trainkit.exhibits import Curves, Exhibit, Lanes
from trainkit.lessons import allocator
from trainkit.lessons.checkpoint_cost import compare_costs
from trainkit.report import Report
from trainkit.run.handle import Run
from trainkit.units import format_bytes

SAME_PEAK = 1.05  # peaks within this ratio look equal in a plot
RESERVED_TO_ALLOCATED = 1.1
DETECTOR_GPU, FEWEST_BOXES = "16GiB", 50
LOWEST_GAIN, HIGHEST_GAIN = 0.8, 1.2
SEPARATE_LARGE_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": "65536"}

Function = Callable[..., Any]
Arguments = ParamSpec("Arguments")


class _NoAnswer(Exception):
    """A run was stopped, or failed for a reason that the exercise is not about. It carries the report to show."""


def _exercise(check: Callable[Arguments, Report]) -> Callable[Arguments, Report]:
    @wraps(check)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Report:
        try:
            return check(*args, **kwargs)
        except _NoAnswer as ended:
            return ended.args[0]

    return checked


@_exercise
def frozen_stem(guess: str | None, make_model: Function, make_batch: Function) -> Report:
    reasons = {
        "trains": "The backward pass reaches the code inside the checkpoint.",
        "gets no gradient": "No input of the reentrant checkpoint has `requires_grad=True`, so the backward pass "
        "skips the code inside it. `use_reentrant=False` fixes that.",
    }
    return _mark_guess(guess, "The backbone", reasons, "checkpoint-no-grad", make_model, make_batch)


@_exercise
def lowest_peak(
    guess: int | None, make_stack: Function, make_batch: Function, sizes: Sequence[int] = (1, 2, 4, 8)
) -> Report:
    _require_guess(guess, sizes)
    seen = _report(compare_costs({f"groups of {size}": partial(make_stack, size) for size in sizes}, make_batch))
    peaks: dict[Any, int] = {size: seen.facts[f"groups of {size}"]["peak_bytes"] for size in sizes}
    best = min(peaks, key=peaks.__getitem__)
    is_right = peaks[guess] <= SAME_PEAK * peaks[best]
    why = f"Groups of {best} have the lowest peak, {format_bytes(peaks[best])}."
    if guess != best:
        why += f" Groups of {guess} need {'almost the same, ' * is_right}{format_bytes(peaks[guess])}."
    rule = "Memory holds the inputs of the checkpoints, and the activations of the one group that is recomputed."
    return _mark(is_right, f"{why} {rule}", seen)


@_exercise
def three_in_one(guess: str | None, make_model: Function, make_batch: Function) -> Report:
    reasons = {
        "works": "Each hook is called once. One backward pass adds up all the uses of a parameter before it calls "
        "the hook, so only the number of reentrant checkpoints matters.",
        "fails": "A parameter is used in more than one backward pass, so its hook is called more than once.",
    }
    return _mark_guess(guess, "It", reasons, "ddp-ready-twice", make_model, make_batch)


@_exercise
def contrast(make_model: Function, make_views: Function, step: Function) -> Report:
    seen = _report(trainkit.check(make_model, make_views, step, fixes=False), "ddp-ready-twice")
    job = {"make_model": make_model, "make_batch": make_views, "step": step}
    frames, change = _result(_frames_and_change, job)
    if len(frames) > 1:
        why = f"The step calls the model {len(frames)} times, so it makes {sum(frames)} checkpoints. Call it once."
    elif sum(frames) > 1:
        why = f"The step calls the model once, but with {frames[0]} frames, and each frame has its own checkpoint. "
        why += "Which dimension is the batch?"
    elif _found(seen, "ddp-ready-twice"):
        why = f"{seen.findings[0].headline}."
    elif change:
        why = f"The error is gone, but {change}."
    else:
        return _mark(True, "The step has one checkpoint, and it computes the same loss and gradients.", seen)
    return _mark(False, why, seen)


def _frames_and_change(job: dict[str, Any]) -> tuple[list[int], str]:
    """The number of frames in each call of the model. If there is only one frame, also how the results changed."""
    import torch

    from trainkit.lessons.same_work import difference, of_training

    def joined(model: Function, views: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.sub(*model(torch.cat(list(views), dim=1)).chunk(2)).square().mean()

    def count(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        frames.append(len(args[0] if args else kwargs["clip"]))

    frames: list[int] = []
    model = job["make_model"]()
    model.register_forward_pre_hook(count, with_kwargs=True)
    job["step"](torch.nn.parallel.DistributedDataParallel(model), job["make_batch"]())
    return frames, "" if sum(frames) > 1 else difference(of_training(job), of_training(job | {"step": joined}))


@_exercise
def warm_up(train: Function, lengths: Iterable[int], curriculum: Sequence[int]) -> Report:
    lengths, longest = list(lengths) if isinstance(lengths, Iterable) else [], max(curriculum)
    if not lengths or not all(isinstance(frames, int) and frames > 0 for frames in lengths):
        return _mark(False, "`lengths` must be a list with the number of frames in each step, like `curriculum`.")
    without_one = [lengths[:index] + lengths[index + 1 :] for index in range(len(lengths))]
    if list(curriculum) not in [lengths, *without_one]:
        return _mark(False, "Keep all the steps of `curriculum` in their order, and add at most one step.")
    seen = _observe(train, lengths=lengths)
    if seen.facts["out_of_memory"]:
        return _mark(False, f"It runs out of memory at step {seen.facts['steps']}.", seen)
    # Compare with what the curriculum needs. Otherwise one huge clip would pass, because it raises both figures.
    needed = _observe(train, lengths=[longest]).facts["peak_allocated_bytes"]
    ratio = round(seen.facts["peak_reserved_bytes"] / needed, 3)
    if is_right := ratio < RESERVED_TO_ALLOCATED:
        why = f"That is less than {RESERVED_TO_ALLOCATED}, because the later clips reuse the first step's segments."
    elif lengths[0] > longest:
        why = f"The first step has {lengths[0]} frames, and the longest real clip has only {longest}."
    else:
        why = "Longer clips do not fit in the first step's segments. Which first step would make segments for them all?"
    return _mark(is_right, f"It reserves {ratio:.3f} times what the longest clip needs. {why}", seen)


@_exercise
def fewer_boxes(train: Function, most_boxes: int) -> Report:
    if not isinstance(most_boxes, int) or most_boxes < FEWEST_BOXES:
        return _mark(False, f"`most_boxes` must be a whole number, {FEWEST_BOXES} or more.")
    seen = _observe(train, card=DETECTOR_GPU, most_boxes=most_boxes)
    if seen.facts["out_of_memory"]:
        request = format_bytes(seen.facts["failed_request_bytes"])
        return _mark(False, f"It runs out of memory at step {seen.facts['steps']}, on a tensor of {request}.", seen)
    return _mark(True, "It finishes. The largest tensor is now small enough to fit in every step.", seen)


@_exercise
def bounded_cache(make_dataset: Function) -> Report:
    from torch.utils.data import DataLoader

    problem = _result(_problem_with_cache, make_dataset)
    seen = _wait(trainkit.watch(lambda: DataLoader(make_dataset(), batch_size=8), epochs=4, prove=False))
    if problem:
        return _mark(False, problem, seen)
    _require_healthy(seen)
    return _mark(True, "The cache is full after one epoch and does not change. The gain is still random.", seen)


def _problem_with_cache(make_dataset: Function) -> str:
    """Read two epochs. Each sample must be its own cached spectrogram, multiplied by a new gain."""
    import torch

    dataset = make_dataset()
    first = [dataset[index].clone() for index in range(len(dataset))]
    cached = [each.clone() for each in dataset.cache.values()]
    second = [dataset[index].clone() for index in range(len(dataset))]
    if len(dataset.cache) > len(cached):
        return (
            f"The cache still grows. It has {len(cached)} entries after one epoch, and {len(dataset.cache)} after two."
        )
    if len(cached) != len(dataset):
        return f"The cache must hold {len(dataset)} spectrograms, one for each sample. It holds {len(cached)}."
    if not all(map(torch.equal, cached, dataset.cache.values())):
        return "Reading a sample changes its cached spectrogram, so the changes add up from epoch to epoch."
    if sum(map(torch.equal, first, second)) > len(dataset) / 2:
        return "The cache no longer grows, but samples are the same in every epoch. The gain must stay random."
    for sample, spectrogram in zip([*first, *second], cached * 2, strict=True):
        gain = float(sample.sum() / spectrogram.sum())
        is_scaled = sample.shape == spectrogram.shape and sample.allclose(spectrogram * gain, rtol=1e-3)
        if not (is_scaled and LOWEST_GAIN - 1e-3 <= gain <= HIGHEST_GAIN + 1e-3):
            return "The cache no longer grows, but a sample is not its spectrogram multiplied by `gain`."
    return ""


@_exercise
def kept_vectors(loader: Any, step: Function) -> Report:
    problem = _result(_problem_with_vectors, loader, step)
    seen = _wait(trainkit.watch(loader, step, epochs=3, prove=False, env=SEPARATE_LARGE_BLOCKS))
    return _mark(not problem, problem or "The same vectors are stored, and the rest of `hidden` is freed.", seen)


def _problem_with_vectors(loader: Any, step: Function) -> str:
    import torch

    names, batches = step.__globals__, list(loader)[:2]
    names["vectors"] = []  # it is missing if the step does not use it
    for tokens in batches:
        step(tokens)
    kept = [torch.as_tensor(each) for each in names["vectors"]]
    expected = names["encoder"](torch.cat(batches))[:, 0].flatten()
    if not kept or torch.cat([each.flatten() for each in kept]).tolist() != expected.tolist():
        return "The step must store the vector of each sentence's first token."
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in kept}
    if sum(storages.values()) > sum(each.numel() * each.element_size() for each in kept):
        return "What you store is a view, so it keeps the vectors of other tokens in memory too."
    return ""


def _mark_guess(guess: str | None, subject: str, reasons: Mapping[str, str], fault: str, *job: Function) -> Report:
    """`reasons` has two outcomes: that of a healthy job, and then that of one in which `check` finds `fault`."""
    _require_guess(guess, reasons)
    make_model, make_batch = job
    seen = _report(trainkit.check(make_model, make_batch, fixes=False), fault)
    if_healthy, if_faulty = reasons
    outcome = if_faulty if _found(seen, fault) else if_healthy
    return _mark(guess == outcome, f"{subject} {outcome}. {reasons[outcome]}", seen)


def _require_guess(guess: object, choices: Mapping[str, str] | Sequence[int]) -> None:
    listed = " or ".join(f"`{choice!r}`" for choice in choices)
    if guess is None:
        raise _NoAnswer(Report("exercise", "inconclusive", f"Set `guess` to {listed}, and run the cell again."))
    if guess not in list(choices):
        raise BadInput(f"guess must be {listed.replace('`', '')}, not {guess!r:.80}")


def _wait(run: Run) -> Report:
    seen = run.wait()
    if run.state == "stopped":
        raise _NoAnswer(Report("exercise", "inconclusive", "Stopped. Run the cell again to check your answer."))
    return seen


def _require_healthy(seen: Report) -> None:
    if seen.verdict == "faulty":
        raise _NoAnswer(replace(seen, verb="exercise", summary=f"Something else went wrong. {seen.summary}"))
    if seen.verdict != "healthy":
        raise _NoAnswer(replace(seen, summary=f"Your answer could not be checked. {seen.summary}"))


def _report(run: Run, expected_fault: str = "") -> Report:
    if not _found(seen := _wait(run), expected_fault):
        _require_healthy(seen)
    return seen


def _result(fn: Function, *args: Any) -> Any:
    return _report(trainkit.launch(fn, *args, device="cpu")).results[0]


def _observe(train: Function, **options: Any) -> Report:
    if not (seen := _wait(allocator.observe(train, **options))).facts:
        _require_healthy(seen)
    return seen


def _found(seen: Report, finding_id: str) -> bool:
    return any(finding.id == finding_id for finding in seen.findings)


def _mark(is_right: bool, why: str, seen: Report | None = None) -> Report:
    """Shows the run's picture. Its findings are left out, because their fix would reveal the answer."""
    marked = Report("exercise", "healthy" if is_right else "faulty", why)
    if seen is None:
        return marked
    shown: list[Exhibit] = [*(each for finding in seen.findings for each in finding.exhibits), *seen.exhibits]
    pictures: list[Exhibit] = [replace(each, folded=False) for each in shown if isinstance(each, Curves | Lanes)]
    return replace(marked, basis=seen.basis, exhibits=pictures[:1])
