"""The training loop that `watch` runs: every batch of every epoch, through the user's `step`."""

import gc
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from trainkit.errors import BadInput, require_callable, require_count
from trainkit.meters import host
from trainkit.observers import inside
from trainkit.observers.heap import gauges, loaders, roots
from trainkit.observers.heap.objects import claimed_length
from trainkit.observers.heap.recorder import Recorder, write
from trainkit.observers.heap.records import Cap, Collected, End, Plan, Start
from trainkit.observers.journal import STOP
from trainkit.units import MiB
from trainkit.verbs.watch.samples import standalone

_GLANCE_SECONDS = 0.05  # between looks at the clock's consequences: progress, the stop file
_WORTH_COLLECTING = 8 * MiB
_MOST_MARKS = 50
_EXHAUSTED = object()


def run(shipped: dict[str, Any], plan: Plan) -> None:
    epochs = plan.epochs
    if epochs is None and plan.steps is None and shipped.get("EPOCHS") is not None:
        epochs = require_count("EPOCHS", shipped["EPOCHS"])
    if shipped.get("step") is not None:
        require_callable("step", shipped["step"])
    _use_idle_cores_only()
    loaders.shipped = shipped
    _Loop(shipped, plan).run(epochs)


def _use_idle_cores_only() -> None:
    """OpenMP threads spin while one of them waits for a busy core, which makes small steps many times slower."""
    if torch.get_num_threads() > 1:
        idle = round(sum(100 - percent for percent in psutil.cpu_percent(0.05, percpu=True)) / 100)
        torch.set_num_threads(max(1, min(idle, torch.get_num_threads())))


class _Loop:
    def __init__(self, shipped: dict[str, Any], plan: Plan) -> None:
        self._plan, self._shipped = plan, shipped
        self._stop_file = Path(os.environ["TRAINKIT_JOB"], STOP)
        self._make_loader = shipped["make_loader"]
        self._step = shipped.get("step")
        self._variables: dict[str, Any] = {}
        sampler = host.TreeSampler({os.getpid(): "main"})
        self._recorder = Recorder(
            plan, lambda: roots.Roots(shipped, self._variables), lambda: standalone(sampler.sample())
        )
        self._total = plan.steps
        self._next_glance = 0.0

    def run(self, epochs: int | None) -> None:
        loader = self._variables["loader"] = self._new_loader()
        if self._plan.cap:
            _lower(self._plan.cap)
        length = claimed_length(loader)
        if epochs and length:
            self._total = epochs * length
        write(Start(length, epochs, host.limits()))
        self._recorder.baseline()
        live_bytes = gauges.read(0).live_bytes
        end = None
        while end is None:
            end = self._epoch(length) or (End("epochs") if self._recorder.epochs == epochs else None)
        self._recorder.census()
        inside.progress(self._recorder.steps, self._recorder.steps)
        loaders.end_workers()
        self._collect(live_bytes)
        self._variables.clear()
        write(end)

    def _new_loader(self) -> Any:
        made = self._make_loader
        loader = made() if callable(made) else made
        if hasattr(loader, "__iter__") and not isinstance(loader, str | bytes):
            return loader
        if (
            hasattr(loader, "__getitem__")
            and claimed_length(loader) is not None
            and not isinstance(loader, str | bytes)
        ):
            return DataLoader(loader, batch_size=None, collate_fn=_unchanged)
        raise BadInput(f"make_loader must return a DataLoader, a dataset or an iterable, not {type(loader).__name__}")

    def _epoch(self, length: int | None) -> End | None:
        recorder, first, epoch = self._recorder, self._recorder.steps, self._recorder.epochs
        loader = self._variables["loader"]
        if epoch and isinstance(loader, Iterator) and callable(self._make_loader):  # spent, unlike a DataLoader
            loader = self._variables["loader"] = self._new_loader()
        batches = self._variables["iter(loader)"] = iter(loader)
        while (batch := self._call(next, batches, _EXHAUSTED)) is not _EXHAUSTED:
            if self._step is not None:
                self._call(self._step, batch)
            recorder.batches_left = length and length - (recorder.steps + 1 - first)
            # Measured before the iterator runs out, while the epoch's workers are still there.
            recorder.step(ends_epoch=recorder.batches_left == 0 and bool(length))
            if recorder.steps == self._plan.steps:
                return End("steps")
            if (now := time.monotonic()) >= self._next_glance:
                self._next_glance = now + _GLANCE_SECONDS
                inside.progress(recorder.steps, self._total)
                if self._stop_file.exists():
                    return End("asked")
        del self._variables["iter(loader)"], batches
        if recorder.steps == first:
            return End("empty")
        if recorder.epochs == epoch:
            recorder.end_epoch()
        if recorder.epochs <= _MOST_MARKS:
            inside.mark(f"end of epoch {recorder.epochs}")
        if self._plan.after_epoch:
            exec(self._plan.after_epoch, {**getattr(self._step, "__globals__", {}), **self._shipped, **self._variables})
        return None

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        tracer = self._recorder.tracer
        return tracer.call(self._recorder.steps, function, *args) if tracer else function(*args)

    def _collect(self, live_bytes_at_start: int) -> None:
        """Collecting earlier would change what is being measured."""
        before = gauges.read(0).live_bytes
        if before - live_bytes_at_start >= _WORTH_COLLECTING:
            gc.collect()
            write(Collected(before - gauges.read(0).live_bytes))


def _lower(cap: Cap) -> None:
    """A notebook's objects arrive built, so an edit to the line that builds one would come too late."""
    for cell in [each for each in gc.get_objects() if type(each) is CellType]:
        with suppress(ValueError):  # an empty one
            if type(pool := cell.cell_contents) is deque and pool.maxlen == cap.old:
                cell.cell_contents = deque(pool, cap.new)
    for namespace in [each for each in gc.get_objects() if type(each) is dict and cap.holder in each]:
        if type(pool := namespace[cap.holder]) is deque and pool.maxlen == cap.old:
            namespace[cap.holder] = deque(pool, cap.new)
        elif type(limit := namespace.get(cap.limit)) is int and limit == cap.old:
            namespace[cap.limit] = cap.new


def _unchanged(sample: Any) -> Any:
    return sample
