"""What a run on screen costs in a real kernel: python -m tools.benchmarks.live_view [MINUTES]"""

import queue
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tools.kernel import Kernel, start_kernel
from trainkit.exhibits import Table
from trainkit.units import format_bytes
from trainkit.views.text import render_exhibit

JOB = """
import math, time, trainkit as tk

def train():
    import torch
    for step in range(10**9):
        held = torch.ones(step % 200 + 1, 2**14)
        tk.progress(step)
        tk.record(loss=2 + math.sin(step / 50))
        if step % 20 == 0:
            print("step", step, len(held))
        time.sleep(0.05)

run = tk.launch(train, ranks=2, timeout=None)
display(run)
while not (run.session.shown and run.session.shown.ranks[0].step):
    time.sleep(0.1)
print(run.session.shown.ranks[0].pid)
"""
STRETCHES = 4


def listen(kernel: Kernel, seconds: float) -> None:
    """Take the kernel's messages, as a browser would."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with suppress(queue.Empty):
            kernel.client.get_iopub_msg(timeout=0.5)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure(minutes: float = 2) -> Table:
    rows = []
    with tempfile.TemporaryDirectory() as folder, start_kernel(Path(folder)) as kernel:
        supervisor = psutil.Process(int(kernel.run(JOB))).parent()
        processes = [psutil.Process(kernel.pid), supervisor]
        for stretch in range(1, STRETCHES + 1):
            before, started = [cpu_seconds(process) for process in processes], time.monotonic()
            listen(kernel, minutes * 60 / STRETCHES)
            elapsed = time.monotonic() - started
            shares = [f"{(cpu_seconds(p) - then) / elapsed:.1%}" for p, then in zip(processes, before, strict=True)]
            sizes = [format_bytes(process.memory_info().rss) for process in processes]
            rows.append([f"{minutes * stretch / STRETCHES:g}", *shares, *sizes])
        kernel.run("assert run.state == 'running'\nrun.stop()")
    columns = ["Up to minute", "Kernel CPU", "Supervisor CPU", "Kernel RSS", "Supervisor RSS"]
    return Table("The live view of two ranks, as a share of one core", columns, rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure(*map(float, sys.argv[1:]))))
