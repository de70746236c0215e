"""The snapshots that record_snapshots.py made on the mock driver."""

import json
import lzma
import pickle
from pathlib import Path

from trainkit.gpu_memory.replay import report
from trainkit.gpu_memory.replay.snapshot import read_snapshot
from trainkit.gpu_memory.replay.tool import choose_device

SNAPSHOTS = Path(__file__).parent / "snapshots"
TRUTH = json.loads((SNAPSHOTS / "truth.json").read_text())


def path_of(name):
    return SNAPSHOTS / f"{name}.pickle.xz"


def contents(name):
    """A fresh copy, to edit."""
    return pickle.loads(lzma.decompress(path_of(name).read_bytes()))


def report_on(snapshot, conf=None, gpu=None):
    """`tk.replay` without the file and the child process."""
    recordings = read_snapshot(contents(snapshot) if isinstance(snapshot, str) else snapshot)
    return report.report_on(recordings, choose_device(recordings, None), conf, gpu)
