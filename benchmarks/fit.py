"""`fit` on a 7B model. With --errors, its errors against the mock driver beside those of MemTracker."""

import json
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.fit.jobs import CASES, TRUTH, trace_case
from trainkit.meters.host import TreeSampler
from trainkit.report.exhibits import Table
from trainkit.units import format_bytes, format_seconds
from trainkit.verbs.fit.accounting import replay
from trainkit.verbs.fit.records import Settings
from trainkit.views.render.text import render_exhibit

LLAMA_7B = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

def make_model():
    return LlamaForCausalLM(LlamaConfig())

def make_batch():
    ids = torch.randint(0, 32000, (1, 2048))
    return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
"""
LLAMA_RUNS = {
    "float32 weights on 80 GiB, where no batch fits": "--gpu 80GiB --autocast bfloat16",
    "bfloat16 weights on 140 GiB, with the search for the largest batch": "--gpu 140GiB --weights bfloat16",
}


def measure() -> Table:
    """The whole command from a cold start, with the memory of all its processes."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "llama.py"), Path(folder, "report.json")
        source.write_text(LLAMA_7B)
        for name, flags in LLAMA_RUNS.items():
            command = [sys.executable, "-m", "trainkit", "fit", str(source), "--no-measure", "--json", *flags.split()]
            start, peak = time.perf_counter(), 0
            with output.open("w") as file, subprocess.Popen(command, stdout=file) as process:
                sampler = TreeSampler({process.pid: "fit"})
                while process.poll() is None:
                    peak = max(peak, sampler.sample().total_bytes)
                    time.sleep(0.25)
            seconds, facts = time.perf_counter() - start, json.loads(output.read_text())["facts"]
            rows.append([name, format_seconds(seconds), format_bytes(peak), str(facts["largest_batch"])])
    return Table("fit on Llama 7B, 2,048 tokens", ["run", "time", "host memory", "largest batch"], rows, "measured")


def errors() -> Table:
    rows = []
    for name, truth in TRUTH.items():
        outcome = replay(trace_case(name), Settings())
        allocated, reserved = truth["peak_allocated_bytes"], truth["peak_reserved_bytes"]
        try:
            theirs = f"{memtracker_peak(name) / allocated - 1:+.1%}"
        except Exception as error:
            theirs = f"raises {type(error).__name__}"
        ours = f"{outcome.peak_allocated / allocated - 1:+.2%}", f"{outcome.peak_reserved / reserved - 1:+.2%}"
        rows.append([name, format_bytes(allocated), *ours, theirs])
    columns = ["case", "peak allocated", "fit, allocated", "fit, reserved", "MemTracker"]
    return Table("Errors against the mock driver", columns, rows, "modelled")


def memtracker_peak(name: str) -> int:
    """The same three steps on fake CPU tensors, which is how MemTracker is used without a GPU."""
    from torch.distributed._tools.mem_tracker import MemTracker

    with torch.backends.cudnn.flags(enabled=True):
        case = runpy.run_path(str(CASES / f"{name}.py"))
    model, fake = case["make_model"](), FakeTensorMode(allow_non_fake_inputs=True)
    twins: dict[torch.Tensor, torch.Tensor] = {}  # building under the fake mode fails in deepcopy
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table |= {key: twins.setdefault(t, fake.from_tensor(t)) for key, t in table.items() if t is not None}
    tracker = MemTracker()
    with fake:
        optimizer = torch.optim.AdamW(model.parameters())
        tracker.track_external(model, optimizer)
        with tracker:
            for _ in range(3):
                batch = case["make_batch"]()
                with torch.autocast("cpu", dtype=case["AUTOCAST"], enabled=case["AUTOCAST"] is not None):
                    loss = case["step"](model, batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                del batch, loss
                tracker.reset_mod_stats()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(render_exhibit(errors() if "--errors" in sys.argv else measure()))
