"""Gets a job to the end of an epoch and through validation after a few steps. Every tool uses these.

Batches are left out of a DataLoader's pass, and periodic code such as `if step % 500 == 0` is run early.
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
from functools import cache, partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from trainkit.inject import journal
from trainkit.inject.clock import Clock, Epoch
from trainkit.inject.frames import is_user_file, stack, user_stack
from trainkit.inject.patches import Patcher, after_import, stand_in
from trainkit.inject.tensors import shapes_of


class _Due(int):
    """A remainder that is 0, and equal to whichever one the script waits for."""

    __hash__ = int.__hash__

    def __eq__(self, _: object) -> bool:
        return True

    def __ne__(self, _: object) -> bool:
        return False


class Count(int):
    """A loop's counter. Only the user's own code is ever misled by it."""

    is_due: Callable[[int, Any], bool] = staticmethod(lambda count, period: False)  # then it is a multiple of it
    is_over: Callable[[], bool] = staticmethod(lambda: False)  # then it is above every limit

    _milestones_met: set[tuple[str, int, int]] = set()
    __hash__ = int.__hash__

    def __eq__(self, other: Any) -> Any:
        """Code under `if step == 5000` is run early too, but only once."""
        caller = sys._getframe(1)
        if type(other) is int and other > int(self) and _for_user(partial(Count.is_due, int(self), other)):
            milestone = caller.f_code.co_filename, caller.f_lineno, other
            if milestone not in Count._milestones_met and _guards_plain_code(*milestone[:2]):
                Count._milestones_met.add(milestone)
                return True
        return int(self) == other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __add__(self, other: Any) -> Any:
        return Count(int(self) + other) if isinstance(other, int) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return Count(int(self) - other) if isinstance(other, int) else NotImplemented

    def __mod__(self, period: Any) -> Any:
        return _Due() if _for_user(partial(Count.is_due, int(self), period)) else int(self) % period

    def __lt__(self, limit: Any) -> Any:
        return False if _for_user(Count.is_over) else int(self) < limit

    def __le__(self, limit: Any) -> Any:
        return False if _for_user(Count.is_over) else int(self) <= limit

    def __gt__(self, limit: Any) -> Any:
        return _for_user(Count.is_over) or int(self) > limit

    def __ge__(self, limit: Any) -> Any:
        return _for_user(Count.is_over) or int(self) >= limit


def _for_user(holds: Callable[[], bool]) -> bool:
    return is_user_file(sys._getframe(2).f_code.co_filename) and holds()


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


LAST_BATCHES = 3  # of a pass, which are not left out
VALIDATION_BATCHES = 3  # that are run before the others are left out
_ROUNDING = 8


class Skipper:
    """Leaves batches out of the middle of a DataLoader's pass. They are never loaded."""

    def __init__(self, patcher: Patcher, clock: Clock) -> None:
        self._clock = clock
        self._training_data: set[int] = set()  # the ids of datasets
        self._backwards_at_start: dict[int, int] = {}
        patcher.wrap(DataLoader, "__len__", self._length)

    @staticmethod
    def skippable(epoch: Epoch) -> int:
        """The most that can be left out now. Workers have already been asked for some."""
        prefetched = epoch.loader.num_workers * (epoch.loader.prefetch_factor or 0)
        left = (epoch.length or 0) - epoch.drawn - epoch.skipped
        return 0 if epoch.is_stream else max(0, left - LAST_BATCHES - prefetched)

    def skip(self, epoch: Epoch, batches: int) -> None:
        epoch.skip += batches
        epoch.skipped += batches
        journal.tell("fast_forwarded", True)
        # Lightning validates at a batch number that it has worked out beforehand.
        for trainer in (frame.f_locals["self"] for frame in stack() if frame.f_code.co_name == "_run_stage"):
            if epoch.trains and vars(trainer).setdefault("trainkit_val_batch", trainer.val_check_batch) == epoch.length:
                trainer.val_check_batch = (epoch.length or 0) - epoch.skipped

    def shorten_validation(self, epoch: Epoch) -> None:
        """Call this for each batch. Ranks whose validation loaders differ in length still differ afterwards."""
        clock = self._clock
        if clock.training_epoch:
            self._training_data.add(clock.training_epoch.dataset_id)
        if epoch.drawn == 1:
            self._backwards_at_start[id(epoch)] = clock.backwards
        if epoch.drawn == VALIDATION_BATCHES and self._backwards_at_start.pop(id(epoch), None) == clock.backwards:
            is_evaluating = clock.has_optimizer and not torch.is_grad_enabled()
            has_other_data = clock.backwards and epoch.dataset_id not in self._training_data
            if (is_evaluating or has_other_data) and (batches := self.skippable(epoch) // _ROUNDING * _ROUNDING):
                self.skip(epoch, batches)

    def _length(self, length: Callable[..., int], loader: DataLoader[Any]) -> int:
        """For a loop that asks whether this batch is the last."""
        epoch = self._clock.training_epoch
        return length(loader) - (
            epoch.skipped if epoch and epoch.dataset_id == id(loader.dataset) and not epoch.ended else 0
        )


def make_validation_due(patcher: Patcher, is_due: Callable[[], bool], or_stop: bool = False) -> None:
    """Trainer and Lightning have their own counters. With `or_stop`, a job that has no validation ends instead."""

    def step_ended(decide: Callable[..., Any], callback: Any, args: Any, state: Any, control: Any, **more: Any) -> Any:
        control = decide(callback, args, state, control, **more)
        evaluates = (getattr(args, "eval_strategy", None) or args.evaluation_strategy) != "no"
        if is_due():
            control.should_evaluate |= evaluates
            control.should_training_stop |= or_stop and not evaluates
        return control

    def should_validate(decide: Callable[..., bool], loop: Any, *args: Any, **kwargs: Any) -> bool:
        if not is_due():
            return decide(loop, *args, **kwargs)
        loop.trainer.should_stop |= or_stop and not loop.trainer.enable_validation
        return loop.trainer.enable_validation

    patcher.wrap_method("transformers.trainer_callback", "DefaultFlowCallback", "on_step_end", step_ended)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patcher.wrap_method(
            f"{package}.loops.training_epoch_loop", "_TrainingEpochLoop", "_should_check_val_fx", should_validate
        )


def turn_off_compile(patcher: Patcher) -> None:
    """Compiling a model takes longer than a whole trial."""

    def without_compiling(compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        journal.note("`torch.compile` was switched off, so this says nothing about the compiled graph.")
        journal.tell("left_out", "`torch.compile`")
        if hasattr(torch.compiler, "set_stance"):
            torch.compiler.set_stance("force_eager")
        else:
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
        return compile(*args, **kwargs)

    patcher.wrap(torch, "compile", without_compiling)
    after_import("torch._dynamo", lambda dynamo: setattr(dynamo.config, "disable", True))


class _Range(Sequence[int]):
    def __init__(self, numbers: range, iterate: Callable[[range], Iterator[int]]) -> None:
        self._numbers, self._iterate = numbers, iterate

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._numbers[index]

    def __iter__(self) -> Iterator[int]:
        return self._iterate(self._numbers)


def range_for(iterate: Callable[[tuple[str, int], range], Iterator[int]], in_model: Callable[[], bool]) -> type:
    """What the user's modules get for `range`. `iterate` runs each one that a `for` statement or tqdm goes through."""

    def make(*args: Any) -> Any:
        caller: Any = sys._getframe(1)
        caller = caller.f_back if caller.f_code.co_name == "trange" else caller
        site = caller.f_code.co_filename, caller.f_lineno
        if in_model() or not is_user_file(site[0]):
            return range(*args)
        is_loop = loop_at(*site) or re.search(r"\b(tqdm|trange)\(", linecache.getline(*site))
        return _Range(range(*args), partial(iterate, site)) if is_loop else range(*args)

    return stand_in(range, make)


def shorten_evaluation_loops(patcher: Patcher) -> None:
    """Skips the middle of a loop such as `for k in range(eval_iters)`, as a `Skipper` does for a validation loader."""

    def is_other_code() -> bool:
        return torch.is_grad_enabled() or any(frame.f_code.co_name == "_call_impl" for frame in stack())

    def evaluate(original: Callable[..., Any], module: torch.nn.Module) -> Any:
        hand_out_once()
        return original(module)

    hand_out_once = cache(partial(hand_out, range_for(_evaluation_numbers, is_other_code)))
    patcher.wrap(torch.nn.Module, "eval", evaluate)


def _evaluation_numbers(_: object, numbers: range) -> Iterator[int]:
    """A loop evaluates if each iteration calls a model in `eval()`. One whose input grows is not shortened."""

    def called(module: torch.nn.Module, inputs: Any) -> None:
        if not (module.training or shapes[-1]):
            shapes[-1] = shapes_of(inputs)

    shapes: list[object] = []
    for number in numbers[:VALIDATION_BATCHES]:
        shapes.append(())
        with register_module_forward_pre_hook(called):
            yield number
    rest = numbers[VALIDATION_BATCHES:]
    left_out = (len(rest) - LAST_BATCHES) // _ROUNDING * _ROUNDING
    if left_out > _ROUNDING and all(shapes) and len(set(shapes)) == 1:
        journal.tell("fast_forwarded", True)
        rest = rest[left_out:]
    yield from rest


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
def _statements_in(file: str, kind: type) -> list[Any]:
    try:
        return [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, kind)]
    except SyntaxError:  # a cell with magics
        return []


def _is_on_line(node: ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _guards_plain_code(file: str, line: int) -> bool:
    """Whether the line is the condition of an `if` that does not end the training."""
    found = next((each for each in _statements_in(file, ast.If) if _is_on_line(each.test, line)), None)
    return bool(found and not re.search(r"\b(break|return|raise|exit|quit|True)\b", ast.unparse(found.body)))


@cache
def loop_at(file: str, line: int) -> ast.For | None:
    return next((loop for loop in _statements_in(file, ast.For) if _is_on_line(loop.iter, line)), None)
