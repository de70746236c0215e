"""Lets a rank spawn DataLoader workers that use a cell's classes, which they cannot import."""

import sys
from collections import ChainMap
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from typing import Any

from trainkit.inject.frames import SOURCE_MODULE
from trainkit.run.shipping import Shipper, publish_in_main
from trainkit.run.source import PLAIN_DUMP, Source


class _WorkerShipper(Shipper):
    # torch's reducers for shared memory, and multiprocessing's for queues, must still apply.
    dispatch_table = ChainMap(reduction.ForkingPickler._extra_reducers, Shipper.dispatch_table)  # type: ignore[attr-defined]


class _Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduced = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def install() -> None:
    reduction.dump = _dump


def _dump(obj: Any, file: Any, protocol: int | None = None) -> None:
    if not isinstance(obj, BaseProcess):
        return PLAIN_DUMP(obj, file, protocol)
    # A source is run again before anything else is loaded, as spawn does with a script.
    source = getattr(sys.modules.get(SOURCE_MODULE), "__source__", None)
    shipper = _WorkerShipper(file, protocol)
    shipper.dump(_Call(_arrive, source and _Call(Source.load, source), obj, shipper.definitions))


def _arrive(_source_globals: object, process: BaseProcess, definitions: list[Any]) -> BaseProcess:
    publish_in_main(definitions)
    install()
    return process
