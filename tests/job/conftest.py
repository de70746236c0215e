import os
import subprocess
import sys

import pytest

from trainkit.job import shell, startup


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "runs" / "epoch-1").mkdir(parents=True)
    for name in ("runs/last.pt", "runs/epoch-1/model.bin", "train.log"):
        (folder / name).write_text(f"old {name}")
    return folder


@pytest.fixture
def guarded(project, tmp_path):
    """Runs Python code or a command in the project as a trial would, and checks that no file there has changed."""

    def run(job, **orders):
        folder = tmp_path / "scratch" / str(len(list(tmp_path.glob("scratch/*"))))
        folder.mkdir(parents=True)
        given = startup.Orders("builtins:slice", guard_files=True, **orders)
        env = os.environ | startup.issue(given, folder, os.environ)
        env["PATH"] = shell.guarded_path(folder, os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
        before = contents(project)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(project)
            words = (sys.executable, "-c", job) if isinstance(job, str) else shell.observable(job, True)
            done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=120)
        assert contents(project) == before
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
