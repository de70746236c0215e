"""The snapshots that record_snapshots.py made on the mock driver."""

import json
import lzma
import pickle
from pathlib import Path

from trainkit.verbs.replay.drive import choose_device
from trainkit.verbs.replay.reporting import report
from trainkit.verbs.replay.snapshot.rewinding import read_snapshot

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
