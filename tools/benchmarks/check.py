"""How long `check` takes once warm, and what a 7B model costs on fake tensors: python -m tools.benchmarks.check"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
from torch import nn

import trainkit as tk
from trainkit.exhibits import Table
from trainkit.run.host_meter import TreeSampler
from trainkit.run.source import Source
from trainkit.units import format_bytes, format_seconds
from trainkit.views.html import bundle
from trainkit.views.text import render_exhibit

MODELS = Path(__file__).resolve().parents[2] / "tests" / "gradients"
TRACKER = Source.from_file(MODELS / "cases" / "recurrent_frames.py")
HEALTHY = Source.from_file(MODELS / "cases" / "healthy_reentrant_once.py")
TRAINER = MODELS / "projects" / "trainer_lora.py"
REPEATS = 5


def diagnosis_and_table() -> tuple[float, float]:
    start = time.perf_counter()
    run = tk.check(TRACKER)
    while run.partial is None:
        time.sleep(0.005)
    diagnosis = time.perf_counter() - start
    assert run.wait().findings[0].fixes[0].outcome == "works"
    return diagnosis, time.perf_counter() - start


def control_to_picture(source: Source) -> float:
    """What lesson 2's panel does after a change, up to the HTML and the picture that it sends to the browser."""
    start = time.perf_counter()
    report = tk.check(source, steps=2, fixes=False).wait()
    bundle(report)
    assert report.verdict != "inconclusive"
    return time.perf_counter() - start


def trainer_script() -> list[float]:
    """Seconds until the bare command crashes, the diagnosis shows, and the table is whole, each from a cold start."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", str(TRAINER)]
    with tempfile.TemporaryDirectory() as folder:

        def seconds(words: list[str], expected: str) -> float:
            start = time.perf_counter()
            done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
            assert expected in done.stdout + done.stderr
            return time.perf_counter() - start

        check = [sys.executable, "-m", "trainkit", "check"]
        runs = [(command, "ready twice"), ([*check, "--no-fixes", "--", *command], "ddp-ready-twice")]
        return [median(seconds(*run) for _ in range(3)) for run in (*runs, ([*check, "--", *command], "Fix (tested)"))]


def seconds_for_a_step(frozen_rows: int) -> float:
    """The frozen weights are an embedding, which costs the step itself nothing. So any growth is `check`'s own."""

    class Adapted(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.frozen = nn.Embedding.from_pretrained(torch.ones(frozen_rows, 1000, dtype=torch.bfloat16))
            self.adapter = nn.Sequential(nn.Linear(1000, 8), nn.Linear(8, 1000))

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.adapter(self.frozen(tokens).float())

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        report = tk.check(Adapted, lambda: torch.randint(1000, (4, 16)), steps=steps, fixes=False, fake=False).wait()
        assert report.verdict == "healthy"
        return time.perf_counter() - start

    return (seconds(200) - seconds(2)) / 198


def large_llama() -> tuple[float, int]:
    """Seconds, and the peak of this process with the warm server and everything that they start."""
    sampler, done, peak = TreeSampler({os.getpid(): "benchmark"}), threading.Event(), [0]

    def sample() -> None:
        while not done.wait(0.25):
            peak[0] = max(peak[0], sampler.sample().total_bytes)

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    report = tk.check(Source.from_file(MODELS / "large_llama.py")).wait()
    done.set()
    assert report.facts["fake_tensors"] and report.findings[0].id == "ddp-ready-twice"
    return time.perf_counter() - start, peak[0]


def measure() -> Table:
    control_to_picture(TRACKER)  # starts the server
    diagnoses, tables = zip(*(diagnosis_and_table() for _ in range(REPEATS)), strict=True)
    rows = [
        ["Small model: the diagnosis shows", format_seconds(median(diagnoses)), "1 s"],
        ["Small model: the whole table of fixes", format_seconds(median(tables)), "5 s"],
    ]
    for label, source in (("faulty", TRACKER), ("healthy", HEALTHY)):
        seconds = median(control_to_picture(source) for _ in range(REPEATS))
        rows.append([f"Diagnosis only, 2 steps, drawn ({label})", format_seconds(seconds), "0.5 s"])
    for label, frozen_rows in (("1M", 10**3), ("1B", 10**6)):
        rows.append(
            [
                f"One step of an adapter on {label} frozen weights",
                format_seconds(seconds_for_a_step(frozen_rows)),
                "equal",
            ]
        )
    if find_spec("peft"):
        bare, diagnosis, table = trainer_script()
        rows.append(["Trainer with LoRA, cold: the bare command crashes", format_seconds(bare), ""])
        for label, seconds, target in (("the diagnosis", diagnosis, "1.3×"), ("the whole table", table, "3×")):
            rows.append([f"The same: {label}", f"{format_seconds(seconds)}, {seconds / bare:.2f}×", target])
        seconds, peak = large_llama()
        rows.append(["7B Llama with LoRA, imports included", format_seconds(seconds), "30 s"])
        rows.append(["7B Llama with LoRA, peak host memory", format_bytes(peak), "2 GB"])
    return Table(
        "check", ["Measure", "Result", "Target"], rows, "measured", caption=f"Warm; medians of {REPEATS} runs."
    )


if __name__ == "__main__":
    print(render_exhibit(measure()))
