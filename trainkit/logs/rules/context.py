"""What every rule may know about the whole log: its torch version, and clues such as "the job uses DDP"."""

import re
from dataclasses import dataclass

from trainkit.logs.rules.tracebacks import Squeezed

Version = tuple[int, int]

# The torch release that added each feature which a fix may need.
DEBUG_VARIABLE = (1, 9)
SET_STATIC_GRAPH = (1, 9)
MAX_SPLIT_SIZE = (1, 10)
USE_REENTRANT = (1, 11)
CHECKPOINT_KWARGS = (1, 13)
CHECKPOINT_DEBUG = (2, 1)
EXPANDABLE_SEGMENTS = (2, 1)
FORWARD_SYNC_BUFFERS = (2, 13)
LONGEST_PREFIX = 20  # characters of a package's name before "torch"

# `2.1`, `1.9.1+cu111`, `2.4.0a0+f70bd71`
_NUMBER = r"([0-9]\.[0-9]{1,2}(?:\.[0-9]{1,2})?(?:[a+.][a-z0-9.+]{0,30}[a-z0-9])?)(?![0-9])"
# The lines of collect_env and of the reports of transformers, accelerate, DeepSpeed, MMEngine and Lightning,
# and the answers to `torch.__version__` and `pip show torch`: `PyTorch version: 2.1.0`, `torch: 1.13.1`
_REPORTED = re.compile(
    r"torch(?:(?: version|\.?_{0,2}version_{0,2})(?: \([\w ?]{1,20}\))?[ .:=*`]{1,40}|: {1,40}"
    r"|\.__version__\)?\n|\nVersion: )['\"v]?" + _NUMBER,
    re.I,
)
# A row of `pip freeze`, `pip list` or `conda list`: `torch==2.1.0`, `[conda] pytorch   1.9.1`
_LISTED = re.compile(r"^(?:\[\w{3,5}\] |[ -]{1,4})?(?:py)?torch(?:==?| {2,60})" + _NUMBER, re.M)

# Patterns that show no failure by themselves, but help a rule to choose the cause or the fix.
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
        """Whether the job has the features of `release`. If its torch version is unknown, assume that it does."""
        return self.torch is None or self.torch >= release


def clues_in(text: Squeezed, known: set[str]) -> set[str]:
    found = {name for name, phrases in CLUES.items() if name not in known and any(map(text.find, phrases))}
    return found | {name for name, word in _WORDS.items() if name not in known and word.search(text.raw)}


def parse_version(text: str) -> Version | None:
    match = re.match(r"\s*v?([0-9]{1,2})\.([0-9]{1,3})(?![0-9])", text)
    return (int(match[1]), int(match[2])) if match else None


def reported_version(text: str) -> str | None:
    """The version in the first environment report. A version in a sentence is ignored: it may not be the job's."""
    for match in _REPORTED.finditer(text):
        package = re.search(r"[\w-]*$", text[max(0, match.start() - LONGEST_PREFIX) : match.start()])
        if package and package[0].lower() in ("", "py"):  # not functorch, gpytorch or open-clip-torch
            return match[1]
    return listed[1] if (listed := _LISTED.search(text)) else None
