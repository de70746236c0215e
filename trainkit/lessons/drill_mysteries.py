"""The drills' jobs: what the learner is told, the hints, and one edit that is known to work."""

import random
from dataclasses import dataclass, replace
from importlib.resources import files
from string import Template

GPU_SIZE, GPU_STEPS = "8GiB", 16
_GPU = f"The GPU has 8 GiB, and an epoch is {GPU_STEPS} steps."
_USE_CHECK = "`tk.check(drill.source)` checks whether the gradients are correct on two ranks."
_USE_FIT = f'`tk.fit(drill.source, gpu="{GPU_SIZE}", steps={GPU_STEPS})` shows what uses the GPU memory.'
_USE_WATCH = "`tk.watch(drill.source)` shows whether RAM keeps growing, and why."
_NON_REENTRANT = ("use_reentrant=True", "use_reentrant=False")
_VARIATIONS = {
    "block": ["backbone", "trunk", "encoder", "body"],
    "head": ["head", "readout", "projection", "output"],
    "kept": ["history", "store", "collected", "bank"],
    "width": ["16", "24", "32", "48"],
    "depth": ["2", "3", "4"],
}


@dataclass(frozen=True)
class Mystery:
    name: str  # of its code in drill_jobs
    verb: str  # that judges an answer
    ticket: str
    hints: tuple[str, ...]
    edit: tuple[str, str] | None  # None for a healthy job
    code: str = ""

    @property
    def solved_code(self) -> str:
        return self.code.replace(*self.edit) if self.edit else self.code


MYSTERIES = [
    Mystery(
        "masked_layers",
        "check",
        "We added a padding mask to the tagger, and now it crashes in the first step. Keep the checkpoints.",
        (
            _USE_CHECK,
            "Which function rejects the keyword?",
            "Only one version of `checkpoint` passes keywords to the function.",
        ),
        _NON_REENTRANT,
    ),
    Mystery(
        "frozen_input",
        "check",
        "Nothing crashes, but since we froze the embedding the loss falls very slowly. Keep the checkpoint.",
        (
            _USE_CHECK,
            "Which parameters get a gradient?",
            "A reentrant checkpoint needs an input that requires a gradient.",
        ),
        _NON_REENTRANT,
    ),
    Mystery(
        "two_views",
        "check",
        "The matcher trains on one GPU and crashes on two. Keep the checkpoint.",
        (
            _USE_CHECK,
            "How often does `$block` run in one step?",
            "Each reentrant checkpoint runs its own backward pass.",
        ),
        _NON_REENTRANT,
    ),
    Mystery(
        "head_in_loss",
        "check",
        "We copied the DDP settings from another project. The error mentions checkpointing, which we do not use.",
        (_USE_CHECK, "Is `$head` used inside `forward`?", "Is any parameter really unused?"),
        ("find_unused_parameters=True", "find_unused_parameters=False"),
    ),
    Mystery(
        "layers_once",
        "check",
        "I read that reentrant checkpoints in a loop give wrong gradients under DDP. Is this job affected?",
        (_USE_CHECK, "In how many checkpoints is each parameter used?"),
        None,
    ),
    Mystery(
        "teacher",
        "fit",
        f"The student model is small, but distillation runs out of memory. Keep the batch size. {_GPU}",
        (
            _USE_FIT,
            "Which model's activations fill the GPU?",
            "The activations are already saved when `detach()` runs.",
        ),
        ("        target = self.teacher(x)", "        with torch.no_grad():\n            target = self.teacher(x)"),
    ),
    Mystery(
        "kept_scores",
        "fit",
        f"The job runs out of memory after a few steps. `predictions()` must keep working. {_GPU}",
        (
            _USE_FIT,
            "Does allocated memory grow, or only reserved memory?",
            "How much of `logits` does `predictions` need?",
        ),
        ("logits.detach()", "logits.argmax(-1)"),
    ),
    Mystery(
        "longer_clips",
        "fit",
        f"nvidia-smi shows a nearly full GPU, and our log shows much less. Will the epoch finish? {_GPU}",
        (
            _USE_FIT,
            "Compare allocated and reserved memory.",
            "What does PyTorch do with its cache when the GPU is full?",
        ),
        None,
    ),
    Mystery(
        "running_total",
        "watch",
        "Validation stores one number, and the model is in eval mode, but RAM grows. `result()` must keep working.",
        (_USE_WATCH, "What is the type of the running total?", "`eval()` does not turn gradients off."),
        ("+= loss", "+= loss.item()"),
    ),
    Mystery(
        "jittered_cache",
        "watch",
        "RAM grows in every epoch, although the cache should be full after the first one.",
        (_USE_WATCH, "Which process grows?", "Is a cache key ever used twice?"),
        ("self.$kept.setdefault(key, self.compute(*key))", "self.compute(*key)"),
    ),
    Mystery(
        "shared_array",
        "watch",
        "`top` shows the whole dataset's size for every worker. Will more workers use up the RAM?",
        (_USE_WATCH, "`top` shows RSS, which counts shared memory again for each process."),
        None,
    ),
]


def deal(number: int, seed: int) -> Mystery:
    """The `number`th mystery, from 1, of an order that the seed shuffles, with names and sizes that it picks."""
    mystery = random.Random(seed).sample(MYSTERIES, len(MYSTERIES))[number - 1]
    chance = random.Random(f"{seed} {mystery.name}")
    values = {name: chance.choice(options) for name, options in _VARIATIONS.items()}

    def fill(text: str) -> str:
        return Template(text).substitute(values)

    code = (files("trainkit.lessons") / "drill_jobs" / f"{mystery.name}.txt").read_text()
    edit = mystery.edit and (fill(mystery.edit[0]), fill(mystery.edit[1]))
    return replace(mystery, code=fill(code), hints=tuple(map(fill, mystery.hints)), edit=edit)
