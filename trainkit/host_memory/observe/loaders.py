"""Starts a recorder in the workers of every DataLoader that the job iterates."""

import multiprocessing
import multiprocessing.util
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from os import getpid
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, _DatasetKind, get_worker_info

from trainkit.host_memory.observe import roots
from trainkit.host_memory.observe.objects import claimed_length
from trainkit.host_memory.observe.recorder import Recorder, write
from trainkit.host_memory.records import LOADER_CHANGES, LoaderSettings, WatchPlan, WorkerStart
from trainkit.inject import journal
from trainkit.inject.clock import AnyLoader
from trainkit.inject.patches import Patcher

WORKERS_RECORDED = 4  # of each set; the others count in the totals only
_GENERATIONS_RECORDED = 4  # and after those, every power of two
_MOST_LOADERS = 32  # that differ in their settings
_settings: weakref.WeakKeyDictionary[DataLoader, LoaderSettings] = weakref.WeakKeyDictionary()


def end_workers() -> None:
    """End persistent workers, so that each writes its last scan."""
    for loader in list(_settings):
        if shut_down := getattr(loader._iterator, "_shutdown_workers", None):
            shut_down()


class LoaderWatch:
    def __init__(self, plan: WatchPlan, patcher: Patcher) -> None:
        self._plan = plan
        self._generations: Counter[tuple[int, LoaderSettings]] = Counter()  # by process, since a rank may be forked
        patcher.wrap(DataLoader, "__iter__", self._iterate)

    def _iterate(self, iterate: Callable[[DataLoader], Any], loader: DataLoader) -> Any:
        try:
            start = None if get_worker_info() or isinstance(loader, AnyLoader) else self._next_workers(loader)
        except Exception:
            start = None
            journal.tell("blind", traceback.format_exc())
        if start is None:
            return iterate(loader)
        theirs = loader.worker_init_fn
        loader.worker_init_fn = _WorkerInit(theirs, self._plan, start)
        try:
            return iterate(loader)
        finally:
            loader.worker_init_fn = theirs

    def _next_workers(self, loader: DataLoader) -> WorkerStart | None:
        """Return None if this pass starts no workers that should be recorded."""
        if loader not in _settings:
            if self._plan.loader_change and loader.num_workers:
                for name, value in LOADER_CHANGES[self._plan.loader_change].settings.items():
                    object.__setattr__(loader, name, value)  # DataLoader refuses to change some after `__init__`
            _settings[loader] = _describe(loader)
        key = getpid(), _settings[loader]
        if key not in self._generations:
            if len(self._generations) >= _MOST_LOADERS:
                return None
            write(_settings[loader])
        self._generations[key] += 1
        generation = self._generations[key]
        is_recorded = generation <= _GENERATIONS_RECORDED or generation.bit_count() == 1
        if not loader.num_workers or loader._iterator is not None or not is_recorded:
            return None
        roots.user_modules()  # before any worker is forked
        return WorkerStart(generation, _settings[loader], getpid())


def _describe(loader: DataLoader) -> LoaderSettings:
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    return LoaderSettings(
        workers=loader.num_workers,
        persistent=bool(loader.persistent_workers),
        forks=(method or multiprocessing.get_all_start_methods()[0]) == "fork",
        prefetch=loader.prefetch_factor,
        batches=_batches(loader),
        samples=claimed_length(loader.dataset),
        pins_memory=bool(loader.pin_memory),
    )


def _batches(loader: DataLoader) -> int | None:
    """Avoid `len(loader)` for a stream. After that call, the DataLoader warns if the stream is longer."""
    if not isinstance(loader.dataset, IterableDataset):
        return claimed_length(loader)
    samples = claimed_length(loader.dataset)
    return samples and -(-samples // (loader.batch_size or 1))


@dataclass
class _WorkerInit:
    """A `worker_init_fn`. It can be pickled, as spawned workers need."""

    theirs: Callable[[int], None] | None
    plan: WatchPlan
    start: WorkerStart

    def __call__(self, worker: int) -> None:
        if self.theirs is not None:
            self.theirs(worker)
        if worker < WORKERS_RECORDED:
            write(self.start)
            _DatasetKind.create_fetcher = _RecordedFetcher(self.plan).create  # type: ignore[method-assign]


class _RecordedFetcher:
    """Wraps a worker's fetcher, to count its batches. The worker creates a new fetcher for each epoch."""

    def __init__(self, plan: WatchPlan) -> None:
        self._create = _DatasetKind.create_fetcher
        self._fetcher: Any = None
        self._busy = False
        self._recorder = Recorder(plan, self._roots)
        self._recorder.begin()
        multiprocessing.util.Finalize(None, self._recorder.last_scan, exitpriority=100)

    def create(self, *args: Any) -> Any:
        if self._busy:
            return self._create(*args)  # a DataLoader inside the dataset
        if self._fetcher is not None:
            self._recorder.end_epoch()
        self._fetcher = self._inside(self._create, *args)
        return self

    def fetch(self, indices: Any) -> Any:
        batch = self._inside(self._fetcher.fetch, indices)
        self._recorder.step()
        return batch

    def _inside(self, function: Callable[..., Any], *args: Any) -> Any:
        self._busy, tracer = True, self._recorder.tracer
        try:
            return tracer.call(self._recorder.steps, function, *args) if tracer else function(*args)
        finally:
            self._busy = False

    def _roots(self) -> roots.Roots:
        parts = {"dataset": "dataset", "collate_fn": "collate_fn", "iter(dataset)": "dataset_iter"}
        variables = {path: getattr(self._fetcher, name, None) for path, name in parts.items()}
        return roots.Roots(roots.job_globals(), variables)
