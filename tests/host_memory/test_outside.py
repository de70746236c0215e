"""Following a running job by its pid, and a command that `watch` starts."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

import trainkit as tk
from tests.host_memory.conftest import curve, needs_pss, posix_only

# A launcher with two ranks that each fork a worker, as under torchrun. Any signal would be written down.
TREE = """
import os, signal, subprocess, sys, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGCONT, signal.SIGHUP):
    signal.signal(number, lambda number, _: print("signal", number, flush=True))
if "RANK" not in os.environ:
    ranks = [subprocess.Popen([sys.executable, __file__], env={**os.environ, "RANK": rank}) for rank in "01"]
elif os.fork() == 0:
    parent, kept = os.getppid(), []
    os.write(1, b"ready\\n")  # in one write, since two workers share the pipe
    while os.getppid() == parent:
        kept.append(b"x" * (1 << 18))
        time.sleep(0.02)
    sys.exit()
sys.stdin.read()
"""
TRAINING = """
import os, sys, time
from torch.utils.data import DataLoader
kept = []
def collate(indices):
    kept.append(b"x" * (1 << 18))
    time.sleep(0.02)
    return indices
for (index,) in DataLoader(range(10**6), num_workers=1, collate_fn=collate, multiprocessing_context="fork"):
    if index == 0:
        os.write(1, b"ready\\n")
    if os.path.exists(sys.argv[1]):
        break
"""
LEAKING = """
import time
kept, end = [], time.time() + 9
while time.time() < end:
    kept.append(b"x" * (1 << 19))
    time.sleep(0.02)
"""
STEADY = "import time\ndata = b'x' * (100 << 20)\ntime.sleep(9)"


@contextmanager
def running(*arguments):
    """A Python process that ends when its standard input is closed."""
    with subprocess.Popen(
        [sys.executable, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as job:
        yield job


@needs_pss
def test_a_running_tree_is_labelled_and_judged_and_never_signalled(tmp_path):
    (tmp_path / "tree.py").write_text(TREE)
    with running(tmp_path / "tree.py") as job:
        assert [job.stdout.readline() for _ in "01"] == ["ready\n"] * 2
        report = tk.watch(pid=job.pid, seconds=6).wait()
        assert job.poll() is None
        job.stdin.close()
        assert job.stdout.read() == ""
    assert report.facts["processes"] == ["main", "rank 0", "rank 1", "rank 0 worker 0", "rank 1 worker 0"]
    assert (report.facts["growth"], report.facts["where"]) == ("leak", "workers")
    assert report.facts["seconds_left"] > 0 and "already running" in report.unknown["holder"]


@needs_pss
@pytest.mark.slow
def test_real_torchrun_is_followed_down_to_its_dataloader_workers(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    with running(*torchrun, "--rdzv-endpoint=127.0.0.1:0", tmp_path / "train.py", tmp_path / "stop") as job:
        try:
            assert [job.stdout.readline() for _ in "01"] == ["ready\n"] * 2
            report = tk.watch(pid=job.pid, seconds=8).wait()
        finally:
            (tmp_path / "stop").touch()
    assert job.returncode == 0
    assert sorted(report.facts["processes"]) == ["main", "rank 0", "rank 0 worker 0", "rank 1", "rank 1 worker 0"]
    assert (report.facts["growth"], report.facts["where"]) == ("leak", "workers")


@needs_pss
@pytest.mark.parametrize("seconds", [None, 5])
def test_a_tree_that_is_slow_to_read_is_still_read_often_enough(monkeypatch, seconds):
    monkeypatch.setattr("trainkit.host_memory.attaching.USUAL_SECONDS", 0.1)
    monkeypatch.setattr("trainkit.run.host_meter.TreeSampler.pause", lambda self, shortest: 5 if seconds else shortest)
    with running("-c", "import sys; print(flush=True); sys.stdin.read()") as job:
        job.stdout.readline()
        assert len(curve(tk.watch(pid=job.pid, seconds=seconds).wait()).x) >= 8


def test_a_process_that_ends_midway_keeps_its_curve():
    with running("-c", "import sys; print(flush=True); sys.stdin.read()") as job:
        job.stdout.readline()
        run = tk.watch(pid=job.pid, seconds=300)
        while not run.session.history.exhibits():
            time.sleep(0.05)
        job.stdin.close()
        report = run.wait(60)
    assert "ended during the watch" in report.summary and len(curve(report).x) >= 2
    assert (report.verdict, report.facts["growth"]) == ("inconclusive", "undecided")


def test_a_missing_process_is_refused():
    with running("-c", "pass") as job:
        job.wait()
    assert not psutil.pid_exists(job.pid)
    with pytest.raises(tk.BadInput, match=f"no process {job.pid}"):
        tk.watch(pid=job.pid)


@needs_pss
def test_a_forbidden_process_is_refused():
    private = "import ctypes, sys; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); print(flush=True); sys.stdin.read()"
    as_nobody = (
        "import os, sys, trainkit as tk, trainkit.host_memory.attaching; tk.watch\n"  # only root may be able to import
        "os.geteuid() or os.setuid(65534); tk.watch(pid=int(sys.argv[1]))"
    )
    with running("-c", private) as job:
        job.stdout.readline()
        done = subprocess.run([sys.executable, "-c", as_nobody, str(job.pid)], capture_output=True, text=True)
    assert f"Not permitted to read process {job.pid}" in done.stderr


@pytest.mark.slow
def test_commands_are_judged_without_their_start_up():
    command = [sys.executable, "-m", "trainkit", "watch", "--json", "--", sys.executable, "-c", LEAKING]
    steady = tk.watch(command=[sys.executable, "-c", STEADY])
    done = subprocess.run(command, capture_output=True, text=True)
    facts = json.loads(done.stdout)["facts"]
    assert (done.returncode, facts["growth"], facts["where"], facts["exit_code"]) == (0, "leak", "main", 0)
    assert (steady.wait().verdict, steady.wait().facts["growth"]) == ("healthy", "flat")


def test_a_failing_command_shows_the_output_that_went_to_a_file(capfd):
    report = tk.watch(command=[sys.executable, "-c", "raise SystemExit('no data found')"]).wait()
    assert (report.verdict, report.facts["exit_code"]) == ("faulty", 1)
    assert "no data found" in report.exhibits[-1].text


@posix_only
def test_a_command_is_ended_when_its_time_is_up():
    report = tk.watch(command=["sleep", "600"], seconds=0.2).wait()
    assert "then ended" in report.summary and report.findings == [] and report.facts["exit_code"] == -signal.SIGTERM
