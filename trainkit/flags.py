"""A verb's flags, which the command and the cell magic share."""

import argparse
from typing import NoReturn

from trainkit.errors import BadInput
from trainkit.flags_check_options import add_check_options
from trainkit.flags_diagnose_options import add_diagnose_options
from trainkit.flags_explain_options import add_explain_options
from trainkit.flags_fit_options import add_fit_options
from trainkit.flags_init import JOB_VERBS, VERBS
from trainkit.flags_replay_options import add_replay_options
from trainkit.flags_watch_options import add_watch_options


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
