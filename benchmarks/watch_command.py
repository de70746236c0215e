"""What `trainkit watch --` costs a command, beside memray and py-spy: python -m benchmarks.watch_command [ROUNDS]

The job takes a fixed number of steps, about a minute's worth, and times its own loop. Start-up is the time from
launching the command to its first step. The watcher's memory is the USS of trainkit's two processes.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import psutil

from trainkit.report.exhibits import Table
from trainkit.units import MiB
from trainkit.views.render.text import render_exhibit

LOOP_SECONDS = 65
JOB = """
import ctypes, json, sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
for setting in (-1, -3):  # glibc's trim and mmap thresholds: left to move, they swing a run's time by a fifth
    ctypes.CDLL(None).mallopt(setting, 1 << 25)

def main(epochs):
    blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(12)]
    model = nn.Sequential(nn.Conv2d(3, 16, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.rand(1600, 3, 24, 24), torch.randint(10, (1600,)))
    training = DataLoader(data, 16, shuffle=True, num_workers=1, persistent_workers=True)
    validation = DataLoader(data, 16, sampler=range(320))
    started, used = time.time(), time.process_time()
    for epoch in range(epochs):
        for images, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            print(epoch, sum(model(images).sum().item() for images, _ in validation))
    json.dump([started, time.time() - started, time.process_time() - used], open("times.json", "w"))

main(int(sys.argv[1]))
"""


def _tools():
    py_spy = shutil.which("py-spy", path=sysconfig.get_path("scripts"))
    tools = {"none": [sys.executable], "watch": [sys.executable, "-m", "trainkit", "watch", "--", sys.executable]}
    if find_spec("memray"):
        tools["memray"] = [sys.executable, "-m", "memray", "run", "--follow-fork", "--aggregate", "-f", "-o", "trace"]
    if py_spy:
        tools["py-spy"] = [py_spy, "record", "--subprocesses", "-o", "profile.svg", "--", sys.executable]
    return tools


def _once(prefix, epochs):
    """Seconds to the first step, in the loop and on the processor there, and the watcher's bytes at each second."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        launched, sizes = time.time(), []
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*prefix, "job.py", str(epochs)], cwd=folder, **quiet) as process:
            while process.poll() is None:
                time.sleep(1)
                with suppress(psutil.Error):
                    watcher = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                    sizes += [sum(each.memory_full_info().uss for each in watcher)] if "trainkit" in prefix else []
        started, seconds, used = json.loads(Path(folder, "times.json").read_text())
        return started - launched, seconds, used, sizes


def measure(rounds=3) -> Table:
    tools = _tools()
    epochs = round(2 * LOOP_SECONDS / _once(tools["none"], 2)[1]) + 1
    starts, loops = ({tool: [] for tool in tools} for _ in range(2))
    for taken, count, length in ((starts, 3 * rounds, 0), (loops, rounds, epochs)):
        for _ in range(count):
            for tool, prefix in tools.items():
                taken[tool].append(_once(prefix, length))
    start = {tool: median(run[0] for run in runs) for tool, runs in starts.items()}
    wall, used = ({tool: median(run[column] for run in runs) for tool, runs in loops.items()} for column in (1, 2))
    rows = [
        [tool, f"{wall[tool] / wall['none'] - 1:+.1%}", f"{used[tool] / used['none'] - 1:+.1%}"]
        + [f"{start[tool] - start['none']:+.2f} s"]
        for tool in list(tools)[1:]
    ]
    sizes = loops["watch"][-1][3]
    early, late = (sizes[len(sizes) * fifth // 5] / MiB for fifth in (1, 4))
    spread = [run[1] for run in loops["none"]]
    caption = (
        f"Medians of {rounds} interleaved runs. Unwatched, the loop takes {min(spread):.1f} to {max(spread):.1f} s. "
        f"The watcher holds {early:.1f} MiB after a fifth of it, and {late:.1f} MiB after four fifths."
    )
    columns = ["Tool", "Loop's time", "Its processor time", "Start-up"]
    return Table("What watching a command costs", columns, rows, "measured", caption=caption)


if __name__ == "__main__":
    print(render_exhibit(measure(*map(int, sys.argv[1:2]))))
