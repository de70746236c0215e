"""The training loop that `watch` runs: every batch of every epoch, through the user's `step`."""

import gc
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from trainkit.errors import BadInput, require_callable, require_count
from trainkit.meters import host
from trainkit.observers.heap import loaders, roots
from trainkit.observers.heap.objects import claimed_length
from trainkit.observers.heap.recorder import Recorder
from trainkit.observers.heap.records import Cap, End, Start, WatchPlan
from trainkit.observers.heap.steps import LOOK_SECONDS
from trainkit.observers.waiting import Position, report_waiting

_EXHAUSTED = object()


def run(shipped: dict[str, Any], plan: WatchPlan) -> None:
    epochs = plan.epochs
    if epochs is None and plan.steps is None and shipped.get("EPOCHS") is not None:
        epochs = require_count("EPOCHS", shipped["EPOCHS"])
    if shipped.get("step") is not None:
        require_callable("step", shipped["step"])
    _use_idle_cores_only()
    loaders.shipped = shipped
    _LoaderLoop(shipped, plan).run(epochs)


def _use_idle_cores_only() -> None:
    """OpenMP threads spin while one of them waits for a busy core, which makes small steps many times slower."""
    if torch.get_num_threads() > 1:
        idle = round(sum(100 - percent for percent in psutil.cpu_percent(0.05, percpu=True)) / 100)
        torch.set_num_threads(max(1, min(idle, torch.get_num_threads())))


class _LoaderLoop:
    def __init__(self, shipped: dict[str, Any], plan: WatchPlan) -> None:
        self._plan, self._shipped = plan, shipped
        self._make_loader = shipped["make_loader"]
        self._step = shipped.get("step")
        self._variables: dict[str, Any] = {}
        sampler = host.TreeSampler({os.getpid(): "main"})
        self._recorder = Recorder(
            plan, lambda: roots.Roots(shipped, self._variables), lambda: sampler.sample().standalone()
        )

    def run(self, epochs: int | None) -> None:
        report_waiting(lambda: Position(self._recorder.steps), LOOK_SECONDS)
        loader = self._variables["loader"] = self._new_loader()
        if self._plan.cap:
            _lower(self._plan.cap)
        length = claimed_length(loader)
        self._recorder.begin(Start(length, epochs, host.limits()))
        end = None
        while end is None:
            end = self._epoch(length) or (End("epochs") if self._recorder.epochs == epochs else None)
        self._recorder.census()  # while the workers are still there
        loaders.end_workers()
        self._recorder.finish(end)
        self._variables.clear()

    def _new_loader(self) -> Any:
        made = self._make_loader
        loader = made() if callable(made) else made
        if not isinstance(loader, str | bytes):
            if hasattr(loader, "__iter__"):
                return loader
            if hasattr(loader, "__getitem__") and claimed_length(loader) is not None:
                return DataLoader(loader, batch_size=None, collate_fn=lambda sample: sample)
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
            if end := recorder.reason_to_end():
                return end
        del self._variables["iter(loader)"], batches
        if recorder.steps == first:
            return End("empty")
        if recorder.epochs == epoch:
            recorder.end_epoch()
        if self._plan.after_epoch:
            exec(self._plan.after_epoch, {**getattr(self._step, "__globals__", {}), **self._shipped, **self._variables})
        return None

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        tracer = self._recorder.tracer
        return tracer.call(self._recorder.steps, function, *args) if tracer else function(*args)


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
