"""A job that makes no progress is never healthy, and is left running."""

import shutil
import subprocess
import sys
import sysconfig
import time
from types import SimpleNamespace

import pytest

import trainkit as tk
from harness.kernel import eventually
from tests.leaks.conftest import posix_only
from trainkit.meters.samples import TreeSample
from trainkit.observers.frames import Frame
from trainkit.observers.waiting import Position, Waiting
from trainkit.runner.stalls import RankState, Stall, StallWatch, is_deadlock

UNEVEN = """
import torch, torch.distributed as dist
def train(rank):
    dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    other = dist.new_group()
    for x in torch.utils.data.DataLoader(torch.ones(30 + rank, 8)):
        model(x).sum().backward()
    dist.barrier(other)
torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""
SPINS = """
import torch
for step, x in enumerate(torch.utils.data.DataLoader(range(100))):
    if step == 50:
        open(__file__ + ".ready", "w")
        while True:
            pass
"""


@posix_only
def test_a_deadlock_is_told_while_the_job_runs_on(tmp_path, capfd):
    (tmp_path / "train.py").write_text(UNEVEN)
    run = tk.watch(command=[sys.executable, tmp_path / "train.py"])
    try:
        eventually(lambda: run.partial and run.partial.findings, 120)
        assert run.state == "running" and not run.session.stopping.is_set()
    finally:
        run.session.stop(15)
    report = run.wait()
    assert (report.verdict, report.findings[0].id) == ("faulty", "ddp-rank-mismatch") and "Stuck" in report.summary
    first, second = report.findings[0].locations
    assert first.code == "dist.barrier(other)" and "30 batches" in first.note and "collective `barrier`" in first.note
    assert second.code == "model(x).sum().backward()" and second.note.startswith("rank 1 is in backward, after 31")
    assert "model.join()" in report.findings[0].fixes[0].summary
    assert "It is left running" in capfd.readouterr().err


def test_a_busy_job_that_takes_no_step_is_not_healthy(tmp_path):
    (tmp_path / "train.py").write_text(SPINS)
    report = tk.watch(tk.Source.from_file(tmp_path / "train.py"), seconds=8).wait()
    assert (report.verdict, report.findings[0].id, report.facts["stuck"]) == ("inconclusive", "stuck", True), report


@posix_only
def test_an_idle_job_that_is_attached_to_is_not_healthy_and_py_spy_gives_its_line(tmp_path):
    (tmp_path / "job.py").write_text("import sys\nprint(flush=True)\nsys.stdin.read()\n")
    with subprocess.Popen([sys.executable, tmp_path / "job.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        report = tk.watch(pid=job.pid, seconds=9).wait()
        assert job.poll() is None
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "stuck"), report
    if "stacks" in report.unknown:
        is_installed = shutil.which("py-spy") or shutil.which("py-spy", path=sysconfig.get_path("scripts"))
        assert ("not allowed" if is_installed else "not installed") in report.unknown["stacks"]
    else:
        assert report.findings[0].locations[0].code == "sys.stdin.read()"


def waiting(code, doing="", idle=False, steps=5):
    return Waiting([Frame("train.py", len(code), "train", code, True)], doing, idle, Position(steps))


@pytest.mark.parametrize(
    ("places", "seconds", "expected"),
    [
        ([waiting("total += loss.item()", steps=6), waiting("dist.barrier()", "is in `barrier`")], 70, True),
        ([waiting("total += loss.item()", steps=6), waiting("dist.barrier()", "is in `barrier`")], 20, False),
        ([waiting("loss.backward()", "is in backward")] * 2, 70, False),
        ([waiting("upload(path)", idle=True), waiting("dist.barrier()", "is in `barrier`", idle=True)], 70, False),
    ],
)
def test_only_ranks_that_all_wait_for_each_other_are_a_deadlock(monkeypatch, places, seconds, expected):
    stall, ranks, start = Stall(), [RankState(2**30 + n, n, place) for n, place in enumerate(places)], time.monotonic()
    assert not is_deadlock(stall, ranks)
    monkeypatch.setattr("trainkit.runner.stalls.time", SimpleNamespace(monotonic=lambda: start + seconds))
    assert is_deadlock(stall, ranks) == expected


@pytest.mark.parametrize(("doing", "expected"), [("is in `all_reduce`", True), ("is in backward", False), ("", False)])
def test_a_busy_rank_whose_steps_are_not_seen_is_stuck_only_in_a_collective(doing, expected):
    rank = RankState(2**30, 0, waiting("train()", doing), since=time.monotonic() - 20)
    assert bool(StallWatch().look([rank], TreeSample(0, [], "pss"))) == expected
