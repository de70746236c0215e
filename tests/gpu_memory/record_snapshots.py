"""Dump snapshots of known situations, with PyTorch's own counters beside them in truth.json.

tests/gpu_memory/snapshots was made on the mock driver, so it holds no measurement of a GPU:

    export MOCK_CUDA_DEVICES=2 MOCK_CUDA_CAPACITY=4GiB
    tests/mock_cuda/run PYTHON tests/gpu_memory/record_snapshots.py FOLDER [NAME...]
"""

import contextlib
import json
import lzma
import multiprocessing
import os
import pickle
import random
import sys
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it; once here is quicker than once in each child
from torch import nn

MiB = 1 << 20
EXPANDABLE = "expandable_segments:True"


def record(**options):
    torch.cuda.memory._record_memory_history(**{"stacks": "python", **options})
    torch.cuda.reset_peak_memory_stats()


def tensor(mebibytes, device="cuda"):
    return torch.empty(int(mebibytes * MiB), dtype=torch.uint8, device=device)


def train(steps=10, rows=lambda step: 4096, keep=None, after_step=lambda step: None):
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 256))
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for step in range(steps):
        output = model(torch.empty(rows(step), 256, device="cuda"))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if keep is not None:
            keep.append(output.detach().clone())
        after_step(step)
    return model, optimizer


def churn(events=500, largest=7, after_event=lambda event: None):
    rng, live = random.Random(0), []
    for event in range(events):
        if live and rng.random() < 0.48:
            live.pop(rng.randrange(len(live)))
        else:
            live.append(tensor(2 ** rng.uniform(-6, largest)))
        after_event(event)
    return live


def steady():
    record()
    return train()


def growing_batches():
    record()
    return train(steps=14, rows=lambda step: 4096 + 1500 * step)


def full_card():
    record()
    return train(steps=14, rows=lambda step: 30000 + 5000 * step)


def leak():
    record(global_record_annotations=True)
    kept = []
    return train(keep=kept), kept


def late_start():
    return train(steps=12, rows=lambda step: 4096 + 900 * step, after_step=lambda step: step == 3 and record())


def emptied():
    record()
    return churn(after_event=lambda event: event % 70 == 69 and torch.cuda.empty_cache())


def no_stacks():
    record(context=None)
    return train()


def cpp_stacks():
    record(stacks="all")
    return train(steps=2)


def no_trace():
    return train(steps=2)


def streams():
    record()
    side, live = torch.cuda.Stream(), []
    for size in range(3, 60, 4):
        with torch.cuda.stream(side):
            batch = tensor(size)
        batch.record_stream(torch.cuda.current_stream())
        live = [*live[-2:], tensor(size)]
        del batch
    return live


def two_devices():
    record()
    return tensor(30, "cuda:0"), tensor(200, "cuda:1")


def private_pool():
    record()
    tensor(64)
    torch.cuda.empty_cache()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor(64)
    live = tensor(64)
    torch.cuda.empty_cache()
    return pool, live


def oom_fragmentation():
    record()
    live = []
    for _ in range(7):
        tensor(500)
        live += [tensor(30), tensor(470)]
    del live[1::2]
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        tensor(600)
    return live


def oom_capacity():
    record()
    live = []
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        while True:
            live.append(tensor(300))
    return live


def oom_capped():
    torch.cuda.set_per_process_memory_fraction(0.25)
    return oom_capacity()


def oom_caught():
    record()
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        tensor(50_000)
    return train()


SCENARIOS = {
    **{
        job.__name__: (job, "")
        for job in (steady, growing_batches, full_card, leak, late_start, emptied, no_stacks, cpp_stacks, no_trace)
        + (streams, two_devices, private_pool, oom_fragmentation, oom_capacity, oom_capped, oom_caught)
    },
    "growing_batches_expandable": (growing_batches, EXPANDABLE),
    "growing_batches_max_split": (growing_batches, "max_split_size_mb:32"),
    "growing_batches_roundup": (growing_batches, "roundup_power2_divisions:4"),
    "emptied_expandable": (emptied, EXPANDABLE),
    "streams_expandable": (streams, EXPANDABLE),
    "oom_capacity_expandable": (oom_capacity, EXPANDABLE),
}


def without_local_paths(snapshot):
    owners = [*snapshot["segments"], *(block for segment in snapshot["segments"] for block in segment["blocks"])]
    owners += [entry for trace in snapshot["device_traces"] for entry in trace]
    for frame in {id(frame): frame for owner in owners for frame in owner.get("frames", ())}.values():
        _, installed, rest = frame["filename"].rpartition("site-packages/")
        if installed:
            frame["filename"] = f"/env/site-packages/{rest}"
        elif "/" in frame["filename"]:
            folder = "/env/lib/python3" if "/lib/python" in frame["filename"] else "/project"
            frame["filename"] = f"{folder}/{Path(frame['filename']).name}"
    return snapshot


def dump(name, folder):
    job, conf = SCENARIOS[name]
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = conf
    alive = job()
    snapshot = without_local_paths(torch.cuda.memory._snapshot())
    (folder / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(snapshot), preset=2))
    device = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_reserved)
    stats = torch.cuda.memory_stats(device)
    del alive
    moment = "current" if name == "no_trace" else "peak"
    return {
        "peak_allocated_bytes": stats[f"allocated_bytes.all.{moment}"],
        "peak_reserved_bytes": stats[f"reserved_bytes.all.{moment}"],
        "retries": stats["num_alloc_retries"],
    }


if __name__ == "__main__":
    folder, truth = Path(sys.argv[1]), {}
    for name in sys.argv[2:] or SCENARIOS:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            truth[name] = pool.apply(dump, (name, folder))
    (folder / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")
