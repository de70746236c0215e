"""How long a run's processes and files outlive its kernel: python -m tools.benchmarks.clean_up"""

import os
import signal
import tempfile
import time
from pathlib import Path

from tools.kernel import BUSY, is_alive, start_kernel
from trainkit.exhibits import Table
from trainkit.units import format_seconds
from trainkit.views.text import render_exhibit

ROUNDS = 3


def seconds_to_vanish(death: str) -> float:
    """The job ignores SIGTERM, and has a DataLoader worker and a child in a session of its own."""
    with tempfile.TemporaryDirectory() as folder, start_kernel(Path(folder)) as kernel:
        kernel.run(f"import trainkit as tk\nCONTEXT = 'fork'\n{BUSY}\nrun = tk.launch(busy)")
        while not (kernel.folder / "busy").exists():
            time.sleep(0.05)
        family, started = kernel.descendants(), time.monotonic()
        if death == "restart":
            kernel.manager.restart_kernel()
        else:
            os.kill(kernel.pid, signal.SIGKILL)
        while any(map(is_alive, family)) or any((kernel.folder / "tmp").iterdir()):
            time.sleep(0.01)
        return time.monotonic() - started


def measure() -> Table:
    worst = {death: max(seconds_to_vanish(death) for _ in range(ROUNDS)) for death in ("restart", "kill -9")}
    rows = [[death, format_seconds(seconds)] for death, seconds in worst.items()]
    return Table("Until no process and no file is left", ["The kernel's end", f"Worst of {ROUNDS}"], rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
