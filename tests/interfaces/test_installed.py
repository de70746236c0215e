"""The package works from a wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile

from tests.conftest import ROOT

SCRIPT = """
import pathlib, sys, torch, trainkit as tk
from trainkit import lab
from trainkit.lessons.allocator import SAMPLE_SNAPSHOT
assert pathlib.Path(tk.__file__).parent.parent.name == "installed"
lab.copy_lessons(pathlib.Path("lessons"))
assert tk.replay(SAMPLE_SNAPSHOT).facts["peak_reserved_bytes"] and tk.drill(1).source.text
print(tk.check(torch.nn.Linear(3, 2), torch.randn(4, 3), fixes=False).wait().verdict)
"""


def test_a_wheel_holds_the_lessons_and_runs_a_check(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, text=True) == "healthy\n"
    assert sorted(os.listdir(tmp_path / "lessons")) == sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))
