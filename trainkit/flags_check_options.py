"""The flags of `trainkit check` and `%%trainkit check`."""

import argparse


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
