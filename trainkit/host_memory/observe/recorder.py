"""Decides when one process is measured. Both kinds of reading thin out as the run goes on, so that
ten times the steps cost only a few more of them."""

import gc
import linecache
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from trainkit.host_memory.observe import gauges
from trainkit.host_memory.observe.census import EarlierCensuses, Walk
from trainkit.host_memory.observe.lines import LineTracer
from trainkit.host_memory.observe.roots import Roots
from trainkit.host_memory.records import Census, Collected, End, Entry, EpochEnd, SourceFile, Start, WatchPlan
from trainkit.inject import journal
from trainkit.inject.frames import label_of
from trainkit.run.samples import TreeSample
from trainkit.units import MiB

_GAUGES_PER_E_FOLD = 40
_FIRST_CENSUSES = {0: 2, 2: 8}  # the step of the next census, after these
_FIRST_TRACED_STEP = 3
_EPOCHS_ALL_LISTED = 200
# A real job gives this much processor time to being measured, and then this share of its time.
_ALLOWANCE_SECONDS, _TIME_SHARE = 0.25, 0.008
_WORTH_TRACING = 48 * MiB  # of growth that no holder accounts for
_WORTH_COLLECTING = 2 * MiB  # under the least growth that is called a leak
_GLANCE_SECONDS = 0.05  # between looks for the stop file


def write(entry: Entry) -> None:
    journal.tell("heap", entry)


class Recorder:
    """Nothing that goes wrong in here reaches the job: the recorder says so in the journal, and stops."""

    def __init__(
        self, plan: WatchPlan, roots: Callable[[], Roots], tree: Callable[[], TreeSample] | None = None
    ) -> None:
        self.steps = self.epochs = self.validation_steps = 0
        self.batches_left: int | None = None
        self.is_stopped = False
        self.tracer = LineTracer(_FIRST_TRACED_STEP, is_trial=True) if plan.traced else None
        self.may_trace = plan.is_real
        self._plan, self._roots, self._tree = plan, roots, tree
        self._earlier = EarlierCensuses()
        self._files: set[str] = set()
        self._next_gauge = 0
        self._next_census = _FIRST_CENSUSES[0]
        self._next_epoch_census = 1
        self._last_census = -1
        self._began, self._spent = time.monotonic(), 0.0
        self._unheld: list[int] = []
        self._live_bytes_at_start, self._next_glance = 0, 0.0

    def begin(self, start: Start | None = None) -> None:
        """Memory before the first batch. It lists no holders, which would touch the dataset."""
        with self._measuring():
            if start:
                write(start)
            write(census := self._measure())
            self._live_bytes_at_start = census.gauge.live_bytes

    def reason_to_end(self) -> End | None:
        """A trial ends after its steps, or when it has shown enough. A real job never does."""
        if self.steps == self._plan.steps:
            return End("steps")
        if self._plan.is_real or time.monotonic() < self._next_glance:
            return None
        self._next_glance = time.monotonic() + _GLANCE_SECONDS
        return End("asked") if os.path.exists(os.path.join(os.environ["TRAINKIT_JOB"], journal.STOP)) else None

    def finish(self, end: End) -> None:
        """Garbage is collected only now, since that changes what is being measured."""
        self.census()
        with self._measuring():
            before = gauges.read(0).live_bytes
            if before - self._live_bytes_at_start >= _WORTH_COLLECTING:
                gc.collect()
                write(Collected(before - gauges.read(0).live_bytes))
        write(end)
        self.is_stopped = True

    def step(self, ends_epoch: bool = False, wants_census: bool = False) -> None:
        self.steps += 1
        if self.tracer and (lines := self.tracer.finish_step(self.steps)):
            with self._measuring():
                self._send_sources(self.tracer.files)
                for line in lines:
                    write(line)
        if ends_epoch:
            self.end_epoch()
        elif (wants_census or self.steps >= self._next_census) and self._can_afford_census():
            self.census()
        elif self.steps >= self._next_gauge and not self.is_stopped:
            self._next_gauge = self.steps + 1 + self.steps // _GAUGES_PER_E_FOLD
            with self._measuring():
                write(gauges.read(self.steps))

    def end_epoch(self) -> None:
        self.epochs += 1
        is_due = self.epochs >= self._next_epoch_census and self._can_afford_census()
        if is_due:
            self._next_epoch_census = self.epochs + 1 + self.epochs // 4
            self.census(ends_epoch=True)
            self._next_gauge = 0  # whatever an epoch clears is at its lowest after the next step
        if is_due or self.epochs <= _EPOCHS_ALL_LISTED:
            write(EpochEnd(self.steps, time.time(), self.epochs))

    def census(self, ends_epoch: bool = False) -> None:
        if self.is_stopped or (self.steps == self._last_census and not ends_epoch):
            return
        self._last_census = self.steps
        self._next_census = _FIRST_CENSUSES.get(self.steps, 2 * self.steps if self.steps < 64 else 3 * self.steps // 2)
        with self._measuring():
            census = self._measure()
            walk = Walk(self.steps, self._earlier)
            census = replace(census, holders=walk.holders(self._roots()), ends_epoch=ends_epoch, numbers=walk.numbers)
            write(census)
            self._send_sources(walk.files)
            self._trace_if_unexplained(census)

    def last_census(self) -> None:
        if self._can_afford_census():
            self.census()

    def _can_afford_census(self) -> bool:
        allowance = _ALLOWANCE_SECONDS + _TIME_SHARE * (time.monotonic() - self._began)
        return not self._plan.is_real or self._spent < allowance

    def _measure(self) -> Census:
        census = Census(self.steps, {}, gauges.read(self.steps), validation_steps=self.validation_steps)
        tree = self._tree() if self._tree else None
        return replace(census, private_bytes=gauges.private_bytes(), tree=tree, batches_left=self.batches_left)

    def _trace_if_unexplained(self, census: Census) -> None:
        """A real job cannot be run again for a closer look, so it gets one in passing."""
        if self.may_trace and self.steps >= max(_FIRST_CENSUSES.values()):
            self._unheld.append(census.gauge.live_bytes - sum(holder.bytes for holder in census.holders.values()))
            recent = self._unheld[-3:]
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
            pass  # out of descriptors or memory: the job is about to say so itself
        except Exception:
            self.is_stopped = True
            journal.tell("blind", traceback.format_exc())
        self._spent += time.thread_time() - started
