"""How the time and memory of `replay` grow with the number of events."""

import multiprocessing
import pickle
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import trainkit as tk
from trainkit.exhibits import Curves, Lanes, Table
from trainkit.gpu_memory.allocator import Allocator
from trainkit.gpu_memory.replay import replays
from trainkit.units import format_bytes, format_seconds

EVENTS = (250_000, 500_000, 1_000_000)
LAYERS, STACK_DEPTH = 96, 20


class Recorder:
    """Writes down what the model of the allocator does, in the format of a snapshot."""

    def __init__(self):
        self.allocator, self.trace, self.addresses = Allocator(), [], {}
        self.callers = [{"filename": "train.py", "line": line, "name": "main"} for line in range(1, STACK_DEPTH)]
        self.lines = [{"filename": "model.py", "line": line + 1, "name": "forward"} for line in range(LAYERS + 1)]

    def malloc(self, size, line):
        reserved, block = self.allocator.reserved, self.allocator.malloc(size)
        self.addresses[block] = self.allocator._live[block][1]
        if self.allocator.reserved > reserved:
            self.note("segment_alloc", block, self.allocator.reserved - reserved, line)
        self.note("alloc", block, size, line)
        return block, size, line

    def free(self, held):
        self.allocator.free(held[0])
        self.note("free_requested", *held)
        self.note("free_completed", *held)

    def note(self, action, block, size, line):
        frames = [self.lines[line], *self.callers]
        entry = {"action": action, "addr": self.addresses[block], "size": size, "stream": 0, "time_us": len(self.trace)}
        self.trace.append({**entry, "frames": frames})

    def snapshot(self):
        states = {"used": "active_allocated", "cached": "inactive", "stranded": "inactive"}
        segments = [
            {
                "address": segment.address,
                "total_size": segment.size,
                "blocks": [{"size": piece.size, "state": states[piece.state]} for piece in segment.pieces],
            }
            for segment in self.allocator.segments()
        ]
        return {"segments": segments, "device_traces": [self.trace]}


def write_snapshot(path, events):
    """A training loop whose sequence length changes at every step."""
    rng, recorder = random.Random(0), Recorder()
    widths = [rng.choice([64, 1024, 16384, 65536]) for _ in range(LAYERS)]
    for width in widths:
        recorder.malloc(512 * width, LAYERS)
    while len(recorder.trace) < events:
        length, saved = rng.randrange(256, 2048), []
        for layer, width in enumerate(widths):
            temporary = recorder.malloc(2 * length * width, layer)
            saved.append(recorder.malloc(length * width, layer))
            recorder.free(temporary)
        while saved:
            recorder.free(saved.pop())
    path.write_bytes(pickle.dumps(recorder.snapshot()))


def replay_once(path):
    start = time.perf_counter()
    report = tk.replay(path)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    caller, reader = (
        resource.getrusage(who).ru_maxrss * unit for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    points = max(len(line.x) for exhibit in report.exhibits if isinstance(exhibit, Curves) for line in exhibit.lines)
    lanes = max(len(exhibit.lanes) for exhibit in report.exhibits if isinstance(exhibit, Lanes))
    return [
        f"{report.facts['events']:,}",
        format_bytes(path.stat().st_size),
        format_seconds(seconds),
        format_bytes(reader),
        format_bytes(caller),
        str(len(report.facts["alternatives"])),
        f"{points} points, {lanes} rows",
    ]


def time_fewest_replays(path):
    """Shorter traces get more replays, which hides how the cost grows. This gives every length the same two."""
    replays.OPTIONAL_CALLS = 0
    start = time.perf_counter()
    tk.replay(path)
    return format_seconds(time.perf_counter() - start)


def in_new_process(fn, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def measure() -> Table:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for events in EVENTS:
            path = Path(folder) / "snapshot.pickle"
            in_new_process(write_snapshot, path, events)
            rows.append([*in_new_process(replay_once, path), in_new_process(time_fewest_replays, path)])
    columns = ["Events", "File", "Time", "Peak RSS, reader", "Peak RSS, caller", "Option sets replayed", "Pictures"]
    columns.append("Time with two option sets")
    caption = (
        f"A synthetic trace with {STACK_DEPTH} frames per event. The time covers the whole call, reading included."
    )
    return Table("tk.replay", columns, rows, "measured", caption=caption)


if __name__ == "__main__":
    from trainkit.views.text import render_exhibit

    print(render_exhibit(measure()))
