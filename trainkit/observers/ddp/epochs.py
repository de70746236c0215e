"""Follows a script's training epochs, and decides with the other ranks when enough of them has been seen.

Ranks that fall out of step hang only where an epoch or the whole training ends, so a trial goes on until there.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.observers import journal
from trainkit.observers.clock import Epoch
from trainkit.observers.ddp.meetings import Meetings
from trainkit.observers.ddp.records import Loader, Plan
from trainkit.observers.ddp.sites import user_frame, user_site
from trainkit.observers.patches import Patcher

MOST_LATER_STEPS = 200  # for a stream, whose end cannot be known
_SHORT_STEPS = 32  # so many are run, and not skipped
_LAST_STEPS = 3
_LONGEST_SKIP = 10**6  # batches, since the sampler still has to give their indices
_UNKNOWN = -1


class Epochs:
    def __init__(self, patcher: Patcher, plan: Plan, meetings: Meetings) -> None:
        self.enough = True  # every rank has seen what it wanted to
        self.fast_forwarded = False
        self.current: Epoch | None = None
        self._plan, self._meetings = plan, meetings
        self._count = self._first_step = 0
        self._out_of_step = self._suspect = self._skipped_this_one = False
        self._created_at, self._shuffled_for = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._plain_loops = WeakIdKeyDictionary()
        patcher.wrap(DataLoader, "__init__", self._create)

    def began(self, epoch: Epoch) -> None:
        frame = user_frame()
        in_generator = frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR
        self._plain_loops[epoch] = bool(epoch.site and epoch.site.code.startswith("for ") and not in_generator)

    def before_backward(self, epoch: Epoch | None, steps: int) -> None:
        if epoch is not None and epoch is not self.current:
            self._train_on(epoch, steps)

    def meet(self, doing: str, steps: int) -> None:
        """The ranks meet before each averaged backward anyway, and settle here how to go on."""
        epoch = self.current
        has_enough = epoch is None or self._count > 1 or steps >= self._plan.steps + MOST_LATER_STEPS
        length = _UNKNOWN if epoch is None or epoch.length is None else epoch.length
        count = self._count or _UNKNOWN
        enough, lengths, counts, skips = self._meetings.meet(doing, has_enough, length, count, self._skippable(steps))
        if self._meetings.suspended:
            self.enough = False
            return
        uneven, apart = (len(set(numbers) - {_UNKNOWN}) > 1 for numbers in (lengths, counts))
        self._out_of_step |= apart
        # Loaders of unequal length are no sign of trouble once the ranks have begun an epoch together.
        if (suspect := self._out_of_step or (uneven and self._count == 1)) != self._suspect:
            self._suspect = suspect
            journal.tell("out_of_step", suspect)
        self.enough = all(enough) and not self._out_of_step
        if epoch and min(skips) and not uneven and not apart:
            epoch.skip, self._skipped_this_one, self.fast_forwarded = min(skips), True, True
            journal.tell("fast_forwarded", True)

    def _skippable(self, steps: int) -> int:
        """Whole steps' worth of batches, so that accumulation keeps its rhythm."""
        epoch, taken = self.current, steps - self._first_step
        if not (epoch and epoch.length and taken and self._plan.fast_forward) or steps < self._plan.steps:
            return 0
        per_step, left = max(1, epoch.drawn // taken), epoch.length - epoch.drawn
        if self._skipped_this_one or not _SHORT_STEPS * per_step < left < _LONGEST_SKIP:
            return 0
        return (left // per_step - _LAST_STEPS) * per_step

    def _train_on(self, epoch: Epoch, steps: int) -> None:
        previous, loader = self.current, epoch.loader
        # Two loaders that are read side by side, or one that is opened for each batch, make no new epoch.
        if previous and not previous.ended and previous.site != epoch.site:
            return
        self.current, self._first_step, self._skipped_this_one = epoch, steps, False
        self._count += 1
        if previous:
            journal.tell("epoch_ended", True)
        else:
            journal.tell(
                "loader", Loader(epoch.length, self._created_at.get(loader), epoch.site, self._plain_loops[epoch])
            )
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, DistributedSampler) and sampler.shuffle and type(sampler).__iter__ is _PLAIN_ORDER:
            if self._shuffled_for.get(sampler) == (sampler.epoch, sampler.seed):
                journal.tell("same_order", epoch.site)
            self._shuffled_for[sampler] = sampler.epoch, sampler.seed

    def _create(self, init: Callable[..., None], loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        init(loader, *args, **kwargs)
        self._created_at[loader] = user_site()


_PLAIN_ORDER = DistributedSampler.__iter__
