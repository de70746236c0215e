"""Errors that only a GPU would raise, and memory over all of a run's batches and epochs."""

import random
from itertools import groupby

import pytest
import torch

import trainkit as tk
from tests.gpu_memory.fit import jobs
from trainkit.gpu_memory.fit.diagnosis.exploring import largest_batch
from trainkit.gpu_memory.fit.records import Settings
from trainkit.units import GiB, MiB

SCRIPT = """\
import torch
from torch import nn
from torch.utils.data import DataLoader
model = nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(x):
    model(x.cuda()).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
"""


def fitted(body, **options):
    return tk.fit(tk.Source(SCRIPT + body, "train.py"), **{"gpu": "T4", "search": False} | options).wait()


def after_training(*lines):
    return (
        "for step in range(4):\n    train(torch.randn(4, 8))\ny = model(torch.randn(4, 8).cuda()).detach()\n"
        + "\n".join(lines)
    )


@pytest.mark.parametrize(
    "line", ["y + torch.ones(8)", "y.numpy()", "model(torch.ones(4, 8))", "torch.cat([y, torch.ones(1, 8)])"]
)
def test_what_cuda_refuses_is_a_device_mismatch(line):
    report = fitted(after_training(line))
    assert (report.verdict, report.findings[0].id) == ("faulty", "device-mismatch")
    assert report.findings[0].locations[0].code == line


def test_what_cuda_accepts_is_healthy():
    lines = [
        "y * torch.tensor(2.0)",
        "y[torch.tensor([0, 1])]",
        "y[torch.tensor([True] * 4)] = 0",
        "y.copy_(torch.ones(4, 8))",
    ]
    lines += ["y.cpu().numpy()", "y.numpy(force=True)", "y[0] = torch.ones(8)", "torch.ones(4, 8).to(y)", "model.cpu()"]
    assert fitted(after_training(*lines)).verdict == "healthy"


def test_an_exception_ends_the_trace_as_a_fault_only_if_it_is_surely_the_jobs():
    assert fitted(after_training("{}['accuracy']")).verdict == "faulty"
    assert fitted(after_training("assert y.sum() > 5")).verdict == "inconclusive"


def test_the_longest_batch_of_a_long_sorted_epoch_is_found():
    body = "for x in DataLoader(range(1, 100_001), collate_fn=lambda n: torch.empty(n[0], 8)):\n    train(x)"
    assert fitted(body).facts["peak_allocated_bytes"] > 16 * MiB + 3 * 99_000 * 8 * 4


def test_batches_that_grow_from_epoch_to_epoch_fill_the_cache():
    body = (
        "for epoch in range(1, 30):\n    for _ in DataLoader(range(8)):\n        train(torch.empty(epoch * 400_000, 8))"
    )
    facts = fitted(body, gpu="80GiB").facts
    assert facts["peak_reserved_bytes"] > 3 * facts["peak_allocated_bytes"]


@pytest.mark.parametrize(("reset", "verdict"), [("pass", "faulty"), ("kept = []", "healthy")])
def test_what_each_epoch_keeps_is_projected_to_the_last(reset, verdict):
    report = fitted(f"""kept = []
for epoch in range(100):
    for _ in DataLoader(range(50)):
        train(torch.empty(4, 8))
    {reset}
    with torch.no_grad():
        for _ in DataLoader(range(100)):
            kept.append(model(torch.empty(100_000, 8, device="cuda")))
""")
    assert report.verdict == verdict
    assert [finding.facts["bytes_per_epoch"] for finding in report.findings] == pytest.approx(
        [320e6] * (verdict == "faulty"), rel=0.05
    )


def test_the_loaders_batch_size_tells_which_dimension_counts_samples():
    body = "for x in DataLoader(torch.empty(999, 5000, 8), 16, collate_fn=nn.utils.rnn.pad_sequence):\n    train(x)"
    small, large = (fitted(body, batch_size=size).facts for size in (None, 128))
    assert (small["batch_size"], large["batch_size"]) == (16, 128)
    assert large["peak_allocated_bytes"] > 3 * small["peak_allocated_bytes"]


def test_the_largest_batch_does_not_depend_on_the_one_that_was_given():
    def model():
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6)))

    runs = (tk.fit(model, torch.empty(size, 2048, 1024, device="meta"), gpu=8 * GiB).wait() for size in (8, 32, 198))
    assert len({report.facts["largest_batch"] for report in runs} - {None}) == 1


def test_a_checkpoint_that_stays_on_the_gpu_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"old": torch.zeros(16 * MiB)}, "last.pt")
    body = "saved = torch.load('last.pt', map_location='cuda')\nfor step in range(9):\n    train(torch.empty(4, 8))"
    report = fitted(body, gpu=640 * MiB)
    finding = report.findings[0]
    assert finding.fixes[0].id == "drop-checkpoint" and "torch.load" in finding.locations[0].code
    assert report.facts["ledger"]["parameters"] < MiB


def test_validation_at_one_late_step_is_counted():
    body = "for step in range(10**4):\n    train(torch.randn(4, 8))\n    if step == 5000:\n"
    assert (
        fitted(body + "        with torch.no_grad(): model(torch.empty(2**30, 8, device='cuda'))").verdict == "faulty"
    )


def test_a_cpu_tensor_of_a_given_model_is_not_checked():
    class Shifted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.shift

    model = Shifted(8, 8)
    model.shift = torch.ones(8)
    report = tk.fit(model, torch.ones(4, 8), gpu="T4", search=False).wait()
    assert (report.verdict, report.questions[-1].topic) == ("inconclusive", "Devices")


def test_the_largest_batch_does_not_depend_on_the_order_of_consecutive_frees():
    settings, shuffler = Settings(capacity=2 * GiB), random.Random(0)

    def retrace(changed):
        return jobs.trace(batch_size=changed.batch_size)

    def shuffled(changed):
        found = retrace(changed)
        runs = [(is_free, list(run)) for is_free, run in groupby(found.events, key=lambda event: (event or 0) < 0)]
        found.events = [
            event for is_free, run in runs for event in (shuffler.sample(run, len(run)) if is_free else run)
        ]
        return found

    first = jobs.trace()
    expected = largest_batch(first, settings, retrace)
    assert expected.size > jobs.ROWS
    assert largest_batch(first, settings, shuffled) == expected


def test_the_tensor_types_of_older_code_move_tensors_as_on_a_gpu():
    lines = [
        "Tensor = torch.cuda.FloatTensor",
        "y + torch.ones(8).type(Tensor) + torch.ones(8).type('torch.cuda.HalfTensor') + torch.ones(8).type(y.type())",
        "y + Tensor(4, 8).fill_(1) + Tensor([1.0] * 8) + Tensor(y.size()) + Tensor(torch.ones(8).numpy())",
        "y.type(torch.LongTensor).numpy(), y + y.type(torch.float16)",
        "{'torch.cuda.FloatTensor': 1}[y.type()]",
        "torch.set_default_tensor_type('torch.cuda.FloatTensor')",
        "torch.cat([y[0], torch.Tensor([1.0]), torch.zeros(2), torch.linspace(0, 1, 3)])",
    ]
    assert fitted(after_training(*lines)).verdict == "healthy"
    assert fitted(after_training("y + y.type(torch.FloatTensor)")).findings[0].id == "device-mismatch"


@pytest.mark.parametrize(
    ("line", "verdict"), [("int(model.weight.is_meta * 'no' or 1)", "inconclusive"), ("int('no')", "faulty")]
)
def test_an_error_before_the_first_step_is_the_jobs_only_if_real_tensors_give_it_too(line, verdict):
    assert fitted(f"{line}\n{after_training()}").verdict == verdict


def test_a_long_validation_whose_values_are_computed_is_ended():
    body = """
for step in range(1, 10**6):
    x = torch.randn(4, 8).cuda()
    train(x[model(x).sum(1) > -1e9])
    if step % 5000 == 0:
        with torch.no_grad():
            for chunk in [torch.randn(2**21, 8)] * 10**5:
                y = model(chunk.cuda())
                y.cpu()
"""
    report = fitted(body, timeout=120)
    assert report.verdict == "healthy" and report.facts["peak_allocated_bytes"] > 128 * MiB, report
