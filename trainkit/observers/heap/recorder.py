"""Decides when one process is measured. Both kinds of reading thin out as the run goes on, so that
ten times the steps cost only a few more of them."""

import linecache
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainkit.meters.host import TreeSampler
from trainkit.observers.frames import label_of
from trainkit.observers.heap import gauges
from trainkit.observers.heap.census import Walk
from trainkit.observers.heap.graphs import GraphAges
from trainkit.observers.heap.records import Census, SourceFile
from trainkit.observers.heap.standalone import standalone
from trainkit.observers.journal import Journal

_GAUGES_PER_E_FOLD = 40
_FIRST_CENSUSES = {0: 2, 2: 8}  # the step of the next census, after these


class Recorder:
    """`variables` returns the named starting points of a census, beside the globals in `namespace`."""

    def __init__(
        self, journal: Journal, namespace: dict[str, Any], variables: Callable[[], dict[str, Any]], is_main: bool
    ) -> None:
        self.journal = journal
        self.steps = 0
        self.epochs = 0
        self._namespace = namespace
        self._variables = variables
        self._tree = TreeSampler({os.getpid(): "main"}) if is_main else None
        self._graph_ages = GraphAges()
        self._files: set[str] = set()
        self._next_gauge = 0
        self._next_census = _FIRST_CENSUSES[0]
        self._next_epoch_census = 1
        self._last_census = -1

    def step(self, ends_epoch: bool = False) -> None:
        self.steps += 1
        if ends_epoch:
            self.end_epoch()
        elif self.steps >= self._next_census:
            self.census()
        elif self.steps >= self._next_gauge:
            self.gauge()

    def end_epoch(self) -> None:
        self.epochs += 1
        if self.epochs >= self._next_epoch_census:
            self._next_epoch_census = self.epochs + 1 + self.epochs // 4
            self.census(ends_epoch=True)
            self._next_gauge = 0  # whatever an epoch clears is at its lowest after the next step

    def gauge(self) -> None:
        self._next_gauge = self.steps + 1 + self.steps // _GAUGES_PER_E_FOLD
        with suppress(OSError):  # out of descriptors: the job is about to say so itself
            self.journal.write(gauges.read(self.steps))

    def baseline(self) -> None:
        """Memory before the first batch. It lists no holders, which would touch the dataset."""
        with suppress(OSError):
            self.journal.write(self._measure())

    def _measure(self) -> Census:
        gauge = gauges.read(self.steps)
        if self._tree:
            return Census(self.steps, {}, gauge, tree=standalone(self._tree.sample()))
        return Census(self.steps, {}, gauge, private_bytes=gauges.private_bytes())

    def census(self, ends_epoch: bool = False) -> None:
        if self.steps == self._last_census and not ends_epoch:
            return
        self._last_census = self.steps
        self._next_census = _FIRST_CENSUSES.get(self.steps, 2 * self.steps if self.steps < 64 else 3 * self.steps // 2)
        with suppress(OSError):
            census = self._measure()
            walk = Walk(self.steps, self._graph_ages)
            holders = walk.holders(self._namespace, self._variables())
            self.journal.write(replace(census, holders=holders, ends_epoch=ends_epoch, numbers=walk.numbers))
            self.send_sources(walk.files)

    def send_sources(self, files: set[str]) -> None:
        for file in files - self._files:
            self._files.add(file)
            self.journal.write(SourceFile(label_of(file), "".join(linecache.getlines(file))))
