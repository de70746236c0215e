"""Follows the job's own loop: counts its steps for the recorder, or shortens it so that the script ends."""

import gc
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CellType, SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from trainkit.host_memory.observe import measuring, roots
from trainkit.host_memory.observe.recorder import LoaderWatch, Recorder, end_workers, write
from trainkit.host_memory.records import SHORT_PERIOD, Cap, EndReason, Rank, Start, WatchPlan
from trainkit.inject import collectives, exits, inside, journal
from trainkit.inject.clock import Clock, Epoch, Listener, on_optimizer
from trainkit.inject.exits import Position, report_waiting
from trainkit.inject.patches import Patcher
from trainkit.inject.skipping import (
    Count,
    Counters,
    Skipper,
    hand_out,
    make_validation_due,
    range_for,
    shorten_evaluation_loops,
    turn_off_compile,
)
from trainkit.run.samples import TreeSample

LOOK_SECONDS = 2.0  # a real job's slow step should not fill the journal with stacks
_BACKWARDS_TO_A_BATCH = 8  # with more than this in a row, the batches do not come from a DataLoader
_EARLY_IN_VALIDATION = 3
_SHORT_STREAM = 32  # batches
_ITERATIONS = 3  # of each loop that trains
_PASSES_OF_A_WHILE_LOOP = 64
_MOST_EPOCHS = 2
_COMPILED = (
    "The job uses `torch.compile`. To leave the compiled code unchanged, trainkit stopped observing backward passes, "
    "optimizers and collectives. After that, it counted only the batches from a DataLoader as steps."
)


def observe(plan: WatchPlan, patcher: Patcher) -> None:
    """Called in every process of the job, once it has imported torch."""
    if not plan.is_real:
        _use_only_idle_cores()
    if plan.to_the_end:
        _QuickEnding(patcher)
        return
    LoaderWatch(plan, patcher)
    measuring.keep_if_memory_runs_out()
    if plan.is_real:
        exits.record_messages(patcher)
    _StepObserver(plan, patcher)


def _use_only_idle_cores() -> None:
    """Threads that share a busy core wait for each other, which can make a small step a hundred times slower."""
    with suppress(AttributeError, OSError):  # Windows has no load average
        idle = max(1, round((os.cpu_count() or 1) - os.getloadavg()[0]))
        if idle < torch.get_num_threads():
            torch.set_num_threads(idle)


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    """Run the method only in a main process, and do not let its errors reach the job."""

    def call(self: "_StepObserver", *args: Any) -> None:
        try:
            if get_worker_info() is None and not self.recorder.is_stopped:
                method(self, *args)
        except Exception:
            self.recorder.is_stopped = True
            journal.tell("blind", traceback.format_exc())

    return call


class _StepObserver(Listener):
    """A step is a batch that the main thread takes from a DataLoader. Without such batches, it is a backward pass."""

    def __init__(self, plan: WatchPlan, patcher: Patcher) -> None:
        self._plan = plan
        self._begin()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin)
        self._in_steps = Patcher()  # these patches are removed if the job calls `torch.compile`
        self._clock = Clock(self._in_steps, self)
        if dist.is_available():
            collectives.before_each(self._in_steps, self._collective)
            patcher.wrap(dist, "init_process_group", self._join_group)
        if plan.compiles:
            patcher.wrap(torch, "compile", partial(self._compile, patcher))
        else:
            turn_off_compile(patcher)
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        on_optimizer(patcher, self._optimizers.add)
        self._skipper = None if plan.is_real else Skipper(patcher, self._clock)
        if plan.runs_rare_code:
            shorten_evaluation_loops(patcher)
            make_validation_due(patcher, lambda: self._clock.steps % SHORT_PERIOD == 0)
        patcher.missing += self._in_steps.missing
        self._report_waiting()

    def _begin(self) -> None:
        self.recorder = Recorder(self._plan, roots.of_main_thread, _own_sampler())
        self._is_reporting = self._has_trained = self._main_thread_draws = False
        self._backwards_since_batch = _BACKWARDS_TO_A_BATCH
        self._latest: Epoch | None = None
        self._ended: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._passes: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()  # each loader's latest
        self._validations, self._next_validation, self._measures_validation = 0, 1, False
        self._skip_after, self._epochs_begun = self._plan.skip_after, 0
        self._batches, self._epoch_ended, self._last_collective = 0, False, ""

    @property
    def _epochs(self) -> int | None:
        return None if self._plan.steps else self._plan.epochs or inside.link.epochs

    def _report_waiting(self) -> None:
        if not self._is_reporting:
            self._is_reporting = True
            report_waiting(self._position, LOOK_SECONDS)

    def _position(self) -> Position:
        batches, has_ended, epochs, latest = self._batches, self._epoch_ended, self._epochs_begun, self._latest
        if has_ended and latest and latest.trains and latest not in self._ended:  # in the first step of a new loader
            batches, has_ended, epochs = latest.drawn, False, epochs + 1
        return Position(self.recorder.steps, batches, has_ended, self._last_collective, epochs=epochs)

    def _collective(self, _: Any, what: str) -> None:
        self._last_collective = what

    def _join_group(self, join: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._announce(kwargs.get("rank"))
        joined = join(*args, **kwargs)
        self._announce(None)
        return joined

    @_guarded
    def _announce(self, rank: object) -> None:
        self._report_waiting()
        if dist.is_available() and dist.is_initialized():
            rank = dist.get_rank()
        numbers = (str(rank), os.environ.get("RANK", ""), os.environ.get("LOCAL_RANK", ""))
        write(Rank(next((int(number) for number in numbers if number.isdigit()), None)))

    def _compile(self, patcher: Patcher, compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._clock.sees_steps and not kwargs.get("disable"):
            self._in_steps.undo()
            self._clock = Clock(patcher, self, sees_steps=False)
            self.recorder.tracer, self.recorder.may_trace = None, False
            self._has_trained = False
            journal.note(_COMPILED)
        return compile(*args, **kwargs)

    @_guarded
    def epoch_began(self, epoch: Epoch) -> None:
        if not self.recorder.steps:
            self._announce(None)
            if self._plan.cap:
                _lower(self._plan.cap)
        if earlier := self._passes.get(epoch.loader):  # Trainer draws several batches before its first backward pass
            epoch.trains = earlier.trains
        if self._plan.runs_rare_code and epoch.is_stream and epoch.is_plain_loop:
            epoch.limit = _SHORT_STREAM
        self._passes[epoch.loader] = epoch
        # The clock must not keep the loader and its workers alive. Skipping needs only these two settings.
        settings = SimpleNamespace(num_workers=epoch.loader.num_workers, prefetch_factor=epoch.loader.prefetch_factor)
        epoch.loader = cast(Any, settings)
        if earlier and earlier.drawn and self._ends_epoch(earlier):  # the loop had left it early
            self.recorder.end_epoch()

    @_guarded
    def epoch_ended(self, epoch: Epoch) -> None:
        if epoch.drawn and self._ends_epoch(epoch):
            self.recorder.end_epoch()
            if self.recorder.epochs == self._epochs:
                self._finish("epochs")

    @_guarded
    def batch_drawn(self, epoch: Epoch, _: Any) -> None:
        self._skip_if_asked(epoch)
        is_last = epoch.drawn + epoch.skipped == epoch.length and epoch.drawn > 1
        is_main = threading.current_thread() is threading.main_thread()
        self._main_thread_draws |= is_main
        if not is_main and (self._has_trained or self._main_thread_draws):
            return  # a prefetch thread takes its batches in the middle of a step
        is_validation = self._has_trained and not epoch.trains and self._latest is epoch
        self._latest, self._backwards_since_batch = epoch, 0 if is_main else _BACKWARDS_TO_A_BATCH
        self.recorder.batches_left = epoch.length and epoch.length - epoch.drawn - epoch.skipped
        if is_validation:
            self.recorder.validation_steps += 1
        elif epoch.trains or not self._has_trained:
            self._epochs_begun += self._epoch_ended or not self._epochs_begun
            self._batches, self._epoch_ended = epoch.drawn, False
        wants_scan = is_validation and self._is_validation_measured(epoch, is_last)
        self._step(None if epoch.is_stream else epoch.length, is_last and self._ends_epoch(epoch), wants_scan)

    def _skip_if_asked(self, epoch: Epoch) -> None:
        """The kernel asks for this if nothing has grown. Every rank then skips the same number of batches."""
        if self._skipper is None or epoch.skipped or epoch.is_stream:
            return
        if self._skip_after is None:
            with suppress(OSError, ValueError):
                batches, self._skip_after = map(int, Path(os.environ["TRAINKIT_JOB"], journal.SKIP).read_text().split())
                self._skipper.skip(epoch, batches)
        elif epoch.drawn == self._skip_after and (batches := self._skipper.skippable(epoch)):
            self._skipper.skip(epoch, batches)

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        run()
        self._after_backward()

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self.recorder.first_update = self.recorder.first_update or self.recorder.steps

    @_guarded
    def _after_backward(self) -> None:
        self._has_trained = True
        self._backwards_since_batch += 1
        if self._backwards_since_batch > _BACKWARDS_TO_A_BATCH:
            self.recorder.batches_left = None
            self._step(None, ends_epoch=False, wants_scan=False)

    def _ends_epoch(self, epoch: Epoch) -> bool:
        """Return True once for each training pass. In a job that does not train, every pass is an epoch."""
        if epoch in self._ended or (self._has_trained and not epoch.trains):
            return False
        self._ended.add(epoch)
        self._epoch_ended = True
        return True

    def _is_validation_measured(self, epoch: Epoch, is_last: bool) -> bool:
        """Two scans inside one validation show what grows there, and not in training."""
        if epoch.drawn == _EARLY_IN_VALIDATION:
            self._validations += 1
            self._measures_validation = self._validations >= self._next_validation
            if self._measures_validation:
                self._next_validation = 2 * self._validations
        return self._measures_validation and (is_last or epoch.drawn == _EARLY_IN_VALIDATION)

    def _step(self, epoch_steps: int | None, ends_epoch: bool, wants_scan: bool) -> None:
        recorder = self.recorder
        if not recorder.steps:
            self._announce(None)
            recorder.begin(Start(epoch_steps, self._epochs))
        if not (recorder.first_update or self._clock.sees_steps) and any(each.state for each in self._optimizers):
            recorder.first_update = recorder.steps
        if recorder.tracer:
            recorder.tracer.pause()
        recorder.step(ends_epoch, wants_scan)
        if not (self._plan.is_real or self._plan.steps or self._epochs):
            recorder.pause_after_scan()
        if recorder.epochs == self._epochs:
            self._finish("epochs")
        elif reason := recorder.reason_to_end():
            self._finish(reason)
        elif recorder.tracer and threading.current_thread() is threading.main_thread():
            recorder.tracer.resume(recorder.steps, sys._getframe())

    def _finish(self, reason: EndReason) -> None:
        """End a trial. One of several ranks continues, because the others may need it for their last step."""
        self.recorder.scan()  # while the workers are still there
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return self.recorder.finish(reason)
        end_workers()
        self.recorder.finish(reason)
        journal.wait_to_be_ended("done")


def _own_sampler() -> Callable[[], TreeSample] | None:
    """A short trial takes its own samples. That needs psutil, which only trainkit's own Python is sure to have."""
    if inside.link.pid != os.getpid():
        return None
    from trainkit.run.host_meter import TreeSampler

    sampler = TreeSampler({os.getpid(): "main"})
    return lambda: sampler.sample().standalone()


def _lower(cap: Cap) -> None:
    """Lower the limit of an existing pool. A notebook's objects are already built, so an edit cannot change them."""
    for cell in [each for each in gc.get_objects() if type(each) is CellType]:
        with suppress(ValueError):  # an empty one
            if type(pool := cell.cell_contents) is deque and pool.maxlen == cap.old:
                cell.cell_contents = deque(pool, cap.new)
    for namespace in [each for each in gc.get_objects() if type(each) is dict and cap.holder in each]:
        if type(pool := namespace[cap.holder]) is deque and pool.maxlen == cap.old:
            namespace[cap.holder] = deque(pool, cap.new)
        elif type(limit := namespace.get(cap.limit)) is int and limit == cap.old:
            namespace[cap.limit] = cap.new


class _QuickEnding(Listener):
    """Shortens a script's loops so that it ends. This shows whether an edit breaks the code after training."""

    def __init__(self, patcher: Patcher) -> None:
        self._clock, self._counters = Clock(patcher, self), Counters()
        self._skipper, our_range = Skipper(patcher, self._clock), range_for(self._run_range, lambda: False)

        def fit(run: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
            trainer.fit_loop.max_epochs = min(trainer.max_epochs or _MOST_EPOCHS, _MOST_EPOCHS)
            return run(trainer, *args, **kwargs)

        def step_ended(decide: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            control = decide(*args, **kwargs)
            control.should_training_stop |= self._clock.steps >= _ITERATIONS
            return control

        on_optimizer(patcher, lambda _: hand_out(our_range))
        patcher.wrap_method("transformers.trainer_callback", "DefaultFlowCallback", "on_step_end", step_ended)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patcher.wrap_method(f"{package}.trainer.trainer", "Trainer", "fit", fit)
        Count.is_over = staticmethod(lambda: self._clock.backwards > _PASSES_OF_A_WHILE_LOOP)
        self._batches = 0

    def _run_range(self, _: tuple[str, int], numbers: range) -> Iterator[int]:
        start = self._clock.backwards + self._batches
        for index, number in enumerate(numbers):
            if index >= _ITERATIONS and self._clock.backwards + self._batches > start:
                yield numbers[-1]
                return
            yield number

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None:
        self._batches += 1
        if epoch.drawn == _ITERATIONS and (batches := self._skipper.skippable(epoch)):
            self._skipper.skip(epoch, batches)

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        run()
        if self._clock.backwards >= _PASSES_OF_A_WHILE_LOOP:
            self._counters.update()
