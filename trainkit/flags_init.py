"""The verbs. Each has a folder: `verb.py` holds the function of its name, and `options.py` adds its flags."""

from typing import NamedTuple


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
