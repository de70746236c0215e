"""The flags of `trainkit fit`."""

import argparse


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
