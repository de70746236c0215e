"""The flags of `trainkit watch` and `%%trainkit watch`."""

import argparse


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
