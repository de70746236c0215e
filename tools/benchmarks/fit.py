"""`fit` on an 8B model. With --errors, against peaks from real GPUs, which needs torchvision and bitsandbytes."""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trainkit
from trainkit.exhibits import Table
from trainkit.run.host_meter import TreeSampler
from trainkit.units import format_bytes, format_seconds
from trainkit.views.text import render_exhibit

REAL_GPUS = Path(__file__).with_name("real_gpus")
MODEL = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

CONFIG = LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8, use_cache=False)
"""
FUNCTIONS = """
def make_model():
    return LlamaForCausalLM(CONFIG)

def make_batch():
    ids = torch.randint(0, 128_256, (1, 2048))
    return {"input_ids": ids, "labels": ids}
"""
SCRIPT = """
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

torch.distributed.init_process_group("nccl")
model = LlamaForCausalLM(CONFIG)
for part in (*model.model.layers, model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10_000):
    ids = torch.randint(0, 128_256, (1, 2048)).cuda()
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
RUNS = {
    "a script, 4 × 24 GiB": "--gpu 24GiB -- {python} -m torch.distributed.run --nproc-per-node 4 train.py",
    "three functions, 4 × 24 GiB": "job.py --gpu 24GiB --cards 4 --shard full --autocast bfloat16",
    "three functions, one H200, with the search for the largest batch": "job.py --gpu H200 --weights bfloat16",
}


def measure() -> Table:
    """The whole command from a cold start, with the memory of all its processes."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(MODEL + FUNCTIONS)
        Path(folder, "train.py").write_text(MODEL + SCRIPT)
        output = Path(folder, "report.json")
        for name, flags in RUNS.items():
            words = [word.format(python=sys.executable) for word in flags.split()]
            command = [sys.executable, "-m", "trainkit", "fit", "--no-measure", "--json", *words]
            start, peak = time.perf_counter(), 0
            with output.open("w") as file, subprocess.Popen(command, stdout=file, cwd=folder) as process:
                sampler = TreeSampler({process.pid: "fit"})
                while process.poll() is None:
                    peak = max(peak, sampler.sample().total_bytes)
                    time.sleep(0.25)
            seconds, summary = time.perf_counter() - start, json.loads(output.read_text())["summary"]
            rows.append([name, format_seconds(seconds), format_bytes(peak), summary.partition(". ")[0]])
    return Table("fit on Llama 8B, 2,048 tokens", ["run", "time", "host memory", "answer"], rows, "measured")


def errors() -> Table:
    """The safe figure is compared with reserved memory, or with allocated where a source gives only that."""
    rows, all_errors = [], []
    for name, truth in json.loads((REAL_GPUS / "truth.json").read_text()).items():
        case = runpy.run_path(str(REAL_GPUS / f"{name}.py"), run_name="__main__")
        options = {"gpu": truth["gpu"], "autocast": case["AUTOCAST"], "measure": False, "search": False}
        run = trainkit.fit(case["make_model"], case["make_batch"], case["step"], **options, **case["OPTIONS"])
        facts, real = run.wait().facts, truth["peak_reserved_bytes"] or truth["peak_allocated_bytes"]
        found = [truth[key] and facts[key] / truth[key] - 1 for key in ("peak_allocated_bytes", "peak_reserved_bytes")]
        all_errors.append([*found, facts["safe_reserved_bytes"] / real - 1])
        cells = ["" if error is None else f"{error:+.1%}" for error in all_errors[-1]]
        rows.append([name, truth["gpu"], format_bytes(real), *cells])
    columns = [[abs(error) for error in column if error is not None] for column in zip(*all_errors, strict=True)]
    rows.append(["median size", "", "", *(f"{statistics.median(column):.1%}" for column in columns)])
    names = ["case", "card", "published", "allocated", "reserved", "safe figure"]
    return Table("Errors against real GPUs", names, rows, "modelled")


if __name__ == "__main__":
    print(render_exhibit(errors() if "--errors" in sys.argv else measure()))
