"""The tools' flags, which the command and the cell magic share."""

import argparse
from typing import Any, NamedTuple, NoReturn

from trainkit.errors import BadInput


class Tool(NamedTuple):
    description: str
    operand: str  # as the command's usage line names it
    operand_help: str
    operand_count: str | None = "?"  # argparse's `nargs`


JOB = "FILE"  # a tool with this operand also takes `-- COMMAND`, and a cell
_JOB_HELP = "a model, a training script or a notebook. Put its arguments after --. With no file, put a command after --"
VERBS = {
    "diagnose": Tool("run check, fit and watch on one job, and give one report", JOB, _JOB_HELP),
    "check": Tool("check a job's gradients under DDP and its training loop, and test the fixes", JOB, _JOB_HELP),
    "watch": Tool(
        "find out whether host memory keeps growing, and which variable holds it",
        JOB,
        "a training script or a notebook. With no file, give --pid, or a command after --",
    ),
    "fit": Tool("estimate the GPU memory that a job needs. This needs no GPU", JOB, _JOB_HELP),
    "explain": Tool(
        "find the cause of a failure in a log",
        "LOG",
        "a log, a folder of logs or a notebook, or - for standard input",
        "+",
    ),
    "replay": Tool(
        "open a CUDA memory snapshot, and replay it with other settings",
        "SNAPSHOT",
        "a file from torch.cuda.memory._dump_snapshot",
        None,
    ),
}
JOB_VERBS = tuple(name for name, tool in VERBS.items() if tool.operand == JOB)
_WATCH_EPILOG = (
    "A command after `--` is your real job, and runs as it does under `time`: it has your terminal, and trainkit "
    "exits with its status. If --seconds or --memory-limit ends it, the status is the verdict's."
)


class _AddRemedy(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, option: object = None) -> None:
        so_far = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, so_far is True or [*(so_far or ()), value])


_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": float, "metavar": "SECONDS"}
_ON: dict[str, Any] = {"action": "store_true"}
_ON_OR_OFF: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
# Each flag, the tools that take it, its help, and how argparse reads it.
_FLAGS: list[tuple[str, str, str, dict[str, Any]]] = [
    ("--gpu", "diagnose fit replay", "a GPU's name, such as T4, or a size, such as 24GiB", {"metavar": "GPU"}),
    (
        "--input-shape",
        "diagnose check fit",
        "for a model with no data: one sample's shape, such as 3,224,224",
        {"metavar": "SHAPE"},
    ),
    ("--batch-size", "diagnose fit", "estimate GPU memory for batches of this size", _COUNT),
    ("--steps", "diagnose check", "how many optimizer steps to compare (default: 8)", _COUNT),
    ("--steps", "fit", "the least number of optimizer steps to trace (default: 3)", _COUNT),
    (
        "--ranks",
        "check",
        "how many processes to train on (default: 2). torchrun's own number is used if there is one",
        _COUNT,
    ),
    ("--no-fixes", "check", "find the cause, but do not test the fixes", {"dest": "fixes", "action": "store_false"}),
    ("--fake", "check", "use tensors that hold no data (default: only if the model is too large)", _ON_OR_OFF),
    ("--device", "check", "where to train (default: auto)", {"choices": ("auto", "cpu", "cuda")}),
    ("--autocast", "fit", "bfloat16, float16 or off (default: the source's AUTOCAST)", {"metavar": "DTYPE"}),
    ("--weights", "fit", "convert the model to bfloat16, float16 or float32 first", {"metavar": "DTYPE"}),
    ("--optimizer", "fit", "a class in torch.optim, AdamW-fused, SGD-momentum or AdamW8bit", {"metavar": "NAME"}),
    ("--checkpoint", "fit", "use activation checkpointing on the model's repeated blocks", _ON),
    ("--ddp", "fit", "count DDP's gradient buffers (default: if the source has DDP)", _ON),
    ("--cards", "fit", "the number of GPUs. The estimate is for one of them", _COUNT),
    ("--shard", "fit", "optimizer (ZeroRedundancyOptimizer) or full (FSDP2)", {"metavar": "HOW"}),
    ("--accumulate", "fit", "forward and backward passes in each optimizer step (default: 1)", _COUNT),
    ("--batch-dim", "fit", "the dimension that counts samples (default: from the DataLoader, or 0)", _COUNT),
    ("--conf", "fit replay", "allocator options, as in PYTORCH_CUDA_ALLOC_CONF", {"metavar": "OPTIONS"}),
    ("--context", "fit", "the memory that CUDA itself takes, if it cannot be measured", {"metavar": "SIZE"}),
    (
        "--no-measure",
        "fit",
        "estimate even if there is a GPU to measure on",
        {"dest": "measure", "action": "store_false"},
    ),
    ("--no-search", "diagnose fit", "do not search for the largest batch", {"dest": "search", "action": "store_false"}),
    ("--epochs", "watch", "how many epochs to run (default: until the result is clear)", _COUNT),
    ("--seconds", "watch", "the longest time to watch. A command is then ended", _SECONDS),
    ("--remedies", "watch", "run again with each DataLoader setting that might help", _ON),
    (
        "--remedy",
        "watch",
        "run again with one setting: no-workers, persistent-on, persistent-off, spawn or smaller-prefetch",
        {"dest": "remedies", "action": _AddRemedy, "metavar": "NAME"},
    ),
    (
        "--prove",
        "watch",
        "test the suggested edit in a temporary copy (default: yes, but not for a command)",
        _ON_OR_OFF,
    ),
    ("--ranks", "watch", "how many copies of the job will share one machine", _COUNT),
    ("--pid", "watch", "watch a job that is already running, without changing it", _COUNT),
    ("--timeout", "diagnose check fit", "the time limit for each run of the job (default: 600)", _SECONDS),
    (
        "--memory-limit",
        "diagnose check watch",
        "end the job if it uses more RAM than this, such as 8GiB",
        {"metavar": "SIZE"},
    ),
    (
        "--allow-network",
        "diagnose check fit watch",
        "let the job use the network while it trains, to stream its data",
        _ON,
    ),
    (
        "--torch-version",
        "explain",
        "the torch version that wrote the log (default: read from the log)",
        {"metavar": "X.Y"},
    ),
    ("--device", "replay", "which GPU to show, if the snapshot has several", _COUNT),
]


class Parser(argparse.ArgumentParser):
    """Raises instead of exiting. Flags that are not given are left out, so that the tool's defaults apply."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def parser_for(tool: str, entry_point: str) -> Parser:
    description = VERBS[tool].description
    parser = Parser(f"{entry_point} {tool}", f"{description[0].upper()}{description[1:]}.")
    parser.epilog = _WATCH_EPILOG if tool == "watch" else None
    for flag, tools, text, how in _FLAGS:
        if tool in tools.split():
            parser.add_argument(flag, help=text, **how)
    return parser
