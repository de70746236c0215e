import sys
from pathlib import Path

import pytest

import trainkit as tk
from trainkit.run import host_meter
from trainkit.run.source import Source

PIPELINES = Path(__file__).parent / "pipelines"
# The results should not depend on the number of cores.
ONE_THREAD = "\nimport torch\ntorch.set_num_threads(1)\n"
# Workers were forked by default on Linux until Python 3.14, and the pipelines' answers assume it.
FORKED = "import multiprocessing\nmultiprocessing.set_start_method('fork', force=True)\n" * (sys.platform == "linux")

needs_pss = pytest.mark.skipif(not host_meter.has_pss(), reason="PSS and malloc's counters exist only on Linux")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses signals")


def slow_except(names, *default):
    """Test parameters, of which only `default` run without `-m slow`."""
    assert set(default) <= set(names)
    return [pytest.param(name, marks=[] if name in default else pytest.mark.slow) for name in names]


def source(name, extra=""):
    return Source((PIPELINES / f"{name}.py").read_text() + ONE_THREAD + FORKED + extra, f"{name}.py")


def watched(name, extra="", prove=False, **options):
    return tk.watch(source(name, extra), prove=prove, **options).wait()


def curve(report, label="total", title="Host memory"):
    (picture,) = (exhibit for exhibit in report.exhibits if getattr(exhibit, "title", "") == title)
    return next(line for line in picture.lines if line.label == label)
