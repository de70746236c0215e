"""The verbs as the command and the cell magic offer them."""

import argparse
from importlib import import_module
from typing import NoReturn

from trainkit.errors import BadInput

# Each verb's one-line description, and the module that holds its flags.
VERBS = {
    "diagnose": ("run check, fit and watch on one job, and give one report", "verbs.diagnose.options"),
    "check": ("run a model on DDP ranks, find the cause of a failure and try the fixes", "verbs.check.options"),
    "watch": ("tell a leak from a plateau, and name what holds the memory", "verbs.watch.options"),
    "fit": ("account for a training step's GPU memory, with or without a GPU", "verbs.fit.options"),
    "explain": ("find the cause of a failure in a log", "verbs.explain.options"),
    "replay": ("open a CUDA memory snapshot, and replay it under other settings", "verbs.replay.options"),
}
SOURCE_VERBS = ("diagnose", "check", "watch", "fit")


class Parser(argparse.ArgumentParser):
    """Raises instead of exiting. Flags that are not given are left out, so that the verb's defaults apply."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def parser_for(verb: str, door: str) -> Parser:
    description, options = VERBS[verb]
    parser = Parser(f"{door} {verb}", f"{description[0].upper()}{description[1:]}.")
    getattr(import_module(f"trainkit.{options}"), f"add_{verb}_options")(parser)
    return parser
