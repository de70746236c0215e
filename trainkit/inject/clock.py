"""Where the job's own loop is, by its loaders, its backward passes and its optimizers."""

import inspect
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.inject.frames import Frame, site_of, user_stack
from trainkit.inject.patches import Patcher

_GENERATOR = torch.Generator()
_MOST_INDICES = 20_000_000  # the sampler still has to give the indices of the batches that are skipped


class AnyLoader(DataLoader[Any]):
    """Gives the batches of any iterable, unchanged. The built-in script draws from it, so that a `Clock` sees them."""

    def __init__(self, batches: Iterable[Any]) -> None:
        # The batches take the place of indices. With its own generator, it leaves the job's random numbers alone.
        super().__init__(_Identity(), None, sampler=batches, collate_fn=_Identity().__getitem__, generator=_GENERATOR)  # type: ignore[arg-type]


class _Identity:
    def __getitem__(self, batch: Any) -> Any:
        return batch


@dataclass(eq=False)
class Epoch:
    """One pass over a DataLoader."""

    loader: DataLoader[Any]
    site: Frame | None
    length: int | None  # in batches
    dataset_id: int
    is_plain_loop: bool  # a `for` statement or a library runs through it, and so expects it to end
    drawn: int = 0
    trains: bool = False  # a backward pass has followed one of its batches
    ended: bool = False
    limit: int | None = None  # set it to end the pass early, after this many batches
    skip: int = 0  # set it to leave out that many of the next batches, which are then never loaded
    skipped: int = 0  # in all
    is_stream: bool = field(init=False)  # its end cannot be reached by skipping

    def __post_init__(self) -> None:
        batch_size = getattr(self.loader.batch_sampler, "batch_size", None) or 1
        # Some scripts make an endless loader from a very long sampler.
        self.is_stream = self.length is None or self.length * batch_size > _MOST_INDICES


class Listener:
    """What a `Clock` reports. Override what is needed."""

    def epoch_began(self, epoch: Epoch) -> None: ...

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None: ...

    def epoch_ended(self, epoch: Epoch) -> None: ...

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        """Around the job's own backward passes, and not those of a reentrant checkpoint inside them."""
        run()

    def gradients_ready(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer is about to use them. With a closure, that is once the closure has run."""

    def stepped(self, optimizer: torch.optim.Optimizer) -> None: ...


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def on_optimizer(patcher: Patcher, seen: Callable[[Any], None]) -> None:
    """Reports each new optimizer, and each unpickled one, such as an earlier cell's. `load_state_dict` does too."""

    def report(set_up: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        set_up(optimizer, *args, **kwargs)
        seen(optimizer)

    for name in ("__init__", "__setstate__"):
        patcher.wrap(torch.optim.Optimizer, name, report)


class Clock:
    def __init__(self, patcher: Patcher, listener: Listener, sees_steps: bool = True) -> None:
        """Without `sees_steps` it patches only loaders, which compiled code never meets."""
        self.sees_steps = sees_steps
        self.steps = self.backwards = 0
        self.in_backward = False
        self.has_optimizer = False
        self.epoch: Epoch | None = None  # the one that gave the latest batch
        self.training_epoch: Epoch | None = None
        self._listener = listener
        self._stepping: torch.optim.Optimizer | None = None
        self._drawing = threading.local()
        patcher.wrap(DataLoader, "__iter__", self._iterate)
        patcher.wrap(_BaseDataLoaderIter, "__next__", self._draw)
        if sees_steps:
            patcher.wrap(torch.autograd, "backward", self._backward)
            on_optimizer(patcher, self._optimizer_seen)
            patcher.enter(register_optimizer_step_pre_hook(self._before_step))
            patcher.enter(register_optimizer_step_post_hook(self._after_step))

    def _iterate(self, iterate: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        iterator = iterate(loader)
        if not torch.utils.data.get_worker_info() and not getattr(self._drawing, "now", False):
            caller = next(user_stack(), None)
            site = site_of(caller) if caller else None
            is_plain = not (caller and site and _is_drawn_by_hand(caller, site))
            iterator.trainkit_epoch = epoch = Epoch(loader, site, _length(loader), id(loader.dataset), is_plain)
            self._listener.epoch_began(epoch)
        return iterator

    def _draw(self, draw: Callable[..., Any], iterator: Any) -> Any:
        epoch: Epoch | None = getattr(iterator, "trainkit_epoch", None)
        if epoch is None:
            return draw(iterator)
        self._drawing.now = True
        try:
            if epoch.limit is not None and epoch.drawn >= epoch.limit:
                raise StopIteration
            leave_out(iterator, epoch.skip)
            epoch.skip = 0
            batch = draw(iterator)
        except StopIteration:
            if not epoch.ended:
                epoch.ended = True
                self._listener.epoch_ended(epoch)
            raise
        finally:
            self._drawing.now = False
        epoch.drawn += 1
        self.epoch = epoch
        self._listener.batch_drawn(epoch, batch)
        return batch

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self.in_backward:
            return backward(tensors, *args, **kwargs)
        if self.epoch:
            self.epoch.trains, self.training_epoch = True, self.epoch
        roots = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        self.in_backward, self.backwards = True, self.backwards + 1
        try:
            self._listener.backward(lambda: backward(tensors, *args, **kwargs), roots)
        finally:
            self.in_backward = False

    def _optimizer_seen(self, _: Any) -> None:
        self.has_optimizer = True

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stepping not in (None, optimizer):  # one optimizer wraps another
            return None
        self._stepping = optimizer
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._listener.gradients_ready(optimizer)
        calls = 0

        def observed() -> Any:
            nonlocal calls
            loss, calls = closure(), calls + 1
            if calls == 1:
                self._listener.gradients_ready(optimizer)
            return loss

        return ((args[0], observed, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": observed})

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if id(optimizer) == id(self._stepping):
            self._stepping = None
            self.steps += 1
            self._listener.stepped(optimizer)


def leave_out(iterator: Any, batches: int) -> None:
    """Take the indices of the next batches from a DataLoader's iterator, without loading their samples."""
    for _ in range(batches):
        next(iterator._sampler_iter, None)


def _is_drawn_by_hand(caller: FrameType, site: Frame) -> bool:
    """Whether the script takes the batches with `next`, from the loader or from a generator of its own."""
    return bool(caller.f_code.co_flags & inspect.CO_GENERATOR or re.search(r"\b(iter|next)\(", site.code))


def _length(loader: DataLoader[Any]) -> int | None:
    """A stream's `__len__` is only a claim."""
    try:
        return None if isinstance(loader.dataset, IterableDataset) else len(loader._index_sampler)
    except (TypeError, NotImplementedError):
        return None
