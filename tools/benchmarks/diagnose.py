"""`diagnose` and `check` as whole commands, from a cold start.

For timm's row, set TIMM_CHECKOUT to a clone of huggingface/pytorch-image-models, and use a Python with torchvision.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from trainkit import lab
from trainkit.exhibits import Table
from trainkit.units import format_seconds
from trainkit.views.text import render_exhibit

LIGHTNING = """\
import lightning as L
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Refiner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Linear(16, 16), nn.Linear(16, 16)

    def training_step(self, x, _):
        x = self.stem(x)
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=True)
        return x.square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loader = torch.utils.data.DataLoader(torch.randn(4096, 16), batch_size=16)
L.Trainer(devices=2, strategy="ddp", max_epochs=3).fit(Refiner(), loader)
"""
TIMM_OPTIONS = "--model resnet18 --img-size 32 --num-classes 4 -b 8 -j 1 --epochs 3"


def lesson_script() -> str:
    cells = json.loads(lab.lessons()[5].read_text(encoding="utf-8"))["cells"]
    sources = ("".join(cell["source"]) for cell in cells)
    return next(text for text in sources if text.startswith("%%trainkit") and "backward" in text).partition("\n")[2]


def timed(label: str, target: str, tool: list[str], job: list[str], folder: str) -> list[str]:
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    started = time.monotonic()
    command = [sys.executable, "-m", "trainkit", *tool, "--json", *job]
    report = json.loads(subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE).stdout)
    found = ", ".join(finding["id"] for finding in report["findings"])
    return [label, format_seconds(time.monotonic() - started), target, f"{report['verdict']} {found}"]


def timed_script(label: str, target: str, tool: list[str], script: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        return timed(label, target, tool, ["train.py"], folder)


def timed_timm(checkout: str) -> list[str]:
    from torchvision.datasets import FakeData

    with tempfile.TemporaryDirectory() as data:
        for split, count in (("train", 192), ("val", 32)):
            for index, (image, _) in enumerate(FakeData(count, (3, 40, 40))):
                (folder := Path(data, split, str(index % 4))).mkdir(parents=True, exist_ok=True)
                image.save(folder / f"{index}.jpg")
        job = ["--", "bash", "distributed_train.sh", "2", "--data-dir", data, *TIMM_OPTIONS.split()]
        return timed("timm, resnet18 at 32 px, two ranks: `diagnose`", "60 s", ["diagnose", "--gpu=T4"], job, checkout)


def measure() -> Table:
    rows = [timed_script("Lesson 5's script: `diagnose`", "", ["diagnose", "--gpu=T4"], lesson_script())]
    if find_spec("lightning"):
        rows.append(timed_script("Lightning on two devices: `check` with all its fixes", "15 s", ["check"], LIGHTNING))
    if checkout := os.environ.get("TIMM_CHECKOUT"):
        rows.append(timed_timm(checkout))
    return Table("Whole commands, from a cold start", ["Job", "Time", "Target", "Result"], rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
