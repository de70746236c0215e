"""A real job gets its signals and its time, and a launched function ends as a script would."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager

import pytest

import trainkit as tk
from tools.kernel import eventually

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals")

SAVES_SLOWLY = """
import os, signal, sys, time
def save(number, _):
    with open("last.pt", "a") as file:
        file.write(signal.Signals(number).name)
        file.flush()
        time.sleep(0.5)
        file.write(" whole")
    sys.exit(0)
for name in sys.argv[1:]:
    signal.signal(getattr(signal, name), save)
open("ready", "w").write(str(os.getpid()))
time.sleep(600)
"""
JOB = [sys.executable, "job.py", "SIGINT", "SIGTERM"]


@contextmanager
def trainkit(folder, *arguments, script=SAVES_SLOWLY, **options):
    (folder / "job.py").write_text(script)
    with subprocess.Popen(
        [sys.executable, "-m", "trainkit", *arguments],
        cwd=folder,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **{"stdout": subprocess.PIPE, "text": True} | options,
    ) as process:
        eventually(lambda: (folder / "ready").exists() and (folder / "ready").read_text(), 100)
        yield process


@pytest.mark.parametrize(
    ("name", "command"),
    [("SIGINT", JOB), ("SIGTERM", JOB), ("SIGTERM", ["sh", "-c", " ".join(JOB) + "; echo done"])],
)
def test_the_job_gets_the_signal_and_its_time_and_the_report_is_saved(tmp_path, name, command):
    with trainkit(tmp_path, "watch", "--save", "report.json", "--", *command) as process:
        process.send_signal(getattr(signal, name))
        assert "INCONCLUSIVE" in process.stdout.read()
    assert (tmp_path / "last.pt").read_text() == f"{name} whole"
    assert tk.load(tmp_path / "report.json").findings == []


def test_a_schedulers_warning_is_passed_on(tmp_path):
    with trainkit(tmp_path, "watch", "--", *JOB, "SIGUSR1") as process:
        process.send_signal(signal.SIGUSR1)
        process.stdout.read()
    assert (tmp_path / "last.pt").read_text() == "SIGUSR1 whole"


def test_all_output_and_input_pass_through_on_their_own_streams():
    script = "import sys; print(input() * 500_000); print('warned', file=sys.stderr)"
    command = [sys.executable, "-m", "trainkit", "watch", "--", sys.executable, "-c", script]
    done = subprocess.run(command, input="ab\n", capture_output=True, text=True)
    assert done.stdout.startswith("ab" * 500_000 + "\n") and done.stderr == "warned\n"
    done = subprocess.run([*command[:4], "--json", *command[4:]], input="ab\n", capture_output=True, text=True)
    assert json.loads(done.stdout)["verb"] == "watch" and "ab" * 500_000 in done.stderr


def test_sigterm_to_a_watch_of_functions_saves_the_report_so_far(tmp_path):
    os.mkfifo(tmp_path / "stepped")  # a trial can change no file, but it can still open a pipe for reading
    (tmp_path / "ready").write_text("1")
    script = "import itertools\nmake_loader = itertools.count\ndef step(n):\n if n == 99: open('stepped').close()"
    with trainkit(tmp_path, "watch", "job.py", "--save", "report.json", script=script) as process:
        open(tmp_path / "stepped", "w").close()
        process.terminate()
        assert "until it was stopped" in " ".join(process.stdout.read().split())
    assert tk.load(tmp_path / "report.json").facts["steps"] > 90


@pytest.mark.parametrize("raises", [False, True])
def test_a_launched_function_finishes_its_threads_and_files(tmp_path, raises):
    def train():
        import threading

        global left_open
        threading.Thread(target=lambda: time.sleep(0.5) or (tmp_path / "last.pt").write_text("whole")).start()
        left_open = [open(tmp_path / "log", "w"), gzip.open(tmp_path / "log.gz", "wt")]  # noqa: SIM115
        for file in left_open:
            file.write("loss")
        left_open.append(zipfile.ZipFile(tmp_path / "all.zip", "w"))
        left_open[-1].writestr("entry", "loss")
        if raises:
            raise ValueError("after the save began")

    assert tk.launch(train).wait().verdict == ("faulty" if raises else "healthy")
    assert (tmp_path / "last.pt").read_text() == "whole"
    assert (tmp_path / "log").read_bytes() == gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"loss"
    assert zipfile.ZipFile(tmp_path / "all.zip").read("entry") == b"loss"


@pytest.mark.parametrize("broken", ["trials.Collector", "starting.keep_sample"])
def test_an_error_in_trainkit_itself_does_not_end_the_job(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(f"trainkit.host_memory.{broken}", None)
    job = "import sys, time; time.sleep(3); open(sys.argv[1], 'w')"
    report = tk.watch(command=[sys.executable, "-c", job, tmp_path / "finished"]).wait()
    assert report.findings[0].id == "internal-error" and (tmp_path / "finished").exists()
