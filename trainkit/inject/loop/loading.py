"""The loop around `make_loader` and `step`: every batch of every epoch."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from trainkit.errors import BadInput, require_callable, require_count
from trainkit.inject import inside, journal
from trainkit.inject.clock import AnyLoader
from trainkit.inject.loop.options import LoadingOptions


def run_epochs(job: Mapping[str, Any], options: LoadingOptions) -> None:
    """It runs until the trial is ended. Its variables are those of `__main__`, where a script would have them."""
    make_loader, step = job["make_loader"], job.get("step")
    if step is not None:
        require_callable("step", step)
    if job.get("EPOCHS") is not None:
        inside.link.epochs = require_count("EPOCHS", job["EPOCHS"])
    variables = vars(sys.modules["__main__"])
    variables.update(make_loader=make_loader, step=step, loader=_new_loader(make_loader))
    passes = AnyLoader(_Passes(variables))
    for epoch in count():
        if epoch and isinstance(variables["loader"], Iterator) and callable(make_loader):  # spent, unlike a DataLoader
            variables["loader"] = _new_loader(make_loader)
        batches = 0
        for batch in passes:
            batches += 1
            if step is not None:
                step(batch)
        if not (batches or epoch):
            raise BadInput(
                "The loader yielded no batches. Check that the dataset has samples, and that `drop_last` does not "
                "drop its only batch."
            )
        if not batches:
            return journal.note("After its first epoch the loader yielded nothing more.")
        if options.after_epoch:
            exec(options.after_epoch, {**getattr(step, "__globals__", {}), **job, **variables})


@dataclass
class _Passes:
    """Keeps the running iterator in a variable, so that what it holds can be found and named."""

    variables: dict[str, Any]

    def __len__(self) -> int:
        return len(self.variables["loader"])

    def __iter__(self) -> Iterator[Any]:
        self.variables["iter(loader)"] = iter(self.variables["loader"])
        yield from self.variables["iter(loader)"]
        del self.variables["iter(loader)"]


def _new_loader(given: Any) -> Any:
    loader = given() if callable(given) else given
    if not isinstance(loader, str | bytes):
        if hasattr(loader, "__iter__"):
            return loader
        if hasattr(loader, "__getitem__") and hasattr(loader, "__len__"):
            return DataLoader(loader, batch_size=None, collate_fn=lambda sample: sample)
    raise BadInput(f"make_loader must return a DataLoader, a dataset or an iterable, not {type(loader).__name__}")
