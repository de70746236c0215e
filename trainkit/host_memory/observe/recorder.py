"""Decides when to measure a main process, and the workers of every DataLoader that it iterates.

Measurements become rarer, so a long run needs only a few more of them.
"""

import gc
import linecache
import multiprocessing
import multiprocessing.util
import os
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, _DatasetKind, get_worker_info

from trainkit.host_memory.observe import roots
from trainkit.host_memory.observe.measuring import LineTracer, private_bytes, read_gauge
from trainkit.host_memory.observe.objects import claimed_length
from trainkit.host_memory.observe.scanning import ScanHistory, Scanner
from trainkit.host_memory.records import (
    LOADER_CHANGES,
    End,
    EndReason,
    Entry,
    EpochEnd,
    LoaderSettings,
    Pause,
    Scan,
    SourceFile,
    Start,
    WatchPlan,
    WorkerStart,
)
from trainkit.inject import journal
from trainkit.inject.clock import AnyLoader
from trainkit.inject.frames import label_of
from trainkit.inject.patches import Patcher
from trainkit.run.samples import TreeSample
from trainkit.units import MiB

_GAUGES_PER_E_FOLD = 40
_FIRST_SCANS = {0: 2, 2: 8}  # after a scan at each key's step, the step of the next scan
_FIRST_TRACED_STEP = 3
_EPOCHS_ALL_LISTED = 200
# In a real job, measuring may use this much processor time, plus this share of the elapsed time.
_ALLOWANCE_SECONDS, _TIME_SHARE = 0.25, 0.008
_WORTH_TRACING = 48 * MiB  # of growth that no holder explains
_WORTH_COLLECTING = 2 * MiB  # less than the smallest growth that is called a leak
_FIRST_PAUSED_STEP, _LONGEST_PAUSE, _PAUSE_CHECK_SECONDS = 16, 60.0, 0.005
_STOP_CHECK_SECONDS = 0.05  # between checks for the stop file
WORKERS_RECORDED = 4  # of each set; the others count in the totals only
_GENERATIONS_RECORDED = 4  # and after those, every power of two
_MOST_LOADERS = 32  # that differ in their settings
_settings: weakref.WeakKeyDictionary[DataLoader, LoaderSettings] = weakref.WeakKeyDictionary()


def write(entry: Entry) -> None:
    journal.tell("heap", entry)


def _has_arrived(file: str) -> bool:
    return os.path.exists(os.path.join(os.environ["TRAINKIT_JOB"], file))


class Recorder:
    """An error in the recorder never reaches the job. The recorder writes it to the journal, and stops."""

    def __init__(
        self, plan: WatchPlan, find_roots: Callable[[], roots.Roots], tree: Callable[[], TreeSample] | None = None
    ) -> None:
        self.steps = self.epochs = self.validation_steps = self.first_update = 0
        self.batches_left: int | None = None
        self.is_stopped = False
        self.tracer = LineTracer(_FIRST_TRACED_STEP, is_trial=True) if plan.traced else None
        self.may_trace = plan.is_real
        self._plan, self._roots, self._tree = plan, find_roots, tree
        self._earlier = ScanHistory()
        self._files: set[str] = set()
        self._next_gauge = 0
        self._next_scan = _FIRST_SCANS[0]
        self._next_epoch_scan = 1
        self._last_scan = -1
        self._last_pause, self._paused_seconds = 0, 0.0
        self._began, self._spent = time.monotonic(), 0.0
        self._without_holder: list[int] = []
        self._live_bytes_at_start, self._next_stop_check = 0, 0.0

    def begin(self, start: Start | None = None) -> None:
        """Measure before the first batch. This lists no holders, because a worker would copy the pages that it read."""
        with self._measuring():
            if start:
                write(start)
            write(scan := self._measure())
            self._live_bytes_at_start = scan.gauge.live_bytes

    def reason_to_end(self) -> EndReason | None:
        """A trial ends after its steps, or when the kernel asks. A real job is never ended here."""
        if self.steps == self._plan.steps:
            return "steps"
        if self._plan.is_real or time.monotonic() < self._next_stop_check:
            return None
        self._next_stop_check = time.monotonic() + _STOP_CHECK_SECONDS
        return "asked" if _has_arrived(journal.STOP) else None

    def pause_after_scan(self) -> None:
        """If there was a new scan, wait until the kernel has decided how the run continues."""
        if self._last_scan < max(_FIRST_PAUSED_STEP, self._last_pause + 1):
            return
        began, pause = time.monotonic(), Pause(f"continue-{os.getpid()}-{self.steps}", self._paused_seconds)
        journal.tell("pause", pause)
        while not _has_arrived(pause.answer) and time.monotonic() - began < _LONGEST_PAUSE:
            time.sleep(_PAUSE_CHECK_SECONDS)
        self._last_pause, self._next_stop_check = self._last_scan, 0.0
        self._paused_seconds += time.monotonic() - began

    def finish(self, reason: EndReason) -> None:
        """Call this after the last scan. The garbage collector runs only now, because it changes the memory."""
        collected = 0
        with self._measuring():
            before = read_gauge(0).live_bytes
            if before - self._live_bytes_at_start >= _WORTH_COLLECTING:
                gc.collect()
                collected = before - read_gauge(0).live_bytes
        write(End(reason, collected))
        self.is_stopped = True

    def step(self, ends_epoch: bool = False, wants_scan: bool = False) -> None:
        self.steps += 1
        if self.tracer and (lines := self.tracer.finish_step(self.steps)):
            with self._measuring():
                self._send_sources(self.tracer.files)
                for line in lines:
                    write(line)
        if ends_epoch:
            self.end_epoch()
        elif (wants_scan or self.steps >= self._next_scan) and self._can_afford_scan():
            self.scan()
        elif self.steps >= self._next_gauge and not self.is_stopped:
            self._next_gauge = self.steps + 1 + self.steps // _GAUGES_PER_E_FOLD
            with self._measuring():
                write(read_gauge(self.steps))

    def end_epoch(self) -> None:
        self.epochs += 1
        is_due = self.epochs >= self._next_epoch_scan and self._can_afford_scan()
        if is_due:
            self._next_epoch_scan = self.epochs + 1 + self.epochs // 4
            self.scan(ends_epoch=True)
            self._next_gauge = 0  # memory that each epoch frees is lowest after the next step
        if is_due or self.epochs <= _EPOCHS_ALL_LISTED:
            write(EpochEnd(self.steps, time.time(), self.epochs))

    def scan(self, ends_epoch: bool = False) -> None:
        if self.is_stopped or (self.steps == self._last_scan and not ends_epoch):
            return
        self._last_scan = self.steps
        self._next_scan = _FIRST_SCANS.get(self.steps, 2 * self.steps if self.steps < 64 else 3 * self.steps // 2)
        with self._measuring():
            scan = self._measure()
            scanner = Scanner(self.steps, self._earlier)
            scan = replace(scan, holders=scanner.holders(self._roots()), ends_epoch=ends_epoch, numbers=scanner.numbers)
            write(scan)
            self._send_sources(scanner.files)
            self._trace_if_unexplained(scan)

    def last_scan(self) -> None:
        if self._can_afford_scan():
            self.scan()

    def _can_afford_scan(self) -> bool:
        allowance = _ALLOWANCE_SECONDS + _TIME_SHARE * (time.monotonic() - self._began)
        return not self._plan.is_real or self._spent < allowance

    def _measure(self) -> Scan:
        scan = Scan(self.steps, {}, read_gauge(self.steps), first_update=self.first_update)
        scan = replace(scan, validation_steps=self.validation_steps)
        tree = self._tree() if self._tree else None
        return replace(scan, private_bytes=private_bytes(), tree=tree, batches_left=self.batches_left)

    def _trace_if_unexplained(self, scan: Scan) -> None:
        """A real job cannot be run again for tracing, so a few of its own steps are traced."""
        if self.may_trace and self.steps >= max(_FIRST_SCANS.values()):
            self._without_holder.append(scan.gauge.live_bytes - sum(holder.bytes for holder in scan.holders.values()))
            recent = self._without_holder[-3:]
            if len(recent) == 3 and recent == sorted(recent) and recent[-1] - recent[0] >= _WORTH_TRACING:
                self.tracer, self.may_trace = LineTracer(self.steps, is_trial=False), False

    def _send_sources(self, files: set[str]) -> None:
        for file in files - self._files:
            self._files.add(file)
            write(SourceFile(label_of(file), "".join(linecache.getlines(file))))

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        except (OSError, MemoryError):
            pass  # out of descriptors or memory, which the job is about to report itself
        except Exception:
            self.is_stopped = True
            journal.tell("blind", traceback.format_exc())
        self._spent += time.thread_time() - started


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
        key = os.getpid(), _settings[loader]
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
        return WorkerStart(generation, _settings[loader], os.getpid())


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
