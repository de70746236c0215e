"""The flags of `trainkit explain`."""

import argparse


def add_explain_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--torch-version",
        metavar="X.Y",
        help="the torch version that wrote the log, so that only advice it supports is given "
        "(default: read from an environment report in the log)",
    )
