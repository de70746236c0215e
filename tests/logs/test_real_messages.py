"""Failures made by the installed torch, explained from their text alone."""

import json
import os
import resource
import signal
import textwrap

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import trainkit as tk
from tests.logs.messages import ids
from trainkit.run.handle import Run
from trainkit.run.records import Job
from trainkit.units import GiB, MiB


class Net(nn.Module):
    def __init__(self, route, width=4):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, width)
        self.route = route

    def forward(self, x, step):
        return self.route(self, self.stem(x), step)


def train(route, finish=lambda model, output: output, **options):
    model = DDP(Net(route), **options)
    for step in range(4):
        finish(model, model(torch.ones(2, 4), step)).sum().backward()


def reentrant(net, x):
    return checkpoint(net.block, x, use_reentrant=True)


def repeated_checkpoint():
    train(lambda net, x, step: net.head(reentrant(net, reentrant(net, x))))


def checkpoint_with_flag():
    train(lambda net, x, step: net.head(reentrant(net, x)), find_unused_parameters=True)


def head_outside_forward():
    train(lambda net, x, step: net.block(x), lambda model, x: model.module.head(x), find_unused_parameters=True)


def unused_block():
    train(lambda net, x, step: net.head(x))


def branch_joins_late():
    train(lambda net, x, step: net.head(net.block(x) if step > 1 else x), static_graph=True)


def branch_drops_out():
    train(lambda net, x, step: net.head(x if step > 1 else net.block(x)), static_graph=True)


def static_graph_accumulates():
    model = DDP(nn.Linear(4, 4), static_graph=True)
    with model.no_sync():
        model(torch.ones(2, 4)).sum().backward()


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        return super().forward(x) * self.scale


def buffer_overwritten():
    model = DDP(Scaled())
    first = model(torch.ones(2, 4))
    # Newer versions hide their own copy from autograd on the CPU, so make the one that older versions make.
    model.module.scale.copy_(torch.ones(4))
    first.sum().backward()


def other_shapes():
    DDP(Net(None, width=4 + dist.get_rank()))


def other_layers():
    DDP(nn.Sequential(*(nn.Linear(4, 4) for _ in range(1 + dist.get_rank()))))


def keyword_for_the_function():
    checkpoint(torch.softmax, torch.ones(2, requires_grad=True), dim=0, use_reentrant=True)


def wrapper_takes_no_keywords():
    checkpoint(lambda *inputs: torch.softmax(*inputs), torch.ones(2), dim=0, use_reentrant=False)


def wrong_keyword_inside_the_block():
    checkpoint(lambda x: nn.Linear(2, 2)(x, mask=None), torch.ones(2), use_reentrant=False)


def no_keyword():
    checkpoint(torch.sin, torch.ones(2, requires_grad=True))


def frozen_input():
    checkpoint(nn.Linear(4, 4), torch.ones(4), use_reentrant=True).sum().backward()


def recompute(*runs):
    runs = iter(runs)
    checkpoint(lambda x: next(runs)(x), torch.ones(4, requires_grad=True), use_reentrant=False).sum().backward()


def other_shape_again():
    recompute(lambda x: x[:2].sin(), lambda x: x[:3].sin())


def fewer_tensors_again():
    recompute(lambda x: x.sin().sin(), lambda x: x.sin())


def gradient_penalty():
    x = torch.ones(4, requires_grad=True)
    torch.autograd.grad(checkpoint(torch.sin, x, use_reentrant=True).sum(), x)


def load(collate):
    return DataLoader(range(400), num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=120)


def keeps_every_batch():
    limit = len(os.listdir("/dev/fd")) + 60
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    list(load(torch.tensor))


def worker_gets(number):
    list(load(lambda batch: os.kill(os.getpid(), number)))


def worker_killed():
    worker_gets(signal.SIGKILL)


def worker_bus_error():
    worker_gets(signal.SIGBUS)


def worker_segfault():
    worker_gets(signal.SIGSEGV)


def activation_changed_in_place():
    torch.ones(4, requires_grad=True).sigmoid().add_(1).sum().backward()


def huge_tensor():
    torch.empty(2**55)


TWICE, KEYWORD, AGAIN = "ddp-ready-twice", "checkpoint-kwarg", "checkpoint-recompute-mismatch"
CHECKPOINTED = ["repeated-checkpoint", "checkpoint-with-find-unused"]
# The function, its ranks, and the root cause with some of its facts.
SCENARIOS = [
    (repeated_checkpoint, 2, TWICE, {"routes": CHECKPOINTED}),
    (checkpoint_with_flag, 2, TWICE, {"routes": CHECKPOINTED[::-1], "parameter_name": "block.bias"}),
    (head_outside_forward, 2, TWICE, {"routes": ["used-outside-forward"]}),
    (unused_block, 2, "ddp-unused-params", {"parameter_index": 2}),
    (branch_joins_late, 2, "ddp-static-graph-changed", {}),
    (branch_drops_out, 2, "ddp-static-graph-changed", {"parameter_index": 2}),
    (static_graph_accumulates, 2, "ddp-static-graph-no-sync", {}),
    (buffer_overwritten, 2, "ddp-inplace-buffer", {}),
    (other_shapes, 2, "ddp-rank-mismatch", {"parameter_index": 4, "rank": 1}),
    (other_layers, 2, "ddp-rank-mismatch", {}),
    (keyword_for_the_function, 1, KEYWORD, {}),
    (wrapper_takes_no_keywords, 1, KEYWORD, {}),
    (no_keyword, 1, "checkpoint-implicit-reentrant", {}),
    (frozen_input, 1, "checkpoint-no-grad", {}),
    (other_shape_again, 1, AGAIN, {}),
    (fewer_tensors_again, 1, AGAIN, {}),
    (gradient_penalty, 1, "checkpoint-autograd-grad", {}),
    (keeps_every_batch, 1, "fd-exhausted", {}),
    (worker_killed, 1, "host-oom-kill", {}),
    (worker_bus_error, 1, "shm-exhausted", {}),
    (huge_tensor, 1, "host-alloc-failed", {}),
    (worker_segfault, 1, "worker-crashed", {}),
    (activation_changed_in_place, 1, None, {}),
]


def call(shipped):
    shipped()


def log_of(fn, ranks):
    """What the ranks would have written to a terminal."""

    def drive(session):
        record = session.run(Job(fn=call, ranks=ranks, device="cpu", timeout=180, sample_seconds=None))
        texts = [
            rank.output
            + textwrap.indent(rank.crash.traceback if rank.crash else "", f"[rank{rank.rank}]: " * (ranks > 1))
            for rank in record.ranks
        ]
        return tk.Report("launch", "inconclusive", "", results=texts)

    return "\n".join(Run(drive, verb="launch", ship=fn).wait().results)


@pytest.mark.parametrize(
    ("fn", "ranks", "id", "facts"), SCENARIOS, ids=[scenario[0].__name__ for scenario in SCENARIOS]
)
def test_the_installed_torchs_message(fn, ranks, id, facts):
    log = log_of(fn, ranks)
    report = tk.explain(log)
    assert ids(report)[:1] == ([id] if id else []), log
    if id:
        assert {key: report.findings[0].facts[key] for key in facts} == facts, log
    else:
        assert report.facts["last_exception"].startswith("RuntimeError")


def test_a_wrong_keyword_inside_a_block_is_not_checkpoints():
    report = tk.explain(log_of(wrong_keyword_inside_the_block, 1))
    assert ids(report) == [] and "keyword argument 'mask'" in report.facts["first_exception"]


def test_a_real_message_names_the_parameters():
    def with_names():
        dist.set_debug_level(dist.DebugLevel.INFO)
        unused_block()

    assert set(tk.explain(log_of(with_names, 2)).findings[0].names) == {"block.weight", "block.bias"}


ON_THE_MOCK = """
import json, subprocess, sys, traceback, torch

def take(mebibytes):
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")

def fails(name, action):
    try:
        action()
    except RuntimeError:
        logs[name] = traceback.format_exc()

logs = {}
held = take(6000)
fails("full", lambda: take(3000))
del held
held = take(100)  # pins the cached 6000 MiB segment
fails("fragmentation", lambda: take(6200))
del held
torch.cuda.empty_cache()

torch.cuda.set_per_process_memory_fraction(0.25)
fails("capped", lambda: take(3000))
torch.cuda.set_per_process_memory_fraction(1.0)

loader = torch.utils.data.DataLoader([1], None, num_workers=1, collate_fn=take, multiprocessing_context="fork")
fails("fork", lambda: list(loader))

hog = "import torch; x = torch.empty(6 << 30, dtype=torch.uint8, device='cuda'); print(flush=True); input()"
with subprocess.Popen([sys.executable, "-c", hog], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
    other.stdout.readline()
    fails("other-process", lambda: take(3000))
    other.communicate(b"\\n")
print(json.dumps(logs))
"""


@pytest.mark.mock_cuda
def test_the_real_allocators_messages(mock_cuda):
    logs = json.loads(mock_cuda("-c", ON_THE_MOCK, capacity="8GiB").stdout)
    assert ids(tk.explain(logs.pop("fork"))) == ["cuda-fork"]
    facts = {cause: tk.explain(log).findings[0].facts for cause, log in logs.items()}
    assert [found["cause"] for found in facts.values()] == ["full", "fragmentation", "capped", "other-process"]
    expected = {"total_bytes": 8 * GiB, "allocated_bytes": 100 * MiB, "reserved_bytes": 6000 * MiB}
    assert {key: facts["fragmentation"][key] for key in expected} == pytest.approx(expected, rel=0.002)
