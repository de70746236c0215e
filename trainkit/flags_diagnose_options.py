"""The flags of `trainkit diagnose` and `%%trainkit`."""

import argparse


def add_diagnose_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", metavar="CARD", help="the card to fit on, such as T4 or 24GiB (default: this one's)")
