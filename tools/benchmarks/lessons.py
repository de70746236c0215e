"""Each notebook run in JupyterLab: its time, and the peak memory of server, kernel and runs together."""

import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tools import jupyterlab
from trainkit import lab
from trainkit.exhibits import Table
from trainkit.run.host_meter import TreeSampler
from trainkit.units import format_bytes, format_seconds
from trainkit.views.text import render_exhibit


def watch_peak(pid: int, peak: list[int], done: threading.Event) -> None:
    """Anonymous and shared memory: what a cgroup cannot reclaim, and so what gets a job killed."""
    sampler = TreeSampler({pid: "server"})
    while not done.wait(0.25):
        with suppress(psutil.Error):
            peak[0] = max(peak[0], sampler.sample().total_bytes)


def run_notebook(name: str) -> list[str]:
    with (
        tempfile.TemporaryDirectory() as home,
        jupyterlab.server(Path(home) / "lessons", home) as server,
        jupyterlab.browser() as page,
    ):
        jupyterlab.open_notebook(page, server, name)
        peak, done, started = [0], threading.Event(), time.monotonic()
        threading.Thread(target=watch_peak, args=(server["pid"], peak, done), daemon=True).start()
        jupyterlab.run_all(page)
        jupyterlab.wait_for_background_work(page)
        seconds = time.monotonic() - started
        done.set()
        errors = page.locator("[data-mime-type='application/vnd.jupyter.error']").count()
    return [name.removesuffix(".ipynb"), format_seconds(seconds), format_bytes(peak[0]), str(errors)]


def measure() -> Table:
    rows = [run_notebook(lesson.name) for lesson in lab.lessons()]
    return Table("Run All, from a cold kernel", ["Notebook", "Time", "Peak memory", "Errors"], rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
