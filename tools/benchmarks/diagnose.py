"""`trainkit diagnose` on the script in lesson 5, as a whole command."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainkit import lab
from trainkit.exhibits import Table
from trainkit.units import format_seconds
from trainkit.views.text import render_exhibit


def example() -> str:
    cells = json.loads(lab.lessons()[5].read_text(encoding="utf-8"))["cells"]
    return next("".join(cell["source"][1:]) for cell in cells if cell["source"][0].startswith("%%trainkit"))


def timed(label: str, script: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        started = time.monotonic()
        command = [sys.executable, "-m", "trainkit", "diagnose", "train.py", "--gpu", "T4", "--json"]
        report = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)
        return [label, format_seconds(time.monotonic() - started), report["summary"]]


def measure() -> Table:
    mended = example().replace("use_reentrant=True", "use_reentrant=False").replace("seen.append(batch)", "")
    rows = [timed("With its two faults", example()), timed("Mended", mended)]
    return Table("`diagnose` on a small script, from a cold start", ["Script", "Time", "Verdicts"], rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
