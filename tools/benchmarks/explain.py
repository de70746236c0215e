"""`trainkit explain` as a whole command: an ordinary log, a 500 MB log and 50 MB lines."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainkit.exhibits import Table
from trainkit.units import format_bytes, format_seconds
from trainkit.views.text import render_exhibit

SAMPLE = Path(__file__).parents[2] / "tests" / "logs" / "cases" / "08.log"
MB = 1_000_000


def training_output(megabytes: int) -> Iterator[str]:
    chance = random.Random(0)
    lines = (
        f"[rank{step % 8}]: 2025-03-11 09:14:{step % 60:02} INFO step {step} loss {chance.random():.4f} "
        f"error: {chance.random():.3f} lr 3.0e-04 time {chance.random():.3f} max mem: 9657\n"
        for step in range(12_000)
    )
    megabyte = "".join(lines)[:MB].rpartition("\n")[0] + "\n"
    return (megabyte for _ in range(megabytes))


def around_failure(megabytes: int) -> Iterator[str]:
    yield from training_output(megabytes // 2)
    yield SAMPLE.read_text()
    yield from training_output(megabytes // 2)


def one_line(unit: str) -> Iterator[str]:
    yield from (unit * (MB // len(unit)) for _ in range(50))
    yield SAMPLE.read_text().replace("\n", " ")


def run(path: Path) -> tuple[float, int]:
    """Seconds and peak resident bytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "trainkit", "explain", path], stdout=subprocess.PIPE) as command:
        assert command.stdout is not None
        output = command.stdout.read()
        _, status, usage = os.wait4(command.pid, 0)
        command.returncode = os.waitstatus_to_exitcode(status)
    if b"ddp-ready-twice" not in output:
        raise RuntimeError(f"the failure in {path.name} was missed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure() -> Table:
    logs: list[tuple[str, Iterable[str], int]] = [
        ("an ordinary log, 3 kB (median of 9)", [SAMPLE.read_text()], 9),
        ("50 MB of training output, the failure in the middle", around_failure(50), 1),
        ("500 MB of the same", around_failure(500), 1),
        ("one 50 MB line of one letter", one_line("a"), 1),
        ("one 50 MB line of unfinished messages", one_line('File "x.py", Error: Parameter at index 1 with name '), 1),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for name, pieces, repeats in logs:
            with path.open("w") as log:
                log.writelines(pieces)
            seconds, peaks = zip(*(run(path) for _ in range(repeats)), strict=True)
            rows.append([name, format_seconds(statistics.median(seconds)), format_bytes(max(peaks))])
    return Table("`trainkit explain`, as a whole command", ["Log", "Time", "Peak memory"], rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
