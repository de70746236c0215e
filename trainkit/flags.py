"""A verb's flags, which the command and the cell magic share.

The flags of `trainkit replay`.
The flags of `trainkit explain`.
The flags of `trainkit watch` and `%%trainkit watch`.
The flags of `trainkit fit`.
The flags of `trainkit check` and `%%trainkit check`.
The flags of `trainkit diagnose` and `%%trainkit`.
The verbs. Each has a folder: `verb.py` holds the function of its name, and `options.py` adds its flags.
"""

import argparse
from typing import NamedTuple, NoReturn

from trainkit.errors import BadInput


def add_replay_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--conf", metavar="OPTIONS", help="replay under these PYTORCH_CUDA_ALLOC_CONF options")
    parser.add_argument("--gpu", metavar="CARD", help="replay on this card: a name such as T4, or a size such as 24GiB")
    parser.add_argument("--device", type=int, metavar="N", help="which device to show, if the snapshot has several")


def add_explain_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--torch-version",
        metavar="X.Y",
        help="the torch version that wrote the log, so that only advice it supports is given "
        "(default: read from an environment report in the log)",
    )


def add_watch_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A command after `--` is your real job, and runs as it does under `time`: it has your terminal, and trainkit "
        "exits with its status. If --seconds or --memory-limit ends it, the status is the verdict's."
    )
    parser.add_argument("--epochs", type=int, metavar="N", help="run this many (default: EPOCHS, or until it is clear)")
    parser.add_argument("--seconds", type=float, metavar="S", help="the longest to watch for; a command is then ended")
    parser.add_argument(
        "--remedies", action="store_const", const=True, help="rerun with each DataLoader setting that might help"
    )
    parser.add_argument(
        "--remedy",
        dest="remedies",
        action=_AddRemedy,
        metavar="NAME",
        help="rerun with one: no-workers, persistent-on, persistent-off, spawn or smaller-prefetch",
    )
    parser.add_argument(
        "--prove",
        action=argparse.BooleanOptionalAction,
        help="rerun with the suggested edit, in a temporary copy (default: yes, but not for a command)",
    )
    parser.add_argument("--ranks", type=int, metavar="N", help="copies of the job on one machine, for projections")
    parser.add_argument("--memory-limit", metavar="SIZE", help="end the job above this, such as 8GiB")
    parser.add_argument("--pid", type=int, metavar="N", help="follow a running job and its children, read-only")


class _AddRemedy(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, option: object = None) -> None:
        so_far = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, so_far is True or [*(so_far or ()), value])


def add_fit_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", metavar="CARD", help="a name such as T4, or a size such as 24GiB (default: this machine's card)")
    add("--steps", type=int, metavar="N", help="steps to run (default 3); use more if the batches' shapes change")
    add("--autocast", metavar="DTYPE", help="bfloat16, float16 or off (default: the source's AUTOCAST)")
    add("--weights", metavar="DTYPE", help="convert the model to bfloat16, float16 or float32 first")
    add("--optimizer", metavar="NAME", help="a class in torch.optim, AdamW-fused, SGD-momentum or AdamW8bit")
    add("--checkpoint", action="store_const", const=True, help="checkpoint the model's repeated blocks")
    add("--ddp", action="store_const", const=True, help="add DDP's gradient buckets (default: if the source has DDP)")
    add(
        "--cards",
        type=int,
        metavar="N",
        help="trace one rank of N: functions under DDP or --shard; a script is shown N",
    )
    add("--shard", metavar="HOW", help="optimizer (ZeroRedundancyOptimizer) or full (FSDP2)")
    add("--accumulate", type=int, metavar="N", help="forward and backward passes in each optimizer step (default 1)")
    add("--batch-size", type=int, metavar="N", help="repeat or cut each batch to this many samples")
    add("--batch-dim", type=int, metavar="N", help="the dimension that counts samples (default 0)")
    add("--conf", metavar="OPTIONS", help="allocator options, as in PYTORCH_CUDA_ALLOC_CONF")
    add("--context", metavar="SIZE", help="the CUDA context's size, where it is not measured (default: the card's)")
    add("--no-measure", dest="measure", action="store_const", const=False, help="trace even if there is a GPU")
    add("--no-search", dest="search", action="store_const", const=False, help="skip the largest batch and remedies")
    add("--timeout", type=float, metavar="SECONDS", help="the limit for each child process (default 600)")


def add_check_options(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, help: str, **how: object) -> None:
        parser.add_argument(flag, help=help, default=argparse.SUPPRESS, **how)  # type: ignore[arg-type]

    add("--ranks", "how many ranks to start (2); under torchrun, its own are used", type=int, metavar="N")
    add("--steps", "how many steps each trial runs (8)", type=int, metavar="N")
    add("--no-fixes", "stop at the diagnosis", dest="fixes", action="store_false")
    add("--fake", "trace on fake tensors (only if the model is too large)", action=argparse.BooleanOptionalAction)
    add("--device", "where the ranks run (auto)", choices=("auto", "cpu", "cuda"))
    add("--timeout", "the time limit of each trial (600)", type=float, metavar="SECONDS")
    add("--memory-limit", "the host memory that all ranks together may use, such as 8GiB", metavar="SIZE")


def add_diagnose_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", metavar="CARD", help="the card to fit on, such as T4 or 24GiB (default: this one's)")


class Verb(NamedTuple):
    description: str
    operand: str  # as the command's usage line names it
    operand_help: str
    operand_count: str | None = "?"  # argparse's `nargs`


JOB = "FILE.py"  # a verb with this operand also takes `-- COMMAND`, and a cell
_MODEL_HELP = "a training script, or a file that defines make_model and make_batch; or -- COMMAND"

VERBS = {
    "diagnose": Verb(
        "run check, fit and watch on one job, and give one report",
        JOB,
        "a training script; or -- COMMAND",
    ),
    "check": Verb(
        "run a model on DDP ranks, find the cause of a failure and try the fixes",
        JOB,
        _MODEL_HELP,
    ),
    "watch": Verb(
        "tell a leak from a plateau, and name what holds the memory",
        JOB,
        "a training script, or a file that defines make_loader; or give --pid, or -- COMMAND",
    ),
    "fit": Verb(
        "account for a training step's GPU memory, with or without a GPU",
        JOB,
        _MODEL_HELP,
    ),
    "explain": Verb(
        "find the cause of a failure in a log",
        "LOG",
        "a log, a folder of logs or a notebook, or - for standard input",
        "+",
    ),
    "replay": Verb(
        "open a CUDA memory snapshot, and replay it under other settings",
        "SNAPSHOT",
        "a file from torch.cuda.memory._dump_snapshot",
        None,
    ),
}
JOB_VERBS = tuple(name for name, verb in VERBS.items() if verb.operand == JOB)


class Parser(argparse.ArgumentParser):
    """Raises instead of exiting. Flags that are not given are left out, so that the verb's defaults apply."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


_OPTIONS = {
    "diagnose": add_diagnose_options,
    "check": add_check_options,
    "fit": add_fit_options,
    "watch": add_watch_options,
    "explain": add_explain_options,
    "replay": add_replay_options,
}


def parser_for(verb: str, door: str) -> Parser:
    description = VERBS[verb].description
    parser = Parser(f"{door} {verb}", f"{description[0].upper()}{description[1:]}.")
    _OPTIONS[verb](parser)
    if verb in JOB_VERBS:
        streaming = "let a trial use the network while it trains, for a job that streams its data"
        parser.add_argument("--allow-network", action="store_true", help=streaming)
    return parser
