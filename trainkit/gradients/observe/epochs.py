"""Follows a script's training epochs, and decides with the other ranks when enough of them has been seen.

Ranks that fall out of step hang only where an epoch or the whole training ends, so a trial goes on until there.
"""

import inspect
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.gradients.observe.side_group import SideGroup, counted_loop, statement_at
from trainkit.gradients.records import Loader, Plan, Stop
from trainkit.inject import journal
from trainkit.inject.clock import Epoch
from trainkit.inject.frames import stack, user_site, user_stack
from trainkit.inject.patches import Patcher

MOST_STREAM_STEPS = 200  # a stream's end cannot be known
_ONWARD_SECONDS = 3.0
_SHORT_STEPS = 32  # so many are run, and not skipped
_LAST_STEPS = 3
_LONGEST_SKIP = 10**6  # batches, since the sampler still has to give their indices
_UNKNOWN = -1
_PLAIN_ORDER = DistributedSampler.__iter__


class Epochs:
    def __init__(self, patcher: Patcher, plan: Plan, side_group: SideGroup) -> None:
        self.enough = True  # every rank has seen what it wanted to
        self.current: Epoch | None = None
        self._plan, self._side_group = plan, side_group
        self._count = self._first_step = self._skipped = 0
        self._compared_at: float | None = None
        self._first_passes: dict[object, int] = {}
        self._out_of_step = self._suspect = False
        self._created_at, self._shuffled_for, self._plain_loops = (WeakIdKeyDictionary() for _ in range(3))
        self._without_sampler = WeakIdKeyDictionary()
        patcher.wrap(DataLoader, "__init__", self._create)
        patcher.wrap(DataLoader, "__len__", self._length)

    def began(self, epoch: Epoch) -> None:
        frame = next(user_stack(), None)
        in_generator = frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR
        self._plain_loops[epoch] = bool(epoch.site and epoch.site.code.startswith("for ") and not in_generator)

    def before_backward(self, epoch: Epoch | None, steps: int) -> None:
        previous = self.current
        # Two loaders that are read side by side make no new epoch.
        if epoch is None or epoch is previous or (previous and not previous.ended and previous.site != epoch.site):
            return
        self.current, self._first_step, self._skipped, loader = epoch, steps, 0, epoch.loader
        self._count += 1
        if previous:
            journal.tell("epoch_ended", True)
        else:
            is_plain, statement = self._plain_loops[epoch], self._without_sampler.get(loader, "")
            journal.tell("loader", Loader(epoch.length, self._created_at.get(loader), epoch.site, is_plain, statement))
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, DistributedSampler) and sampler.shuffle and type(sampler).__iter__ is _PLAIN_ORDER:
            if self._shuffled_for.get(sampler) == (sampler.epoch, sampler.seed):
                journal.tell("same_order", epoch.site)
            self._shuffled_for[sampler] = sampler.epoch, sampler.seed

    def barrier(self, doing: str, steps: int) -> None:
        """The ranks meet before each averaged backward anyway, and settle here how to go on."""
        epoch, is_far_enough = self.current, self._is_far_enough(steps)
        length = _UNKNOWN if epoch is None or epoch.length is None else epoch.length
        has_seen_an_end = epoch is None or self._count > 1 or (length == _UNKNOWN and steps >= MOST_STREAM_STEPS)
        site, number = counted_loop()
        passes = number - self._first_passes.setdefault(site, number) if site else _UNKNOWN
        skip = self._skippable(steps) if is_far_enough else 0
        enough, skips, *places = self._side_group.barrier(
            doing, is_far_enough and has_seen_an_end, skip, length, self._count or _UNKNOWN, passes
        )
        if self._side_group.suspended:
            self.enough = False
            # Under Join nothing can be agreed. Round numbers leave loaders of unequal length unequal.
            if epoch and (rounded := (length // _SHORT_STEPS - 1) * _SHORT_STEPS - 2 * self._plan.steps) > 0 and skip:
                self._skip(epoch, min(skip, rounded))
            return
        uneven, other_epoch, other_pass = (len(set(numbers) - {_UNKNOWN}) > 1 for numbers in places)
        if other_pass and not self._out_of_step:
            journal.tell("ahead", Stop(self._side_group.rank, f"is in pass {passes + 1:,} of its loop", site))
        self._out_of_step |= other_epoch or other_pass
        # Loaders of unequal length are no sign of trouble once the ranks have begun an epoch together.
        if (suspect := self._out_of_step or (uneven and self._count == 1)) != self._suspect:
            self._suspect = suspect
            journal.tell("out_of_step", suspect)
        self.enough = all(enough) and not self._out_of_step
        if epoch and min(skips) and not uneven and not other_epoch:
            self._skip(epoch, min(skips))

    def _is_far_enough(self, steps: int) -> bool:
        """Logs and evaluations come every ten or hundred steps, so a fast script is followed that far."""
        if steps < self._plan.steps - 1 or self._side_group.suspended:
            return steps >= self._plan.steps
        self._compared_at = self._compared_at or time.monotonic()
        is_slow = self._plan.is_detailed and time.monotonic() - self._compared_at > _ONWARD_SECONDS
        return steps >= self._plan.onward.steps - 1 or is_slow

    def _skippable(self, steps: int) -> int:
        """Whole steps' worth of batches, so that accumulation keeps its rhythm."""
        epoch, taken = self.current, steps - self._first_step
        if not (epoch and epoch.length and taken and self._plan.onward.skips_batches) or steps < self._plan.steps:
            return 0
        per_step, left = max(1, (epoch.drawn - 1) // taken), epoch.length - epoch.drawn
        if self._skipped or not _SHORT_STEPS * per_step < left < _LONGEST_SKIP:
            return 0
        return (left // per_step - _LAST_STEPS) * per_step

    def _skip(self, epoch: Epoch, batches: int) -> None:
        epoch.skip = self._skipped = batches
        journal.tell("fast_forwarded", True)
        # Lightning validates at a batch number that it has worked out beforehand.
        for frame in stack():
            if frame.f_code.co_name == "_run_stage" and frame.f_locals["self"].val_check_batch == epoch.length:
                frame.f_locals["self"].val_check_batch -= batches

    def _length(self, length: Callable[..., int], loader: DataLoader[Any]) -> int:
        """For a loop that asks whether this batch is the last."""
        is_running = self.current and self.current.loader is loader and not self.current.ended
        return length(loader) - (self._skipped if is_running else 0)

    def _create(self, init: Callable[..., None], loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        site, caller = user_site(), next(user_stack(), None)
        dataset: Any = args[0] if args else kwargs.get("dataset")
        has_sampler = len(args) > 2 or any(kwargs.get(name) is not None for name in ("sampler", "batch_sampler"))
        if caller and not has_sampler and not isinstance(dataset, IterableDataset):
            self._without_sampler[loader] = statement_at(caller.f_code.co_filename, caller.f_lineno)
            if site == self._plan.changes.split_loader:
                kwargs["sampler"] = DistributedSampler(dataset, shuffle=bool(kwargs.pop("shuffle", False)))
        init(loader, *args, **kwargs)
        self._created_at[loader] = site
