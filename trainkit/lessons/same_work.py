"""Whether an edited job still does the work of the original. Deleting the work would also end a symptom.

This runs in a rank. A job is its globals: `make_model`, `make_batch` and `step`, or `make_loader`.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

TOLERANCE = 1e-3  # relative; summing in another order stays far below it
EPOCHS = 2  # the second shows what a cache has frozen
SAMPLE_ROWS, SAMPLE_TOKENS = 2, 8  # of a batch that was meant for a GPU

Job = dict[str, Any]


@dataclass
class Work:
    """What a correct fix does not change. The keys of `figures` are the names that messages use."""

    figures: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    gradients: list[tuple[str, torch.Tensor | None]] = field(default_factory=list)
    shapes: list[torch.Size] = field(default_factory=list)  # of the parameters
    recomputed: set[int] = field(default_factory=set)  # positions of the parameters that backward ran again


def of_training(job: Job) -> Work:
    model = _seeded(job["make_model"])
    return _one_step(job, DistributedDataParallel(model, **job.get("DDP", {})), model, _seeded(job["make_batch"]))


def of_gpu_job(job: Job, steps: int) -> Work:
    """Uses a small part of each batch, because a whole batch is too slow on a CPU."""

    def corner(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:SAMPLE_ROWS] if tensor.is_floating_point() else tensor[:SAMPLE_ROWS, ..., :SAMPLE_TOKENS]

    model, batch = _seeded(job["make_model"]), _seeded(job["make_batch"])
    work = _one_step(job, model, model, tree_map_only(torch.Tensor, corner, batch))
    work.figures = {"the shape of a batch": [torch.tensor(each.shape) for each in _tensors(batch)], **work.figures}
    if "predictions" in job:
        for _ in range(steps - 1):
            job["step"](model, tree_map_only(torch.Tensor, corner, job["make_batch"]()))
        work.figures["what `predictions()` returns"] = [torch.as_tensor(each) for each in job["predictions"]()]
    return work


def of_loading(job: Job) -> Work:
    loader = _seeded(job["make_loader"])
    if isinstance(loader, DataLoader) and loader.num_workers:  # how many workers there are changes the random draws
        loader = DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn)
    sums = []
    for _ in range(EPOCHS):
        for batch in loader:
            sums += [figure for each in _tensors(batch) for figure in (torch.tensor(each.shape), each.abs().sum())]
            job.get("step", id)(batch)
    figures = {"the number of epochs": [torch.tensor(job.get("EPOCHS") or 0)], "what the loader yields": sums}
    if "result" in job:
        figures["what `result()` returns"] = [torch.as_tensor(job["result"]()).detach()]
    return Work(figures)


def difference(yours: Work, expected: Work) -> str:
    """The first way in which the work has changed, as the end of a sentence, or nothing."""
    if yours.shapes != expected.shapes:
        return "the model no longer has the same parameters"
    for what, wanted in expected.figures.items():
        found = yours.figures.get(what, [])
        if len(found) != len(wanted) or not all(map(_is_close, found, wanted)):
            return f"{what} has changed"
    for (name, found_gradient), (_, gradient) in zip(yours.gradients, expected.gradients, strict=True):
        if found_gradient is None and gradient is not None:
            return f"`{name}` gets no gradient, so it would not train"
        if gradient is None and found_gradient is not None:
            return f"`{name}` gets a gradient, but it must stay frozen"
        if gradient is not None and found_gradient is not None and not _is_close(found_gradient, gradient):
            return f"the gradient of `{name}` has changed"
    if kept := sorted(expected.recomputed - yours.recomputed):
        return f"`{yours.gradients[kept[0]][0]}` is no longer checkpointed, which this job needs"
    return ""


def _one_step(job: Job, wrapped: torch.nn.Module, model: torch.nn.Module, batch: Any) -> Work:
    loss = job["step"](wrapped, batch)
    rerun: set[int] = set()

    def note_rerun(module: torch.nn.Module, _: object) -> None:
        rerun.update(map(id, module.parameters(recurse=False)))

    with torch.nn.modules.module.register_module_forward_pre_hook(note_rerun):
        loss.backward()
    named = list(model.named_parameters())
    return Work(
        {"the loss": [loss.detach()]},
        [(name, parameter.grad) for name, parameter in named],
        [parameter.shape for _, parameter in named],
        {position for position, (_, parameter) in enumerate(named) if id(parameter) in rerun},
    )


def seed() -> None:
    random.seed(0)
    torch.manual_seed(0)


def _seeded(make: Any) -> Any:
    seed()
    return make()


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))


def _is_close(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    if found.shape != wanted.shape:
        return False
    if not wanted.is_floating_point():
        return bool((found == wanted).all())
    return bool((found - wanted).norm() <= TOLERANCE * wanted.norm() + 1e-7)
