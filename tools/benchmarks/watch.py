"""What watching costs a job, beside memray and tracemalloc: python -m tools.benchmarks.watch

Each tool runs the same source in a process forked from a warm server, in turns. The job times its own loop and
its worker reports its own private memory, so that no tool measures itself.
"""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import trainkit as tk
from trainkit.exhibits import Table
from trainkit.run.handle import Run
from trainkit.run.records import Job
from trainkit.run.source import Source
from trainkit.units import MiB
from trainkit.views.text import render_exhibit

PIPELINE = """
import ctypes, json, time
import psutil, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
for setting in (-1, -3):  # glibc's trim and mmap thresholds: left to move, they swing a run's time by a fifth
    ctypes.CDLL(None).mallopt(setting, 1 << 25)
EPOCHS, STEPS = 3, {steps}
model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
times = []

class Images(Dataset):
    def __init__(self):
        self.paths = [f"train/{{index}}.jpg" for index in range({samples})]
        self.fetched = 0

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.fetched += 1
        if self.fetched == EPOCHS * STEPS * 32:
            with open({folder!r} + "/worker", "w") as file:
                file.write(str(psutil.Process().memory_full_info().uss))
        return torch.rand(1024), len(self.paths[index]) % 10

def make_loader():
    loader = DataLoader(Images(), 32, sampler=range(STEPS * 32), num_workers=1, persistent_workers=True)
    times.append(time.perf_counter())
    return loader

done, in_steps = 0, 0.0

def step(batch):
    global done, in_steps
    started = time.perf_counter()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()
    done, in_steps = done + 1, in_steps + time.perf_counter() - started
    if done == EPOCHS * STEPS:
        with open({folder!r} + "/seconds", "w") as file:
            seconds = time.perf_counter() - times[0]
            json.dump([seconds, seconds - in_steps], file)
"""


def _loop(shipped, tool, folder):
    loader = shipped["make_loader"]()

    def train():
        for _ in range(shipped["EPOCHS"]):
            for batch in loader:
                shipped["step"](batch)

    if tool == "memray":
        import memray

        with memray.Tracker(Path(tempfile.mkdtemp(dir=folder)) / "trace", follow_fork=True):
            return train()
    if tool == "tracemalloc":
        import tracemalloc

        tracemalloc.start()
    train()


def _once(tool, samples, steps):
    """Seconds in the loop, those of them between steps, and the worker's private bytes at its last batch."""
    from tools.benchmarks.watch import _loop  # by the name that a rank can import

    with tempfile.TemporaryDirectory() as folder:
        source = Source(PIPELINE.format(folder=folder, samples=samples, steps=steps))
        if tool == "watch":
            tk.watch(source).wait()
        else:
            job = Job(_loop, (tool, folder), process_group=False, sample_seconds=None)
            Run(
                lambda session: session.run(job) and tk.Report("benchmark", "healthy", ""), verb=tool, ship=source
            ).wait()
        seconds, private = (json.loads((Path(folder) / name).read_text()) for name in ("seconds", "worker"))
        return [*seconds, private]


def measure() -> Table:
    peers = ["tracemalloc", *(["memray"] if find_spec("memray") else [])]
    jobs = [  # name, samples, steps an epoch, tools, rounds
        ("short", 20_000, 80, ["watch", *peers], 7),
        ("a million items", 1_000_000, 80, ["watch"], 7),
        ("ten times the steps", 40_000, 800, ["watch"], 3),
    ]
    rows = []
    for name, samples, steps, tools, rounds in jobs:
        readings = {tool: [] for tool in ("none", *tools)}
        for _ in range(rounds):
            for tool, taken in readings.items():
                taken.append(_once(tool, samples, steps))
        medians = {tool: [median(column) for column in zip(*taken, strict=True)] for tool, taken in readings.items()}
        seconds = medians["none"][0]
        for tool in tools:
            slower, paused, larger = (ours - base for ours, base in zip(medians[tool], medians["none"], strict=True))
            job = f"{name}: {3 * steps:,} steps, {seconds:.1f} s"
            rows.append([job, tool, f"{slower / seconds:+.1%}", f"{paused:+.2f} s", f"{larger / MiB:+.1f} MiB"])
    columns = ["Job, unwatched", "Tool", "Time", "Time between steps", "Worker's private memory"]
    return Table("What watching costs", columns, rows, "measured", caption="Medians of interleaved runs.")


if __name__ == "__main__":
    print(render_exhibit(measure()))
