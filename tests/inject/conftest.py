import http.server
import os
import sys
import threading

import pytest

from trainkit.inject import startup
from trainkit.inject.sandbox import kernel_rules
from trainkit.report import Report
from trainkit.run.following import Follower
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.records import Job

needs_kernel_rules = pytest.mark.skipif(not kernel_rules.mechanism(), reason="this kernel cannot refuse writes")
# Old Pythons are guarded too. To test one that has no packages, name it here.
PYTHON = os.environ.get("TRAINKIT_JOB_PYTHON", sys.executable)
LOOP = """
import torch
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
def train(steps=12):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
"""


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A project, which is the working folder, with an output folder and a cache beside it. None of them may change."""
    for folder in ("project", "outside"):
        (tmp_path / folder / "runs" / "epoch-1").mkdir(parents=True)
        for name in ("runs/last.pt", "runs/epoch-1/model.bin", "train.log"):
            (tmp_path / folder / name).write_text(f"old {name}")
    (tmp_path / "hf" / "hub" / "models--a--b").mkdir(parents=True)
    (tmp_path / "hf" / "hub" / "models--a--b" / "weights").write_text("downloaded")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path


@pytest.fixture
def project(home):
    return home / "project"


@pytest.fixture(params=[pytest.param("kernel", marks=needs_kernel_rules), "no kernel"])
def either_protection(request, monkeypatch):
    if request.param == "no kernel":
        monkeypatch.setenv("TRAINKIT_NO_KERNEL_RULES", "1")
    return request.param


@pytest.fixture
def unharmed(home):
    """Waits for the run that `start()` returns, and checks that no file has changed or appeared."""

    def wait(start):
        before = contents(home)
        report = start().wait()
        assert contents(home) == before
        return report

    return wait


@pytest.fixture
def guarded(unharmed):
    """Runs Python code or a command as `trials` trials of one run, and returns what they printed."""

    def run(job, trials=1, python=sys.executable, **config):
        program, records = Program(command=(python, "-c", job) if isinstance(job, str) else job), []

        def drive(session):
            for _ in range(trials):
                handle = program.start(session, startup.JobConfig(**config), Job(timeout=120))
                records.append(session.follow(handle, Follower()))
            return Report("launch", "healthy", "")

        report = unharmed(lambda: Run(drive, verb="launch", warm=False))
        assert report.verdict == "healthy", report
        output = "".join(record.ranks[0].output for record in records)
        assert all(record.succeeded for record in records), output
        return output

    return run


class Requests(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append(f"{self.command} {self.path}")
        body = self.server.files.get(self.path, b"{}")
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Stands for a hub or a tracker, on loopback. `seen` lists the requests that reached it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Requests) as made:
        made.seen, made.files, made.url = [], {}, f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()
