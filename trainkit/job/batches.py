"""The batches of a job that was given as functions."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainkit.errors import BadInput
from trainkit.job.seeds import seed_everything
from trainkit.observers.containers import map_tensors


def batch_maker(given: Any, opened: Callable[[Any], None] = lambda _: None) -> Callable[[], Any]:
    """A function that returns the next batch, from one batch, a loader, an iterator, or a function that gives any.

    It returns None once the batches have run out. `opened` is called with the loader or iterator, if there is one.
    """
    stream: Iterator[Any] | None = None
    has_given = False

    def open_stream(source: Any) -> None:
        nonlocal stream
        seed_everything("loader")
        opened(source)
        stream = iter(source)

    def draw() -> Any:
        if stream is None:
            batch = given() if callable(given) else given
            if not isinstance(batch, DataLoader | Iterator):
                return batch
            open_stream(batch)
        assert stream is not None
        return next(stream)

    def draw_or_none() -> Any:
        nonlocal has_given
        try:
            batch = draw()
        except StopIteration:
            if has_given:
                return None
            raise BadInput("make_batch has no batch to give: its iterator is empty") from None
        except IndexError:
            if has_given and stream is None:  # as from `batches.pop()`; in a loader it is the dataset's own error
                return None
            raise
        if batch is None:
            raise BadInput("make_batch returned None. It must return one batch.")
        has_given = True
        return batch

    if isinstance(given, DataLoader | Iterator):
        open_stream(given)
    return draw_or_none


def own_copy(batch: Any, device: torch.device) -> Any:
    """The step may change its batch in place, and the same one may be served again."""
    return map_tensors(batch, lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad))
