"""A verb's flags, which the command and the cell magic share."""

import argparse
from importlib import import_module
from typing import NoReturn

from trainkit.errors import BadInput
from trainkit.verbs import JOB_VERBS, VERBS


class Parser(argparse.ArgumentParser):
    """Raises instead of exiting. Flags that are not given are left out, so that the verb's defaults apply."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def parser_for(verb: str, door: str) -> Parser:
    description = VERBS[verb].description
    parser = Parser(f"{door} {verb}", f"{description[0].upper()}{description[1:]}.")
    getattr(import_module(f"trainkit.verbs.{verb}.options"), f"add_{verb}_options")(parser)
    if verb in JOB_VERBS:
        streaming = "let a trial use the network while it trains, for a job that streams its data"
        parser.add_argument("--allow-network", action="store_true", help=streaming)
    return parser
