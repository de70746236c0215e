"""The training loop that `watch` runs: every batch of every epoch, through the user's `step`."""

import gc
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from trainkit.errors import BadInput, require_callable, require_count
from trainkit.meters import host
from trainkit.observers import inside
from trainkit.observers.heap import gauges, roots
from trainkit.observers.heap.loaders import LoaderWatch
from trainkit.observers.heap.objects import claimed_length
from trainkit.observers.heap.recorder import Recorder
from trainkit.observers.heap.records import PATIENT_SECONDS, USUAL_SECONDS, Collected, End, Epoch, Plan, Start
from trainkit.observers.heap.tracing import LineTracer
from trainkit.observers.journal import MAIN, STOP, Journal
from trainkit.units import MiB

_GLANCE_SECONDS = 0.05  # between looks at the clock's consequences: progress, the stop file
_WORTH_COLLECTING = 8 * MiB
_EXHAUSTED = object()


def run(shipped: dict[str, Any], plan: Plan) -> None:
    folder = inside.scratch_dir() / plan.name
    folder.mkdir()
    epochs = plan.epochs
    if epochs is None and plan.steps is None and shipped.get("EPOCHS") is not None:
        epochs = require_count("EPOCHS", shipped["EPOCHS"])
    if shipped.get("step") is not None:
        require_callable("step", shipped["step"])
    _use_idle_cores_only()
    loop = _Loop(shipped, plan, folder)
    inside.emit("journal", folder)
    loop.run(epochs)


def _use_idle_cores_only() -> None:
    """OpenMP threads spin while one of them waits for a busy core, which makes small steps many times slower."""
    if torch.get_num_threads() > 1:
        idle = round(sum(100 - percent for percent in psutil.cpu_percent(0.05, percpu=True)) / 100)
        torch.set_num_threads(max(1, min(idle, torch.get_num_threads())))


class _Loop:
    def __init__(self, shipped: dict[str, Any], plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._stop_file = folder / STOP
        self._make_loader = shipped["make_loader"]
        self._step = shipped.get("step")
        self._journal = Journal(folder, MAIN)
        self._loaders = LoaderWatch(plan, folder, self._journal, shipped)
        self._variables: dict[str, Any] = {}
        self._recorder = Recorder(self._journal, shipped, lambda: self._variables, is_main=True)
        self._tracer = LineTracer(self._recorder) if plan.traced else None
        self._total = plan.steps
        self._deadline = self._next_glance = 0.0

    def run(self, epochs: int | None) -> None:
        loader = self._variables["loader"] = self._new_loader()
        length = claimed_length(loader)
        if epochs and length:
            self._total = epochs * length
        seconds = self._plan.seconds or (PATIENT_SECONDS if epochs else USUAL_SECONDS)
        self._journal.write(Start(length, epochs, seconds, host.limits()))
        roots.user_modules()  # before any worker is forked
        self._recorder.baseline()
        live_bytes = gauges.read(0).live_bytes
        self._deadline = time.monotonic() + seconds
        end = None
        while end is None:
            end = self._epoch(length) or (End("epochs") if self._recorder.epochs == epochs else None)
        self._recorder.census()
        inside.progress(self._recorder.steps, self._recorder.steps)
        self._loaders.close()
        self._collect(live_bytes)
        self._variables.clear()
        self._journal.write(end)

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
        call = self._tracer.call if self._tracer else _call
        while (batch := call(next, batches, _EXHAUSTED)) is not _EXHAUSTED:
            if self._step is not None:
                call(self._step, batch)
            if self._tracer:
                self._tracer.finish_step()
            # Measured before the iterator runs out, while the epoch's workers are still there.
            recorder.step(ends_epoch=recorder.steps + 1 - first == length)
            if recorder.steps == self._plan.steps:
                return self._cut_short(epoch, End("steps"))
            if (now := time.monotonic()) >= self._next_glance:
                self._next_glance = now + _GLANCE_SECONDS
                inside.progress(recorder.steps, self._total)
                if now >= self._deadline or self._stop_file.exists():
                    return self._cut_short(epoch, End("seconds" if now >= self._deadline else "decided"))
        del self._variables["iter(loader)"], batches
        if recorder.steps == first:
            return End("empty")
        if recorder.epochs == epoch:
            recorder.end_epoch()
        self._mark_epoch()
        return None

    def _cut_short(self, epoch: int, end: End) -> End:
        if self._recorder.epochs > epoch:
            self._mark_epoch()
        return end

    def _mark_epoch(self) -> None:
        self._journal.write(Epoch(self._recorder.steps, time.time()))
        if self._recorder.epochs <= 50:
            inside.mark(f"epoch {self._recorder.epochs}")

    def _collect(self, live_bytes_at_start: int) -> None:
        """Collecting earlier would change what is being measured."""
        before = gauges.read(0).live_bytes
        if before - live_bytes_at_start >= _WORTH_COLLECTING:
            gc.collect()
            self._journal.write(Collected(before - gauges.read(0).live_bytes))


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _unchanged(sample: Any) -> Any:
    return sample
