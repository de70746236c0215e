"""Records CUDA allocations from the first one on, and keeps the record of a process that ran out of memory."""

import multiprocessing.util
import os
from contextlib import suppress

import torch

from trainkit.inject import journal

MOST_EVENTS = 100_000


def keep_if_memory_runs_out() -> None:
    torch.cuda._lazy_call(_record)


def _record() -> None:
    try:
        torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=MOST_EVENTS)
    except Exception:  # another allocator, or a platform without stacks
        journal.note("PyTorch cannot record CUDA allocations here, so there is no snapshot if memory runs out.")
    else:
        # At the exit, since a job may catch many failures on its way. Unlike atexit, this runs in a child too.
        multiprocessing.util.Finalize(None, _dump, exitpriority=100)


def _dump() -> None:
    with suppress(Exception):
        if any(torch.cuda.memory_stats(device).get("num_ooms") for device in range(torch.cuda.device_count())):
            path = os.path.join(os.environ["TRAINKIT_JOB"], f"{os.getpid()}.snapshot")
            torch.cuda.memory._dump_snapshot(path)
            journal.tell("snapshot", path)
