"""The flags of `trainkit replay`."""

import argparse


def add_replay_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--conf", metavar="OPTIONS", help="replay under these PYTORCH_CUDA_ALLOC_CONF options")
    parser.add_argument("--gpu", metavar="CARD", help="replay on this card: a name such as T4, or a size such as 24GiB")
    parser.add_argument("--device", type=int, metavar="N", help="which device to show, if the snapshot has several")
