"""Gets a recorder into the workers of every DataLoader that the job iterates, however deeply it is wrapped."""

import multiprocessing
import multiprocessing.util
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, _DatasetKind

from trainkit.observers.heap.objects import claimed_length
from trainkit.observers.heap.recorder import Recorder
from trainkit.observers.heap.records import Birth, Loader, Plan
from trainkit.observers.heap.remedies import REMEDIES
from trainkit.observers.heap.tracing import LineTracer
from trainkit.observers.journal import Journal

WORKERS_RECORDED = 4  # of each set; the others count in the totals only
_GENERATIONS_RECORDED = 4  # and after those, every power of two
_inherited: dict[str, dict[str, Any]] = {}  # the job's globals, for a forked worker


class LoaderWatch:
    """Replaces `DataLoader.__iter__` for the rest of this process, which exists only to be watched."""

    def __init__(self, plan: Plan, folder: Path, journal: Journal, namespace: dict[str, Any]) -> None:
        self._plan = plan
        self._folder = folder
        self._journal = journal
        self._pid = os.getpid()
        self._settings: weakref.WeakKeyDictionary[DataLoader, Loader] = weakref.WeakKeyDictionary()
        self._described: set[Loader] = set()
        self._generation = 0
        _inherited["namespace"] = namespace
        iterate = DataLoader.__iter__

        def watched(loader: DataLoader) -> Any:
            return self._iterate(loader, iterate) if os.getpid() == self._pid else iterate(loader)

        DataLoader.__iter__ = watched  # type: ignore[method-assign]

    def close(self) -> None:
        """End persistent workers, so that each writes its last census."""
        for loader in list(self._settings):
            if shut_down := getattr(loader._iterator, "_shutdown_workers", None):
                shut_down()

    def _iterate(self, loader: DataLoader, iterate: Callable[[DataLoader], Any]) -> Any:
        if loader not in self._settings:
            if self._plan.remedy and loader.num_workers:
                _apply(REMEDIES[self._plan.remedy].settings, loader)
            self._settings[loader] = _describe(loader)
        settings = self._settings[loader]
        if settings not in self._described:
            self._described.add(settings)
            self._journal.write(settings)
        if not loader.num_workers or loader._iterator is not None:
            return iterate(loader)
        self._generation += 1
        if self._generation > _GENERATIONS_RECORDED and self._generation.bit_count() > 1:
            return iterate(loader)
        theirs = loader.worker_init_fn
        loader.worker_init_fn = _WorkerStart(theirs, self._folder, self._generation, settings, self._plan.traced)
        try:
            return iterate(loader)
        finally:
            loader.worker_init_fn = theirs


def _apply(settings: dict[str, Any], loader: DataLoader) -> None:
    for name, value in settings.items():
        object.__setattr__(loader, name, value)  # DataLoader's own refuses some of these once it is built


def _describe(loader: DataLoader) -> Loader:
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    return Loader(
        workers=loader.num_workers,
        persistent=bool(loader.persistent_workers),
        forks=(method or multiprocessing.get_all_start_methods()[0]) == "fork",
        prefetch=loader.prefetch_factor,
        batches=claimed_length(loader),
        samples=claimed_length(loader.dataset),
    )


@dataclass
class _WorkerStart:
    """A `worker_init_fn`. It can be pickled, as spawned workers need."""

    theirs: Callable[[int], None] | None
    folder: Path
    generation: int
    loader: Loader
    traced: bool

    def __call__(self, worker: int) -> None:
        if self.theirs is not None:
            self.theirs(worker)
        if worker >= WORKERS_RECORDED:
            return
        with suppress(OSError):  # it was born with no descriptors to spare
            journal = Journal(self.folder, f"{self.generation:06}-{worker}")
            journal.write(Birth(worker, self.generation, self.loader))
            _DatasetKind.create_fetcher = _RecordedFetcher(journal, self.traced).create  # type: ignore[method-assign]


class _RecordedFetcher:
    """Stands between a worker's loop and its fetcher, which the worker creates anew for each epoch."""

    def __init__(self, journal: Journal, traced: bool) -> None:
        self._create = _DatasetKind.create_fetcher
        self._fetcher: Any = None
        self._busy = False
        self._recorder = Recorder(journal, _inherited.get("namespace", {}), self._variables, is_main=False)
        self._tracer = LineTracer(self._recorder) if traced else None
        self._recorder.baseline()
        multiprocessing.util.Finalize(None, self._recorder.census, exitpriority=100)

    def create(self, *args: Any) -> Any:
        if self._busy:
            return self._create(*args)  # a DataLoader inside the dataset
        if self._fetcher is not None:
            self._recorder.end_epoch()
        self._fetcher = self._inside(self._create, *args)
        return self

    def fetch(self, indices: Any) -> Any:
        batch = self._inside(self._fetcher.fetch, indices)
        if self._tracer:
            self._tracer.finish_step()
        self._recorder.step()
        return batch

    def _inside(self, function: Callable[..., Any], *args: Any) -> Any:
        self._busy = True
        try:
            return self._tracer.call(function, *args) if self._tracer else function(*args)
        finally:
            self._busy = False

    def _variables(self) -> dict[str, Any]:
        parts = {"dataset": "dataset", "collate_fn": "collate_fn", "iter(dataset)": "dataset_iter"}
        return {path: getattr(self._fetcher, name, None) for path, name in parts.items()}
