"""A model's class under `%%trainkit`, from Shift+Enter to its first answer, in a kernel that has run one before."""

import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from tools.kernel import Kernel, start_kernel
from trainkit.exhibits import Table
from trainkit.run.host_meter import TreeSampler
from trainkit.units import format_bytes, format_seconds
from trainkit.views.text import render_exhibit

REPEATS = 3
RESNET = """
class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.body = nn.Sequential(
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width),
        )
        projection = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.shortcut = nn.Sequential(*projection if stride > 1 else ())

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()

class ResNet18(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU())
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.blocks = nn.Sequential(nn.MaxPool2d(3, 2, 1), *map(Block, widths, widths[1:]))
        self.head = nn.Linear(512, classes)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))
"""
# 6.7 billion parameters, which are 25 GiB in float32.
LANGUAGE_MODEL = """
class Layer(nn.Module):
    def __init__(self, width=4096, hidden=11008):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 2 * hidden, bias=False), nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 32, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * value)

class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32000, 4096), nn.Linear(4096, 32000, bias=False)
        self.layers = nn.Sequential(*(Layer() for _ in range(32)))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))
"""
SMALL = "model = nn.Linear(4, 2)"
SET_UP = """
%load_ext trainkit
import json, time
from trainkit.run.session import Session

processes, start = [], Session.start
Session.start = lambda self, job, **options: processes.append(job.ranks) or start(self, job, **options)

def print_answer(run, topic):
    while True:
        has_ended, report = run.done.is_set(), run.partial
        rows = [each for each in (report.questions if report else ()) if each.topic.startswith(topic)]
        if rows and rows[0].answer != "not checked":
            return print(json.dumps([sum(processes), f"{rows[0].topic}: {rows[0].answer}, {rows[0].detail}"]))
        assert not has_ended, report
        time.sleep(0.01)
"""


def answer(kernel: Kernel, code: str, topic: str) -> tuple[float, int, str]:
    """The seconds and the job processes until `topic` is answered, and the answer."""
    kernel.run("processes.clear()")
    started = time.monotonic()
    kernel.run(f"%%trainkit --gpu H200 --as run\nfrom torch import nn\n{code}")
    processes, text = json.loads(kernel.run(f"print_answer(run, {topic!r})"))
    seconds = time.monotonic() - started
    kernel.run("run.stop()")
    return seconds, processes, text


def peak_memory(kernel: Kernel, code: str, topic: str) -> int:
    """It has a run of its own, since sampling slows the job."""
    sampler, peak = TreeSampler({kernel.pid: "kernel"}), 0
    with ThreadPoolExecutor() as pool:
        running = pool.submit(answer, kernel, code, topic)
        while wait([running], 0.1).not_done:
            peak = max(peak, sampler.sample().total_bytes)
        running.result()
    return peak


def measure() -> Table:
    rows = []
    with tempfile.TemporaryDirectory() as folder, start_kernel(Path(folder)) as kernel:
        kernel.run(SET_UP)
        answer(kernel, SMALL, "GPU memory")
        for name, code, topic in (("ResNet-18", RESNET, "Gradients"), ("7B", LANGUAGE_MODEL, "GPU memory")):
            times, processes, texts = zip(*(answer(kernel, code, topic) for _ in range(REPEATS)), strict=True)
            memory = format_bytes(peak_memory(kernel, code, topic))
            rows.append([name, format_seconds(statistics.median(times)), str(max(processes)), memory, texts[0]])
    columns = ["Class", f"Median of {REPEATS}", "Job processes", "Peak host memory", "Answer"]
    return Table("A pasted model in a warm kernel. The target for ResNet-18 is 5 s", columns, rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
