"""What `trainkit watch --` costs a command, beside memray and py-spy: python -m tools.benchmarks.watch_command [ROUNDS]

The job takes a fixed number of steps, about a minute's worth, and times its own loop. Start-up is the time from
launching the command to its first step. The watcher's memory is the USS of trainkit and its two helpers.

A shared machine's speed drifts by far more than the cost, so the bare job runs at the same time as the watched one.
Each has one core, which the tool has to share. It needs Linux.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import psutil

from trainkit.exhibits import Table
from trainkit.units import MiB
from trainkit.views.text import render_exhibit

Timing = namedtuple("Timing", "start_up seconds sizes")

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
    started = time.time()
    for epoch in range(epochs):
        for images, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            print(epoch, sum(model(images).sum().item() for images, _ in validation))
    json.dump([started, time.time() - started], open("times.json", "w"))

main(int(sys.argv[1]))
"""


def _tools():
    py_spy = shutil.which("py-spy", path=sysconfig.get_path("scripts"))
    tools = {"watch": [sys.executable, "-m", "trainkit", "watch", "--", sys.executable]}
    if find_spec("memray"):
        tools["memray"] = [sys.executable, "-m", "memray", "run", "--follow-fork", "--aggregate", "-f", "-o", "trace"]
    if py_spy:
        tools["py-spy"] = [py_spy, "record", "--subprocesses", "-o", "profile.svg", "--", sys.executable]
    return tools


def _once(prefix, epochs, core):
    """Seconds to the first step and in the loop, and the watcher's bytes at each second."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        launched, sizes = time.time(), []
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = ["taskset", "-c", str(core), *prefix, "job.py", str(epochs)]
        with subprocess.Popen(command, cwd=folder, **quiet) as process:
            while process.poll() is None:
                time.sleep(1)
                with suppress(psutil.Error):
                    watcher = [psutil.Process(process.pid)]
                    watcher += [child for child in watcher[0].children() if "-I" in child.cmdline()]  # not the job
                    sizes += [sum(each.memory_full_info().uss for each in watcher)] if "trainkit" in prefix else []
        started, seconds = json.loads(Path(folder, "times.json").read_text())
        return Timing(started - launched, seconds, sizes)


def _beside_the_bare_job(prefix, epochs, turn):
    """The runs without the tool and with it, at the same time. They change cores at each turn."""
    cores = psutil.Process().cpu_affinity()[:2][:: -1 if turn % 2 else 1]
    with ThreadPoolExecutor() as pool:
        return [*pool.map(_once, ([sys.executable], prefix), (epochs, epochs), cores)]


def measure(rounds=4) -> Table:
    epochs = round(2 * LOOP_SECONDS / _beside_the_bare_job([sys.executable], 2, 0)[0].seconds) + 1
    rows, sizes = [], []
    for tool, prefix in _tools().items():
        count = rounds if tool == "watch" else 2
        starts = [_beside_the_bare_job(prefix, 0, turn) for turn in range(3 * count)]
        loops = [_beside_the_bare_job(prefix, epochs, turn) for turn in range(count)]
        costs = [watched.seconds / bare.seconds - 1 for bare, watched in loops]
        start_up = median(watched.start_up - bare.start_up for bare, watched in starts)
        length = median(bare.seconds for bare, _ in loops)
        each = ", ".join(f"{cost:+.1%}" for cost in costs)
        rows.append([tool, f"{length:.0f} s", f"{median(costs):+.1%}", each, f"{start_up:+.2f} s"])
        sizes += loops[-1][1].sizes
    early, late = (sizes[len(sizes) * fifth // 5] / MiB for fifth in (1, 4))
    caption = f"The watcher holds {early:.1f} MiB after a fifth of the loop, and {late:.1f} MiB after four fifths."
    columns = ["Tool", "Bare loop", "Median cost", "Each pair", "Start-up"]
    return Table("What watching a command costs", columns, rows, "measured", caption=caption)


if __name__ == "__main__":
    print(render_exhibit(measure(*map(int, sys.argv[1:2]))))
