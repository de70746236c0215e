"""A one-line status on a terminal while a run goes on."""

import shutil
import sys

from trainkit.report import Report
from trainkit.run.handle import Run
from trainkit.units import format_bytes
from trainkit.views.outline import printable


def wait(run: Run) -> Report:
    if sys.stderr.isatty():
        try:
            while not run.done.wait(0.25):
                _overwrite(_status(run))
        finally:
            _overwrite("")
    return run.wait()


def _status(run: Run) -> str:
    parts = [f"{run.verb}: {run.seconds:.0f} s", run.session.status_line]
    if record := run.session.shown:
        if record.ranks[0].step is not None:
            parts.append(f"step {record.ranks[0].step:,}")
        if record.peak_host_bytes is not None:
            parts.append(f"peak {format_bytes(record.peak_host_bytes)} (measured)")
    return ", ".join(filter(None, [*parts, "Ctrl-C stops and reports"]))


def _overwrite(line: str) -> None:
    width = shutil.get_terminal_size().columns - 1
    print(f"\r{printable(line)[:width]:{width}}\r", end="", file=sys.stderr, flush=True)
