import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MOCK = ROOT / "tests" / "mock_cuda" / "run"

# A shell starts background jobs with Ctrl-C ignored, and the tests' own jobs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def unavailable(reason):
    """CI has everything, so there a missing piece is a failure rather than a skip."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def has_real_gpu():
    probe = "import torch; print(torch.cuda.is_available() and 'Mock' not in torch.cuda.get_device_name())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout.strip() == "True"


def pytest_ignore_collect(collection_path, config):
    """Other tests' imports would slow `-m quick`, and `-m gpu` runs on machines that lack them, such as Jupyter."""
    marker = config.option.markexpr
    if marker in ("gpu", "rehearsal", "quick", "libraries") and collection_path.match("test_*.py"):
        return f"mark.{marker}" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_itemcollected(item):
    if item.get_closest_marker("browser") or item.get_closest_marker("mock_cuda"):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_real_gpu():
        pytest.skip("needs a real CUDA device")


@pytest.fixture(autouse=True)
def quick_tests_start_no_python(request, monkeypatch):
    if not request.node.get_closest_marker("quick"):
        return
    start = subprocess.Popen.__init__

    def checked(process, args, *more, **options):
        if sys.executable in map(str, args):  # matplotlib and `platform` may run small system tools
            pytest.fail("a quick test started a Python process")
        start(process, args, *more, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", checked)


@pytest.fixture(scope="session")
def cuda_python():
    python = os.environ.get("TRAINKIT_CUDA_PYTHON", sys.executable)
    probe = "import os, sys; sys.exit(not any(os.path.isdir(p + '/nvidia/cu13/include') for p in sys.path))"
    if sys.platform != "linux" or subprocess.run([python, "-c", probe]).returncode:
        unavailable("the mock driver needs the CUDA 13 build of torch: name its Python in TRAINKIT_CUDA_PYTHON")
    return python


@pytest.fixture(scope="session")
def mock_cuda(cuda_python):
    """Runs the CUDA build's Python on the mock driver."""

    def run(*python_args, capacity="16GiB", devices=1, env=None, check=True):
        settings = {"MOCK_CUDA_CAPACITY": str(capacity), "MOCK_CUDA_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
        command = ["bash", MOCK, cuda_python, *map(str, python_args)]
        done = subprocess.run(command, env=os.environ | settings | (env or {}), capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done

    return run
