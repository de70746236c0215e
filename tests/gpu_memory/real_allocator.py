"""Run a seeded workload on PyTorch's allocator and on the model, and print where they first differ.

Usage: python real_allocator.py SEEDS CONF...   Each conf gets a forked process, since options are read once.
"""

import json
import multiprocessing
import os
import random
import sys

import torch

from trainkit.gpu_memory.allocator import Allocator

MiB = 1 << 20
EVENTS = 1500
EDGES = [512, MiB, 2 * MiB, 10 * MiB, 19 * MiB, 20 * MiB, 32 * MiB, 64 * MiB, 84 * MiB]


def request(rng, largest):
    if rng.random() < 0.3:
        return max(1, rng.choice(EDGES) + rng.choice([-512, -1, 0, 0, 0, 1, 512]))
    return int(2 ** rng.uniform(rng.choice([0, 18, 23]), largest.bit_length() - 1))


def compare(conf, seeds):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = conf
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    free, total = torch.cuda.mem_get_info()
    model, failures = Allocator(conf, total, context=total - free), 0
    for seed in range(seeds):
        rng, live = random.Random(f"{conf} {seed}"), []
        for event in range(EVENTS):
            roll = rng.random()
            if roll < 0.01:
                torch.cuda.empty_cache()
                model.empty_cache()
            elif roll < 0.47 and live:
                pointer, block = live.pop(rng.randrange(len(live)))
                torch.cuda.caching_allocator_delete(pointer)
                model.free(block)
            else:
                size, stream = request(rng, total // 4), rng.randrange(2) if seed % 2 else 0
                try:
                    pointer = torch.cuda.caching_allocator_alloc(size, stream=streams[stream])
                except torch.cuda.OutOfMemoryError:
                    pointer, failures = None, failures + 1
                try:
                    block = model.malloc(size, stream=stream)
                except MemoryError:
                    block = None
                if (pointer is None) != (block is None):
                    return {"difference": f"seed {seed}, event {event}: only one side failed for {size}"}
                live += [(pointer, block)] if block else []
            stats = torch.cuda.memory_stats_as_nested_dict()
            real = stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]
            real += (stats["num_alloc_retries"],)
            if real != (modelled := (model.allocated, model.reserved, model.retries)):
                return {"difference": f"seed {seed}, event {event}: {modelled}, not {real}"}
        for pointer, block in live:
            torch.cuda.caching_allocator_delete(pointer)
            model.free(block)
    return {"difference": None, "failures": failures}


if __name__ == "__main__":
    seeds, confs = int(sys.argv[1]), sys.argv[2:]
    outcomes = {}
    for conf in confs:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            outcomes[conf] = pool.apply(compare, (conf, seeds))
    print(json.dumps(outcomes, indent=1))
