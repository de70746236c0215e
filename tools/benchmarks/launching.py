"""A warm two-rank DDP step from a cell, beside other launchers; import time; and 200 launches in one kernel."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tools.kernel import Kernel, start_kernel
from trainkit.exhibits import Table
from trainkit.units import format_bytes, format_seconds
from trainkit.views.text import render_exhibit

ROUNDS, LAUNCHES = 15, 200
STEP = """
import time, torch, torch.distributed as dist

def one_step(*_):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    assert dist.get_world_size() == 2
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    model(torch.randn(4, 8)).sum().backward()
"""
# Each has a kernel of its own, since the others fork theirs and would be slowed by what is loaded in it.
LAUNCHERS = {
    "trainkit": (
        "import trainkit as tk",
        "assert tk.launch(one_step, ranks=2, device='cpu').wait().verdict == 'healthy'",
    ),
    "Lightning Fabric, ddp_notebook": (
        "from lightning.fabric import Fabric",
        "Fabric(accelerator='cpu', devices=2, strategy='ddp_notebook').launch(one_step)",
    ),
    "accelerate, notebook_launcher": (
        "from accelerate import notebook_launcher",
        "notebook_launcher(one_step, num_processes=2)",
    ),
}


def timed(kernel: Kernel, statement: str) -> float:
    printed = kernel.run(f"started = time.perf_counter()\n{statement}\nprint('took', time.perf_counter() - started)")
    return float(printed.rpartition("took")[2].split()[0])


def import_seconds() -> float:
    script = "import time; started = time.perf_counter(); import trainkit; print(time.perf_counter() - started)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(9))


def census(kernel: Kernel) -> str:
    kernel.run("import gc; gc.collect()")
    time.sleep(2)
    family = [psutil.Process(kernel.pid), *kernel.descendants()]
    descriptors, threads = sum(p.num_fds() for p in family), sum(p.num_threads() for p in family)
    memory = format_bytes(sum(p.memory_info().rss for p in family))
    return f"{len(family)} processes, {descriptors} descriptors, {threads} threads, {memory} RSS"


def measure() -> Table:
    with ExitStack() as stack:
        kernels = {}
        for name, (setup, _) in LAUNCHERS.items():
            kernels[name] = stack.enter_context(start_kernel(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            kernels[name].run(f"{STEP}\n{setup}")
        ours, our_launch = kernels["trainkit"], LAUNCHERS["trainkit"][1]
        cold = timed(ours, "first = tk.launch(one_step, ranks=2)")
        ours.run("first.wait();")
        times: dict[str, list[float]] = {name: [] for name in LAUNCHERS}
        for _ in range(ROUNDS + 1):
            for name, (_, statement) in LAUNCHERS.items():
                time.sleep(0.3)  # or one launcher would pay for the clean-up of the one before
                times[name].append(timed(kernels[name], statement))
        rows = [
            [f"Warm DDP step: {name}", f"{format_seconds(statistics.median(warm))} (best {format_seconds(min(warm))})"]
            for name, (_, *warm) in times.items()
        ]
        rows += [
            ["Cold `launch` returns", format_seconds(cold)],
            ["`import trainkit`", format_seconds(import_seconds())],
        ]
        rows.append(["Kernel and server, before", census(ours)])
        ours.run(f"for _ in range({LAUNCHES}):\n    {our_launch}")
        rows.append([f"After {LAUNCHES} more launches", census(ours)])
    return Table(f"Launching: medians of {ROUNDS} interleaved rounds", ["Measure", "Result"], rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
