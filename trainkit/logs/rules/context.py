"""What the whole log tells every rule: its torch version, and signs that mean nothing alone."""

import re
from dataclasses import dataclass

from trainkit.logs.rules.context_rules_versions import Version
from trainkit.logs.rules.tracebacks_rules_squeezed import Squeezed

CLUES = {
    "accelerate": (r"accelerate/?(accelerator|utils/?operations)\.py",),
    "adapters": ("enable_input_require_grads",),
    "checkpointing": ("checkpoint",),
    "checkpointing-on": (
        "gradient_checkpointing(=True|: ?True|_enable| True)",
        "--gradient_checkpointing(?!=?False)",
        "(with|use|using|enable|enabled|enabling) gradient checkpointing(?![=:]?False)",
        "use_reentrant",
    ),
    "distributed": (
        "DistributedDataParallel",
        r"parallel/?distributed\.py",
        "torch[./]distributed",
        "torchrun",
        "multiprocessing[./]spawn",
        "broadcast_buffers",
        r"strategies/?ddp\.py",
    ),
    # Not where PyTorch's own messages advise the flag or say that it was needless to.
    "find-unused-on": (
        r"find_unused_parameters=True(\)|,(?!to|and|this|but|which)| was specified)",
        "ddp_find_unused_parameters[=:]?True",
    ),
    "gathered-scalars": ("Was asked to gather along dimension 0, but all input tensors were scalars",),
    "lightning": ("your LightningModule", r"strategies/?ddp\.py", r"lightning/?(pytorch/?)?(trainer|loops)/"),
    "loader-worker": ("DataLoader worker", "in _worker_loop", "is killed by signal: Aborted"),
    "nccl-failed": ("NCCL error", "nccl(System|Remote|Internal|UnhandledCuda)Error"),
    "no-grad-warning": ("None of the inputs have requires_grad",),
    "no-expandable": ("expandable_segments not supported on this platform", "Lib site-packages", ":Users"),
    "port-taken": ("server socket has failed to listen on any local network address",),
    "stopped-on-purpose": (
        "DUE TO (TIME LIMIT|PREEMPTION|JOB REQUEUE)",
        "TERM_RUNLIMIT",
        "job killed: walltime",
        "death signal, shutting down workers",
    ),
    "traceback": (r"Traceback \(most recent call last\)",),
    "trainer": (r"transformers/?trainer\.py", "gradient_checkpointing_kwargs", "TrainingArguments"),
    "training": ("torch", "dataloader", "nccl", "epoch", "train"),
    "training-began": (r"loss[:=]? \d+\.\d",),
    "zero3": ("ZeRO-?3", "ZeRO stage 3", r"zero/?(stage3|partition_parameters|parameter_offload)\.py", r"stage: 3[,}]"),
}
OF_ONE_FAILURE = {"nccl-failed", "port-taken", "stopped-on-purpose"}  # these say nothing about a later run
# Too short to look for without spaces and case: "add parameters" holds "ddp", and "colorama" holds "lora".
_WORDS = {
    "distributed": re.compile("DDP"),
    "adapters": re.compile(r"L[oO]RA|Lora|lora(?<![a-pr-z]lora)(?![a-z])|peft|P(?:eft|EFT)"),
}


@dataclass(frozen=True)
class Context:
    torch: Version | None = None
    clues: frozenset[str] = frozenset()  # keys of CLUES, "few-words" and "failed-before"

    def has(self, release: Version) -> bool:
        """Whether what arrived in `release` may be advised: yes, unless torch is known to be older."""
        return self.torch is None or self.torch >= release


def clues_in(text: Squeezed, known: set[str]) -> set[str]:
    found = {name for name, phrases in CLUES.items() if name not in known and any(map(text.find, phrases))}
    return found | {name for name, word in _WORDS.items() if name not in known and word.search(text.raw)}
