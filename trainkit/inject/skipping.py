"""Cuts a script's loops short, so that a few steps lead to its validation and to its next epoch.

Makes a script believe that it has come far, so that `if step % 500 == 0: validate()` runs after a few steps.
Trainer, Lightning and Accelerate keep their counters to themselves, so each is told directly what is due.
"""

import ast
import ctypes
import inspect
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

from trainkit.inject.frames import is_user_file, user_stack
from trainkit.inject.loop.options import PASSES_THAT_DIFFER
from trainkit.inject.patches import Patcher, stand_in
from trainkit.inject.tracing.memory import DeviceMemory
from trainkit.inject.tracing.tracer import Tracer
from trainkit.units import MiB


class _Due(int):
    """A remainder that is 0, and equal to whichever one the script waits for."""

    __hash__ = int.__hash__

    def __eq__(self, _: object) -> bool:
        return True

    def __ne__(self, _: object) -> bool:
        return False


class Count(int):
    """A loop's counter. Only the user's own code is ever misled by it."""

    is_due: Callable[[], bool] = staticmethod(lambda: False)  # then it is a multiple of every period
    is_over: Callable[[], bool] = staticmethod(lambda: False)  # then it is above every limit

    def __add__(self, other: Any) -> Any:
        return Count(int(self) + other) if isinstance(other, int) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return Count(int(self) - other) if isinstance(other, int) else NotImplemented

    def __mod__(self, period: Any) -> Any:
        return _Due() if _for_user(Count.is_due) else int(self) % period

    def __lt__(self, limit: Any) -> Any:
        return False if _for_user(Count.is_over) else int(self) < limit

    def __le__(self, limit: Any) -> Any:
        return False if _for_user(Count.is_over) else int(self) <= limit

    def __gt__(self, limit: Any) -> Any:
        return _for_user(Count.is_over) or int(self) > limit

    def __ge__(self, limit: Any) -> Any:
        return _for_user(Count.is_over) or int(self) >= limit


def _for_user(holds: Callable[[], bool]) -> bool:
    return holds() and is_user_file(sys._getframe(2).f_code.co_filename)


class Counters:
    """Finds the variables on the user's stack that count, and turns them into `Count`s."""

    def __init__(self) -> None:
        self._before: dict[tuple[object, str], int] = {}

    def update(self) -> None:
        for frame in user_stack():
            with _variables_of(frame) as variables:
                self._mark(frame.f_code, variables)
                self._mark(frame.f_code.co_filename, frame.f_globals)
                if type(attributes := getattr(variables.get("self"), "__dict__", None)) is dict:
                    self._mark(id(attributes), attributes)

    def _mark(self, owner: object, variables: Any) -> None:
        for name, value in [*variables.items()]:
            if type(value) is int:
                if value == self._before.get((owner, name), value) + 1:
                    variables[name] = Count(value)
                self._before[owner, name] = value


@contextmanager
def _variables_of(frame: FrameType) -> Iterator[Any]:
    variables = frame.f_locals
    yield variables
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # These are a copy, which has to be written back, and which would keep the function's tensors alive.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables.clear()


MOST_EVENTS = 150_000  # spent on any one loop that cannot be cut, or on looking for validation
_SHORT_LOOP = 8  # a validation loop of no more turns runs whole
_TURNS_TO_JUDGE = 3
_STEPS_TO_LEAVE = 3  # the last of one epoch, and two of the next
_MOST_PASSES_TO_LEAVE = 64
_MOST_BLOCKS = 64  # that stand for what the skipped turns would have kept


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
    levels: list[int] = field(default_factory=list)  # the bytes held before each turn


class Pace:
    """The script trains until it has had `enough`, and is then `leaving`: every period is due, and each loop that
    trains has one more turn. If that reaches no validation it is `over`, and its counters are past their limits.
    """

    def __init__(self, memory: DeviceMemory, enough: Callable[[], bool], stop: Callable[[], None]) -> None:
        self.steps = self.passes = self.calls = self.validations = 0
        self.passes_in_step = 0
        self.in_model = False
        self.has_validated = False  # since the optimizer has had its state
        self.leaving: Tally | None = None  # how far it had come then
        self.is_over = False
        self.steps_skipped = 0  # in the innermost loop that trains
        self._memory, self._enough, self._stop = memory, enough, stop
        self._counters = Counters()
        self._training_sites: set[object] = set()
        self._shapes: list[object] = [None, None]  # of the latest two validation calls
        self._trained_at = 0
        self._blocks: list[int] = []
        self._level_with_kept = 0
        Count.is_due = staticmethod(lambda: not self.in_model and (bool(self.leaving) or self.should_step))
        Count.is_over = staticmethod(lambda: not self.in_model and self.is_over)

    @property
    def should_step(self) -> bool:
        return self.passes_in_step >= PASSES_THAT_DIFFER

    def tally(self) -> Tally:
        return Tally(self.steps, self.passes, self.calls, self.validations, len(self._memory.trace.events))

    def trains(self) -> None:
        self.calls += 1
        if self._memory.bytes_held < self._level_with_kept:  # the script has let go of what validation kept
            self._level_with_kept = 0
            while self._blocks:
                self._memory.give_back(self._blocks.pop())

    def validates(self, shapes: object) -> None:
        self.validations += 1
        self.has_validated |= self.steps > 0
        self._shapes = [self._shapes[1], shapes]
        if self.tally().events - self._trained_at > 2 * MOST_EVENTS and self.validations > _SHORT_LOOP:
            self._stop()

    def passed(self) -> None:
        self.passes += 1
        self.passes_in_step += 1
        self._trained_at = self.tally().events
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
        elif steps >= self.leaving.steps + _STEPS_TO_LEAVE:
            if self.has_validated:
                self._stop()
            self.is_over = True

    def is_last_turn(self, loop: Loop) -> bool:
        """Asked before each turn."""
        turns, start = len(loop.levels), loop.start
        loop.levels.append(self._memory.bytes_held if self.validations > start.validations else 0)
        left = None if loop.length is None else loop.length - turns - 1
        if self.passes > start.passes:
            if loop.site and _only_accumulates(*loop.site):
                return turns + 1 >= PASSES_THAT_DIFFER
            if self.leaving and left and not self.steps_skipped:
                self.steps_skipped = left * (self.steps - start.steps) // turns
            has_stepped = self.steps > start.steps or turns + 1 >= PASSES_THAT_DIFFER
            return self.leaving is not None and has_stepped
        if self.calls > start.calls and loop.site:  # over frames or tokens, so its length is part of the model
            self._training_sites.add(loop.site)
        if self.validations - start.validations < _TURNS_TO_JUDGE or turns < _TURNS_TO_JUDGE:
            return False
        if loop.site in self._training_sites or (loop.length or _SHORT_LOOP + 1) <= _SHORT_LOOP:
            return False
        is_generating = loop.site and self._shapes[0] != self._shapes[1]
        if is_generating and self.tally().events - start.events < MOST_EVENTS:
            return False
        before, last, now = loop.levels[-3:]
        self._keep(min(last - before, now - last), left or 0)
        return True

    def _keep(self, per_turn: int, turns: int) -> None:
        """Hold what the skipped turns would have left behind."""
        if per_turn * turns < MiB:
            return
        blocks, trace = min(turns, _MOST_BLOCKS), self._memory.trace
        for _ in range(blocks):
            self._blocks.append(self._memory.take(per_turn * turns // blocks))
            trace.allocations[self._blocks[-1]].kind = "activations"
        self._level_with_kept = self._memory.bytes_held - per_turn
        trace.still_to_come["joining"] = max(trace.still_to_come.get("joining", 0), per_turn * turns)
        trace.caveats.add("validation-keeps")


class _Range(Sequence[int]):
    def __init__(self, pace: Pace, numbers: range, site: tuple[str, int]) -> None:
        self._pace, self._numbers, self._site = pace, numbers, site

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._numbers[index]

    def __iter__(self) -> Iterator[int]:
        pace = self._pace
        loop = Loop(len(self._numbers), pace.tally(), self._site)
        for number in self._numbers:
            if pace.is_last_turn(loop):
                yield Count(self._numbers[-1])
                return
            yield Count(number)


def range_for(pace: Pace) -> type:
    """What the user's modules get for `range`. Only the one that a `for` statement or tqdm runs through differs."""

    def make(*args: Any) -> Any:
        caller: Any = sys._getframe(1)
        caller = caller.f_back if caller.f_code.co_name == "trange" else caller
        site = caller.f_code.co_filename, caller.f_lineno
        if pace.in_model or not is_user_file(site[0]):
            return range(*args)
        is_loop = _loop_at(*site) or re.search(r"\b(tqdm|trange)\(", linecache.getline(*site))
        return _Range(pace, range(*args), site) if is_loop else range(*args)

    return stand_in(range, make)


def hand_out(our_range: type) -> None:
    """Shadow the built-in `range` in the user's modules, and for tqdm's `trange`."""
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    spaces = [names for names in modules if "trange" in names or is_user_file(names.get("__file__") or "<string>")]
    for frame in user_stack():
        functions = [item for item in frame.f_globals.values() if type(item) is FunctionType]  # from other cells
        spaces += [frame.f_globals, *(f.__globals__ for f in functions if is_user_file(f.__code__.co_filename))]
    for names in spaces:
        names.setdefault("range", our_range)


@cache
def _loops_in(file: str) -> list[ast.For]:
    try:
        return [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.For)]
    except SyntaxError:  # a cell with magics
        return []


@cache
def _loop_at(file: str, line: int) -> ast.For | None:
    return next((loop for loop in _loops_in(file) if loop.iter.lineno <= line <= (loop.iter.end_lineno or 0)), None)


@cache
def _only_accumulates(file: str, line: int) -> bool:
    loop = _loop_at(file, line)
    calls = " ".join(ast.unparse(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call)) if loop else ""
    return "backward" in calls and not re.search(r"(step|update|zero_grad|zero_|sub_|add_)\b", calls)


def hurry(patcher: Patcher, pace: Pace, tracer: Tracer, prefetches: Callable[[int], None]) -> None:
    """`prefetches` is told how many more batches would be on the card, had the accumulation not been cut."""

    def train(run: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        passes = trainer.args.gradient_accumulation_steps
        trainer.args.gradient_accumulation_steps = min(passes, PASSES_THAT_DIFFER)
        prefetches(max(0, passes - PASSES_THAT_DIFFER))
        return run(trainer, *args, **kwargs)

    def step_ended(decide: Callable[..., Any], callback: Any, args: Any, state: Any, control: Any, **more: Any) -> Any:
        control = decide(callback, args, state, control, **more)
        evaluates = getattr(args, "eval_strategy", None) or args.evaluation_strategy
        if pace.leaving and not pace.has_validated:
            control.should_evaluate, control.should_training_stop = evaluates != "no", evaluates == "no"
        return control

    def synchronise(decide: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if pace.passes_in_step + 1 >= PASSES_THAT_DIFFER:
            accelerator.step = accelerator.gradient_state.num_steps - 1
        decide(accelerator, *args, **kwargs)

    patcher.wrap_method("transformers.trainer", "Trainer", "train", train)
    patcher.wrap_method("transformers.trainer", "Trainer", "_save_checkpoint", _nothing)
    patcher.wrap_method("transformers.trainer", "Trainer", "save_model", _nothing)
    patcher.wrap_method("transformers.trainer_callback", "DefaultFlowCallback", "on_step_end", step_ended)
    patcher.wrap_method("accelerate.accelerator", "Accelerator", "_do_sync", synchronise)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patcher.wrap_method(f"{package}.trainer.trainer", "Trainer", "fit", _fit)
        patcher.wrap_method(f"{package}.trainer.trainer", "Trainer", "__init__", partial(_show_cards, tracer))
        patcher.wrap_method(
            f"{package}.loops.training_epoch_loop", "_TrainingEpochLoop", "_should_check_val_fx", partial(_due, pace)
        )
    for package in ("lightning.fabric", "lightning_fabric"):
        patcher.wrap_method(f"{package}.fabric", "Fabric", "__init__", partial(_show_cards, tracer))
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        launchers = f"{package}.strategies.launchers.subprocess_script"
        patcher.wrap_method(launchers, "_SubprocessScriptLauncher", "_call_children_scripts", _start_no_ranks)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _fit(fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, PASSES_THAT_DIFFER)
    return fit(trainer, *args, **kwargs)


def _due(pace: Pace, decide: Callable[..., bool], loop: Any, *args: Any, **kwargs: Any) -> bool:
    if pace.leaving and not pace.has_validated:
        loop.trainer.should_stop |= not loop.trainer.enable_validation
        return loop.trainer.enable_validation
    return decide(loop, *args, **kwargs)


def _show_cards(tracer: Tracer, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """As many as `devices` asks for: 4, "4", [0, 1, 2, 3] or "0,1,2,3"."""
    devices = str(kwargs.get("devices"))
    indices = [int(word) for word in re.findall(r"(?<!-)\d+", devices)]
    tracer.show_gpus(int(devices) if devices.isdigit() else max(indices, default=0) + 1)
    init(*args, **kwargs)


def _start_no_ranks(_: Any, launcher: Any) -> None:
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE=str(launcher.num_processes * launcher.num_nodes))
