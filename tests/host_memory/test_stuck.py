"""A job that makes no progress is never healthy, and is left running."""

import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

import trainkit as tk
from tests.host_memory.conftest import posix_only
from tools.kernel import eventually
from trainkit.host_memory.following import Watched
from trainkit.host_memory.trials import _RunFollower
from trainkit.inject.exits import Position, Waiting
from trainkit.inject.frames import Frame
from trainkit.run.samples import TreeSample
from trainkit.run.stalls import IdleClock, RankState, Stall, StallWatch, is_deadlock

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
@pytest.mark.slow
def test_a_deadlock_is_told_while_the_job_runs_on(tmp_path, capfd):
    (tmp_path / "train.py").write_text(UNEVEN)
    run = tk.watch(command=[sys.executable, tmp_path / "train.py"])
    try:
        eventually(lambda: run.partial and run.partial.findings, 120)
        assert run.state == "running" and not run.session.stopping.is_set()
    finally:
        run.session.real_job.pass_on(signal.SIGTERM)
    report = run.wait()
    assert (report.verdict, report.findings[0].id) == ("faulty", "ddp-rank-mismatch") and "got stuck" in report.summary
    first, second = report.findings[0].locations
    assert first.code == "dist.barrier(other)" and "30 batches" in first.note and "collective `barrier`" in first.note
    assert second.code == "model(x).sum().backward()" and second.note.startswith("rank 1 is in backward, after 31")
    assert "model.join()" in report.findings[0].fixes[0].summary
    assert "trainkit does not stop the job" in capfd.readouterr().err


EARLY_STOP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model, other = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1)), dist.new_group()
for epoch in range(9):
    for x in torch.utils.data.DataLoader(torch.ones(20, 8)):
        model(x).sum().backward()
    for x in torch.utils.data.DataLoader(torch.ones(5, 8)):
        pass
    if epoch == 2 and dist.get_rank() == 1:
        break
dist.barrier(other)
"""


@pytest.mark.slow
def test_a_rank_that_stops_early_is_told_to_share_its_decision():
    (finding,) = tk.watch(tk.Source(EARLY_STOP)).wait().findings
    assert finding.id == "ddp-rank-mismatch" and "left the training loop" in finding.detail
    assert [fix.id for fix in finding.fixes] == ["shared-decision"]


@pytest.mark.slow
def test_a_busy_job_that_takes_no_step_is_not_healthy(tmp_path):
    (tmp_path / "train.py").write_text(SPINS)
    report = tk.watch(tk.Source.from_file(tmp_path / "train.py"), seconds=8).wait()
    assert (report.verdict, report.findings[0].id, report.facts["stuck"]) == ("inconclusive", "stuck", True), report


@posix_only
@pytest.mark.slow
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


def waiting(code, doing="", idle=False, steps=5, waits_for_gpu=False):
    return Waiting([Frame("train.py", len(code), "train", code, True)], doing, idle, Position(steps), waits_for_gpu)


IN_BARRIER = waiting("dist.barrier()", "is in `barrier`")


@pytest.mark.parametrize(
    ("places", "seconds", "expected"),
    [
        # Under NCCL, a rank blocks at any line that waits for the GPU. The text of that line does not matter.
        ([waiting("x = x.cuda()", steps=6, waits_for_gpu=True), IN_BARRIER], 70, True),
        ([waiting("if loss.isnan():", steps=6, waits_for_gpu=True), IN_BARRIER], 70, True),
        ([waiting("kept = x[mask]", steps=6, waits_for_gpu=True), IN_BARRIER], 70, True),
        ([waiting("total += loss.item()", steps=6, waits_for_gpu=True), IN_BARRIER], 20, False),
        ([waiting("total += loss.item()", steps=6), IN_BARRIER], 70, False),
        ([waiting("loss.backward()", "is in backward")] * 2, 70, False),
        ([waiting("upload(path)", idle=True), waiting("dist.barrier()", "is in `barrier`", idle=True)], 70, False),
    ],
)
def test_only_ranks_that_all_wait_for_each_other_are_a_deadlock(monkeypatch, places, seconds, expected):
    stall, ranks, start = Stall(), [RankState(2**30 + n, n, place) for n, place in enumerate(places)], time.monotonic()
    assert not is_deadlock(stall, ranks)
    monkeypatch.setattr("trainkit.run.stalls.time", SimpleNamespace(monotonic=lambda: start + seconds))
    assert is_deadlock(stall, ranks) == expected


@pytest.mark.parametrize(("doing", "expected"), [("is in `all_reduce`", True), ("is in backward", False), ("", False)])
def test_a_busy_rank_whose_steps_are_not_seen_is_stuck_only_in_a_collective(doing, expected):
    rank = RankState(2**30, 0, waiting("train()", doing), since=time.monotonic() - 20)
    assert bool(StallWatch().look([rank], TreeSample(0, [], "pss"))) == expected


@pytest.fixture
def clock(monkeypatch):
    """Set `clock.now` to move the time."""
    fake = SimpleNamespace(now=1000.0)
    fake.time = fake.monotonic = lambda: fake.now
    monkeypatch.setattr("trainkit.run.stalls.time", fake)
    return fake


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells that a process waits for a core")
@pytest.mark.parametrize(("status", "seconds"), [(psutil.STATUS_RUNNING, 0), (psutil.STATUS_SLEEPING, 10)])
def test_a_job_that_waits_for_a_core_is_not_idle(clock, status, seconds):
    idle, process = IdleClock(), Mock(cpu_times=lambda: (0.0, 0.0), status=lambda: status)
    clock.now += 10
    assert idle.seconds([process]) == seconds


def test_the_time_that_a_job_was_suspended_is_no_stall(clock):
    stalls, rank = StallWatch(), RankState(2**30, steps=[(999.0, 1), (1000.0, 2)])
    clock.now += 3600
    assert stalls.look([rank], TreeSample(0, [], "pss")) is None
    clock.now += 10
    assert stalls.look([rank], TreeSample(0, [], "pss")).seconds == 10


@posix_only
@pytest.mark.parametrize("observer_failed", [False, True])
def test_an_idle_real_job_is_not_called_stuck_once_its_steps_cannot_be_seen(monkeypatch, observer_failed):
    looks = []
    monkeypatch.setattr(StallWatch, "_idle_seconds", lambda *_: 600.0)
    look = _RunFollower.look
    monkeypatch.setattr(_RunFollower, "look", lambda self: look(self) or looks.append(self._watched.samples[:]))
    monkeypatch.setattr(Watched, "observer_failed", observer_failed)
    monkeypatch.setattr("trainkit.host_memory.trials._REAL_POLL_SECONDS", 0.05)
    run = tk.watch(command=["sleep", "600"])
    eventually(lambda: sum(map(bool, looks)) > 1)
    run.stop()
    assert run.report.facts["stuck"] != observer_failed
