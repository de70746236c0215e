"""Follows a script's training epochs, and decides with the other ranks when enough of them has been seen.

Ranks with different numbers of steps hang only at the end of an epoch or of training, so a trial runs until there.
"""

import ast
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.gradients.observe.collectives import SideGroup
from trainkit.gradients.observe.loop import describe_dataset
from trainkit.gradients.observe.passes import syntax_tree
from trainkit.gradients.records import Loader, Plan, Stop
from trainkit.inject import journal
from trainkit.inject.clock import Clock, Epoch
from trainkit.inject.frames import Frame, site_at, user_site, user_stack
from trainkit.inject.patches import Patcher
from trainkit.inject.skipping import (
    LAST_BATCHES,
    Count,
    Counters,
    Skipper,
    make_validation_due,
    shorten_evaluation_loops,
)
from trainkit.inject.tensors import tensors_in

MOST_STREAM_STEPS = 200  # a stream's end cannot be known
# Work is modelled from the autograd graph, in seconds of one processor core. So no machine sees more than another.
_ONWARD_WORK, _MOST_WORK = 3.0, 24.0
_WORK_OF_A_NODE, _WORK_OF_AN_ELEMENT = 5e-5, 2e-8
_SHORT_STEPS = 32  # so many are run, and not skipped
_MOST_STEPS = 2000
_UNKNOWN = -1
_PLAIN_ORDER = DistributedSampler.__iter__


class Epochs:
    def __init__(self, patcher: Patcher, plan: Plan, side_group: SideGroup, clock: Clock) -> None:
        self.enough = True  # every rank has seen what it wanted to
        self.current: Epoch | None = None
        self._plan, self._side_group = plan, side_group
        self.count = self._first_step = self._steps = 0
        self._work = self._work_of_a_pass = self._work_of_nodes = self._idle_work = 0.0
        self._training_input = 0  # the most elements that a model was called with
        self._skipper, self._counters = Skipper(patcher, clock), Counters()
        self._is_due = False  # between the last compared step and the next backward pass
        self._first_passes: dict[object, int] = {}
        self._out_of_step = self._suspect = False
        self._created_at, self._shuffled_for = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        patcher.wrap(DataLoader, "__init__", self._create)
        Count.is_due = staticmethod(self._is_period_due)
        make_validation_due(patcher, lambda: self._is_due)
        if plan.skips_batches:
            shorten_evaluation_loops(patcher)

    def batch_drawn(self, epoch: Epoch) -> None:
        if self._plan.skips_batches:
            self._skipper.shorten_validation(epoch)

    def stepped(self, steps: int) -> None:
        self._steps = steps
        self._is_due = steps == self._plan.steps and self._plan.skips_batches

    def model_called(self, arguments: Any) -> None:
        """Ends a trial whose evaluation is long and could not be shortened. The work depends on the input."""
        size = sum(tensor.numel() for tensor in tensors_in(arguments))
        if torch.is_grad_enabled():
            self._training_input = max(self._training_input, size)
        elif self._steps >= self._plan.steps:
            scale = size / self._training_input if size and self._training_input else 1
            self._idle_work += (self._work_of_nodes + scale * (self._work_of_a_pass - self._work_of_nodes)) / 3
        if self._idle_work > _MOST_WORK:
            journal.wait_to_be_ended("cut_off", "its validation is too long to run here")

    def weigh(self, nodes: list[Any]) -> None:
        if not self._work_of_a_pass:
            shapes = (getattr(each, "shape", ()) for node in nodes for each in getattr(node, "_input_metadata", ()))
            self._work_of_nodes = _WORK_OF_A_NODE * len(nodes)
            self._work_of_a_pass = self._work_of_nodes + _WORK_OF_AN_ELEMENT * sum(map(math.prod, shapes))
        self._work += self._work_of_a_pass if self._steps >= self._plan.steps else 0

    def _is_period_due(self, count: int, period: Any) -> bool:
        """Once, for each period that has not come round yet."""
        if is_due := self._is_due and isinstance(period, int) and period > count:
            journal.tell("fast_forwarded", True)
        return is_due

    def before_backward(self, epoch: Epoch | None, steps: int) -> None:
        previous, self._is_due, self._idle_work = self.current, False, 0.0
        if self._plan.steps - 2 <= steps < self._plan.steps and not self._plan.is_reference:
            self._counters.update()
        # Two loaders that are read side by side make no new epoch.
        if epoch is None or epoch is previous or (previous and not previous.ended and previous.site != epoch.site):
            return
        self.current, self._first_step, loader = epoch, steps, epoch.loader
        self.count += 1
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if previous:
            journal.tell("epoch_ended", True)
        else:
            journal.tell("loader", self._describe(epoch, sampler))
        if isinstance(loader.dataset, IterableDataset) and loader.num_workers:
            journal.tell("left_out", "repeated random numbers in the workers")
        if isinstance(sampler, DistributedSampler) and sampler.shuffle and type(sampler).__iter__ is _PLAIN_ORDER:
            if self._shuffled_for.get(sampler) == (sampler.epoch, sampler.seed):
                journal.tell("same_order", epoch.site)
            self._shuffled_for[sampler] = sampler.epoch, sampler.seed

    def _describe(self, epoch: Epoch, sampler: Any) -> Loader:
        loader = epoch.loader
        created_at, without_sampler = self._created_at.get(loader, (None, False))
        parts = (sampler, loader.batch_sampler, loader.dataset)
        return Loader(
            epoch.length,
            created_at,
            epoch.site,
            ends_the_epoch=bool(epoch.is_plain_loop and epoch.site and epoch.site.code.startswith("for ")),
            without_sampler=without_sampler,
            is_stream=isinstance(loader.dataset, IterableDataset),
            dataset=describe_dataset(loader.dataset),
            # The first is DistributedSampler's name for the number of ranks, and the second is accelerate's.
            is_split=any("num_replicas" in dir(part) or "num_processes" in dir(part) for part in parts),
        )

    def barrier(self, doing: str, steps: int) -> None:
        """The ranks meet before each averaged backward anyway, and settle here how to go on."""
        epoch, is_far_enough = self.current, self._is_far_enough(steps)
        length = _UNKNOWN if epoch is None or epoch.length is None or epoch.is_stream else epoch.length
        is_endless = length == _UNKNOWN and (steps >= MOST_STREAM_STEPS or self._work > 2 * _ONWARD_WORK)
        can_end_it = epoch and epoch.is_plain_loop and self._plan.skips_batches
        has_seen_an_end = epoch is None or self.count > 2 or (self.count > 1 and steps > self._first_step)
        has_seen_an_end |= is_endless and not can_end_it
        site, number = _counted_loop()
        passes = number - self._first_passes.setdefault(site, number) if site else _UNKNOWN
        skip = self._skippable(steps) if is_far_enough else 0
        least_steps = max(0 if self._plan.is_detailed else self._plan.follow_to_step, self._plan.steps + _SHORT_STEPS)
        is_too_long = steps > least_steps and (self._work > _MOST_WORK or steps > _MOST_STEPS)
        wishes = is_far_enough and has_seen_an_end, skip, is_endless, is_too_long
        place = length, self.count or _UNKNOWN, passes
        enough, skips, endless, too_long, *places = self._side_group.barrier(doing, *wishes, *place)
        if any(too_long):
            journal.wait_to_be_ended("cut_off", "the end of its epoch could not be reached")
        if self._side_group.suspended:
            self.enough = False
            # Under Join nothing can be agreed. Round numbers leave loaders of unequal length unequal.
            if epoch and (rounded := (length // _SHORT_STEPS - 1) * _SHORT_STEPS - 2 * self._plan.steps) > 0 and skip:
                self._skipper.skip(epoch, min(skip, rounded))
            return
        if epoch and can_end_it and all(endless) and self.count == 1 and epoch.limit is None:
            epoch.limit = epoch.drawn
            journal.tell("fast_forwarded", True)
            journal.tell("stream_ended_early", True)
        uneven, other_epoch, other_pass = (len(set(numbers) - {_UNKNOWN}) > 1 for numbers in places)
        if other_pass and not self._out_of_step:
            journal.tell("ahead", Stop(self._side_group.rank, f"is in pass {passes + 1:,} of its loop", site))
        self._out_of_step |= other_epoch or other_pass
        # Loaders of unequal length are no sign of trouble once the ranks have begun an epoch together.
        if (suspect := self._out_of_step or (uneven and self.count == 1)) != self._suspect:
            self._suspect = suspect
            journal.tell("out_of_step", suspect)
        self.enough = all(enough) and not self._out_of_step
        if epoch and min(skips) and not other_epoch:
            self._skipper.skip(epoch, min(skips))

    def _is_far_enough(self, steps: int) -> bool:
        """Some faults need many steps or a rare batch, so a small model is followed further."""
        if steps <= self._plan.steps:  # periodic code runs after the compared steps, and two more steps show its effect
            return False
        is_large = self._plan.is_detailed and self._work > _ONWARD_WORK
        return steps >= self._plan.follow_to_step - 1 or is_large or self._side_group.suspended

    def _skippable(self, steps: int) -> int:
        """Whole steps' worth of batches, so that accumulation keeps its rhythm."""
        epoch, taken = self.current, steps - self._first_step
        if not (epoch and epoch.length and taken and self._plan.skips_batches) or epoch.skipped or self.count > 1:
            return 0
        per_step, batches = max(1, (epoch.drawn - 1) // taken), self._skipper.skippable(epoch)
        if batches <= _SHORT_STEPS * per_step and batches * self._work_of_a_pass < _ONWARD_WORK:
            return 0
        return max(0, (batches + LAST_BATCHES) // per_step - LAST_BATCHES) * per_step

    def _create(self, init: Callable[..., None], loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        dataset: Any = args[0] if args else kwargs.get("dataset")
        has_sampler = len(args) > 2 or any(kwargs.get(name) is not None for name in ("sampler", "batch_sampler"))
        site = user_site()
        without_sampler = bool(site) and not has_sampler and not isinstance(dataset, IterableDataset)
        if without_sampler and site == self._plan.changes.split_loader:
            kwargs["sampler"] = DistributedSampler(dataset, shuffle=bool(kwargs.pop("shuffle", False)))
        init(loader, *args, **kwargs)
        self._created_at[loader] = site, without_sampler


def _counted_loop() -> tuple[Frame | None, int]:
    """The user's outermost loop on the stack and its variable's value, if only the end of a `range` can end it."""
    for frame in reversed(list(user_stack())):
        if loop := _loop_around(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lineno):
            line, variable = loop
            value = frame.f_locals.get(variable)
            return (site_at(frame.f_code.co_filename, line), value) if type(value) is int else (None, 0)
    return None, 0


@cache
def _loop_around(filename: str, function_line: int, line: int) -> tuple[int, str] | None:
    """The outermost loop's line and variable, which is empty if the loop is not counted."""
    for node in ast.walk(syntax_tree(filename)):
        if isinstance(node, ast.For | ast.While) and function_line <= node.lineno < line <= (node.end_lineno or 0):
            can_leave = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(node))
            is_counted = isinstance(node, ast.For) and "range(" in ast.unparse(node.iter) and not can_leave
            return node.lineno, ast.unparse(node.target) if isinstance(node, ast.For) and is_counted else ""
    return None
