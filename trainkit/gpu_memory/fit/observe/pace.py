"""Decides how much of a script is traced: a few steps, its validation, and the start and end of its last epoch."""

import ast
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from trainkit.inject.loop.options import PASSES_THAT_DIFFER
from trainkit.inject.patches import Patcher
from trainkit.inject.skipping import Count, Counters, loop_at, make_validation_due
from trainkit.inject.tracing.memory import DeviceMemory
from trainkit.inject.tracing.pretend import always
from trainkit.inject.tracing.records import KeptEachEpoch
from trainkit.inject.tracing.tracer import Tracer
from trainkit.units import GiB, MiB

MOST_EVENTS = 150_000  # spent on any one loop that cannot be cut, or on looking for validation
_MOST_COMPUTED = 4 * GiB  # of inputs to operators that really run, in one validation
_SHORT_LOOP = 8  # a validation loop of no more iterations runs whole
_ITERATIONS_TO_JUDGE = 3
_STEPS_TO_LEAVE = 3  # the last of one epoch, and two of the next
_MOST_PASSES_TO_LEAVE = 64
_MOST_EPOCHS, _MOST_EPOCHS_EVENTS = 48, 4 * MOST_EVENTS  # that are visited, where shapes change between them
_LEAST_KEPT_IN_A_RUN = 64 * MiB
_MOST_BLOCKS = 64  # that stand for what the skipped iterations would have kept


@dataclass(frozen=True)
class Tally:
    steps: int = 0
    passes: int = 0  # backward
    calls: int = 0  # of a model, in training
    validations: int = 0  # the other calls
    events: int = 0


@dataclass(eq=False)
class Loop:
    length: int | None
    start: Tally
    site: tuple[str, int] | None = None  # None for a DataLoader's
    levels: list[int] = field(default_factory=list)  # the bytes held before each iteration
    marks: list[int] = field(default_factory=list)  # and the number of allocations so far


class Pace:
    """The script trains until `enough()` is true. Then it is `leaving`: periodic code runs at each step, and each
    training loop runs one more iteration. If no validation follows, `is_over` makes its counters pass their limits.
    """

    def __init__(self, memory: DeviceMemory, enough: Callable[[], bool], stop: Callable[[], None]) -> None:
        self.steps = self.passes = self.calls = self.validations = 0
        self.passes_in_step = 0
        self.in_model = self.is_moving_model = False
        self.batches_ahead = 0  # how many more would be on the GPU, had the accumulation not been cut
        self.has_validated = False  # since the optimizer has had its state
        self.leaving: Tally | None = None  # how far it had come then
        self.is_over = False
        self.steps_skipped = 0  # in the innermost loop that trains
        self._memory, self._enough, self._stop = memory, enough, stop
        self._counters = Counters()
        self._training_sites: set[object] = set()
        self._shapes: list[object] = [None, None]  # of the latest two validation calls
        self._trained_at = self._computed_in_training = 0  # the events and computed bytes at the latest backward pass
        self._blocks: list[int] = []
        self._witnesses: set[int] = set()  # real allocations that validation kept. `_blocks` are freed when these are
        self.visits_every_epoch = False  # or else it jumps to the last
        self._open_ranges: list[Loop] = []
        self._first_end: tuple[Tally, dict[int, int], int] | None = None  # with what was held, and the epochs left
        self._first_allocation = 0  # of training
        Count.is_due = staticmethod(self._is_due)
        Count.is_over = staticmethod(lambda: not self.in_model and self.is_over)

    def _is_due(self, *_: object) -> bool:
        return not self.in_model and (bool(self.leaving) or self.passes_in_step >= PASSES_THAT_DIFFER)

    @property
    def is_models_own(self) -> bool:
        """Whether a tensor that is made now belongs to the model, and is not a batch."""
        return self.in_model or self.is_moving_model

    @property
    def wants_validation(self) -> bool:
        in_this_epoch = not self._first_end or self.validations > self._first_end[0].validations
        return self.leaving is not None and not (self.has_validated and in_this_epoch)

    def tally(self) -> Tally:
        return Tally(self.steps, self.passes, self.calls, self.validations, len(self._memory.trace.events))

    def trains(self) -> None:
        self._first_allocation = self._first_allocation or len(self._memory.trace.allocations)
        self.calls += 1
        self._release_if_dropped()

    def _release_if_dropped(self) -> None:
        if self._witnesses.isdisjoint(self._memory.held if self._blocks else ()):
            while self._blocks:
                self._memory.give_back(self._blocks.pop())

    def validates(self, shapes: object) -> None:
        self.validations += 1
        self.has_validated |= self.steps > 0
        self._shapes = [self._shapes[1], shapes]
        is_long = self.tally().events - self._trained_at > 2 * MOST_EVENTS and self.validations > _SHORT_LOOP
        is_slow = self._memory.computed_bytes - self._computed_in_training > _MOST_COMPUTED and self.validations > 2
        if is_long or is_slow:
            self._stop()

    def passed(self) -> None:
        self.passes += 1
        self.passes_in_step += 1
        self._trained_at, self._computed_in_training = self.tally().events, self._memory.computed_bytes
        self._counters.update()
        if self.leaving is None:
            return
        passes = self.passes - self.leaving.passes
        if passes > _MOST_PASSES_TO_LEAVE or (self.is_over and self._trained_at - self.leaving.events > MOST_EVENTS):
            self._stop()

    def stepped(self, steps: int) -> None:
        self.steps, self.passes_in_step = steps, 0
        if self.leaving is None:
            self.leaving = self.tally() if self._enough() else None
        elif steps >= self.leaving.steps + _STEPS_TO_LEAVE * (2 if self._first_end else 1):
            if self.has_validated:
                self._stop()
            self.is_over = True

    def run_range(self, site: tuple[str, int], numbers: range) -> Iterator[int]:
        """The numbers for one of the user's `for` loops. A loop that is cut short goes to its last number."""
        loop = Loop(len(numbers), self.tally(), site)
        is_outermost = not self._open_ranges
        self._open_ranges.append(loop)
        try:
            for index, number in enumerate(numbers):
                if not self.is_last_iteration(loop):
                    yield Count(number)
                    continue
                counts_epochs = is_outermost and self.passes > loop.start.passes and not _only_accumulates(*site)
                rest = numbers[index:]
                for between in (
                    rest[: -1 : max(1, len(rest) // _MOST_EPOCHS)] if counts_epochs and self.visits_every_epoch else ()
                ):
                    if (now := self.tally()).events < _MOST_EPOCHS_EVENTS:
                        self.leaving, self.is_over = now, False
                        yield Count(between)
                has_inner_loop = counts_epochs and self.steps - loop.start.steps > index
                if has_inner_loop:
                    self.epoch_ended(len(rest))
                yield Count(numbers[-1])
                if has_inner_loop:
                    self.epoch_ended(0)
                return
        finally:
            self._open_ranges.remove(loop)

    def epoch_ended(self, epochs_left: int) -> None:
        """What the first epoch left behind, if the next leaves as much again, is left by every epoch."""
        if self.leaving is None:
            return
        trace = self._memory.trace
        numbers = (number for number in (*self._memory.held, *self._blocks) if number >= self._first_allocation)
        held = {n: trace.allocations[n].size for n in numbers if trace.allocations[n].kind in (None, "activations")}
        if self._first_end is None:
            self._first_end = self.tally(), held, epochs_left
            return
        _, before, epochs = self._first_end
        survivors = [number for number in before if number in held]
        kept = min(sum(map(before.__getitem__, survivors)), sum(held.values()) - sum(before.values()))
        if kept * epochs >= _LEAST_KEPT_IN_A_RUN:
            site = trace.allocations[max(survivors, key=before.__getitem__)].site
            trace.kept_each_epoch = KeptEachEpoch(kept, epochs + 1, site)
            trace.still_to_come["later epochs"] = kept * (epochs - 1)
        if self.has_validated:
            self._stop()

    def is_last_iteration(self, loop: Loop) -> bool:
        """Asked before each iteration."""
        iterations, start = len(loop.levels), loop.start
        loop.levels.append(self._memory.bytes_held if self.validations > start.validations else 0)
        loop.marks.append(len(self._memory.trace.allocations))
        left = None if loop.length is None else loop.length - iterations - 1
        if self.passes > start.passes:
            if loop.site and _only_accumulates(*loop.site):
                return iterations + 1 >= PASSES_THAT_DIFFER
            if self.leaving and left and not self.steps_skipped:
                self.steps_skipped = left * (self.steps - start.steps) // iterations
            has_stepped = self.steps > start.steps or iterations + 1 >= PASSES_THAT_DIFFER
            return self.leaving is not None and has_stepped
        if self.calls > start.calls and loop.site:  # over frames or tokens, so its length is part of the model
            self._training_sites.add(loop.site)
        if self.validations - start.validations < _ITERATIONS_TO_JUDGE or iterations < _ITERATIONS_TO_JUDGE:
            return False
        if loop.site in self._training_sites or (loop.length or _SHORT_LOOP + 1) <= _SHORT_LOOP:
            return False
        is_generating = loop.site and self._shapes[0] != self._shapes[1]
        if is_generating and self.tally().events - start.events < MOST_EVENTS:
            return False
        before, last, now = loop.levels[-3:]
        self._release_if_dropped()
        self._witnesses = {number for number in self._memory.held if loop.marks[0] <= number < loop.marks[-3]}
        self._keep(min(last - before, now - last), left or 0)
        return True

    def _keep(self, per_iteration: int, iterations: int) -> None:
        """Hold what the skipped iterations would have left behind."""
        if per_iteration * iterations < MiB:
            return
        blocks, trace = min(iterations, _MOST_BLOCKS), self._memory.trace
        for _ in range(blocks):
            self._blocks.append(self._memory.take(per_iteration * iterations // blocks))
            trace.allocations[self._blocks[-1]].kind = "activations"
            trace.allocations[self._blocks[-1]].holder = "validation"
        trace.still_to_come["joining"] = max(trace.still_to_come.get("joining", 0), per_iteration * iterations)
        trace.caveats.add("validation-keeps")


@cache
def _only_accumulates(file: str, line: int) -> bool:
    loop = loop_at(file, line)
    calls = " ".join(ast.unparse(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call)) if loop else ""
    return "backward" in calls and not re.search(r"(step|update|zero_grad|zero_|sub_|add_)\b", calls)


def hurry(patcher: Patcher, pace: Pace, tracer: Tracer) -> None:
    """Shortens the loops of Trainer, Accelerate and Lightning."""

    def train(run: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        passes = trainer.args.gradient_accumulation_steps
        trainer.args.gradient_accumulation_steps = min(passes, PASSES_THAT_DIFFER)
        tracer.memory.trace.uses_trainer = True
        pace.batches_ahead = max(0, passes - PASSES_THAT_DIFFER)
        return run(trainer, *args, **kwargs)

    def epoch_ended(end: Callable[..., None], loop: Any) -> None:
        end(loop)
        pace.epoch_ended(max((loop.max_epochs or 0) - loop.trainer.current_epoch, 0))

    def synchronise(decide: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if pace.passes_in_step + 1 >= PASSES_THAT_DIFFER:
            accelerator.step = accelerator.gradient_state.num_steps - 1
        decide(accelerator, *args, **kwargs)

    patcher.wrap_method("transformers.trainer", "Trainer", "train", train)
    patcher.wrap_method("transformers.trainer", "Trainer", "_save_checkpoint", always(None))
    patcher.wrap_method("transformers.trainer", "Trainer", "save_model", always(None))
    make_validation_due(patcher, lambda: pace.wants_validation, or_stop=True)
    patcher.wrap_method("accelerate.accelerator", "Accelerator", "_do_sync", synchronise)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patcher.wrap_method(f"{package}.trainer.trainer", "Trainer", "fit", _fit)
        patcher.wrap_method(f"{package}.trainer.trainer", "Trainer", "__init__", partial(_show_cards, tracer))
        patcher.wrap_method(f"{package}.loops.fit_loop", "_FitLoop", "on_advance_end", epoch_ended)
    for package in ("lightning.fabric", "lightning_fabric"):
        patcher.wrap_method(f"{package}.fabric", "Fabric", "__init__", partial(_show_cards, tracer))
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        launchers = f"{package}.strategies.launchers.subprocess_script"
        patcher.wrap_method(launchers, "_SubprocessScriptLauncher", "_call_children_scripts", _start_no_ranks)


def _fit(fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, PASSES_THAT_DIFFER)
    return fit(trainer, *args, **kwargs)


def _show_cards(tracer: Tracer, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """As many as `devices` asks for: 4, "4", [0, 1, 2, 3] or "0,1,2,3"."""
    devices = str(kwargs.get("devices"))
    indices = [int(word) for word in re.findall(r"(?<!-)\d+", devices)]
    tracer.show_gpus(int(devices) if devices.isdigit() else max(indices, default=0) + 1)
    init(*args, **kwargs)


def _start_no_ranks(_: Any, launcher: Any) -> None:
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE=str(launcher.num_processes * launcher.num_nodes))
