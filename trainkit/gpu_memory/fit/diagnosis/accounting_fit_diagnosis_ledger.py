"""What one trace's memory is for, at its peak."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from trainkit.exhibits import Basis
from trainkit.gpu_memory.fit.diagnosis.accounting import Moment, Usage, kinds, moment, phase_at, replay
from trainkit.gpu_memory.fit.records import Settings
from trainkit.gpu_memory.segments import bytes_in
from trainkit.inject.frames import Frame
from trainkit.inject.tracing.records import Kind, Trace

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")  # the 3 of layers.3.mlp, and not that of conv3.weight


@dataclass
class Breakdown:
    """A job that does not fit is shown as it would run on a card that is large enough."""

    trace: Trace
    settings: Settings
    basis: Basis
    context_is_measured: bool = False

    @cached_property
    def on_card(self) -> Usage:
        return replay(self.trace, self.settings)

    @cached_property
    def _shown_settings(self) -> Settings:
        return replace(self.settings, capacity=None) if self.on_card.failure else self.settings

    @cached_property
    def shown(self) -> Usage:
        return replay(self.trace, self._shown_settings) if self.on_card.failure else self.on_card

    @cached_property
    def kinds(self) -> list[Kind]:
        return kinds(self.trace)

    @cached_property
    def peak(self) -> Moment:
        return moment(self.trace, self._shown_settings, self.shown.fullest, self.kinds)

    @cached_property
    def ledger(self) -> dict[str, int]:
        """Taken when most is allocated. It adds up to the most that nvidia-smi would show."""
        lines = dict.fromkeys(get_args(Kind), 0)
        for index, size in self.peak.blocks.items():
            lines[self.kinds[index]] += size
        lines |= {
            "cached": bytes_in(self.peak.segments, "cached"),
            "stranded": bytes_in(self.peak.segments, "stranded"),
        }
        if further := self.shown.peak_reserved - self.shown.reserved[self.peak.event]:
            lines["further cache"] = further
        return lines | {"context": self.settings.context}

    @cached_property
    def busiest(self) -> Moment:
        """When most is allocated during a forward or backward pass, which is when modules and lines hold memory."""
        events = (event for phase, span in self.trace.spans() if phase.stage != "optimizer" for event in span)
        event = max(events, key=lambda event: (self.shown.allocated[event], event))
        return self.peak if event == self.peak.event else moment(self.trace, self._shown_settings, event, self.kinds)

    def when(self, event: int) -> str:
        phase = phase_at(self.trace, event)
        if phase.stage == "set-up":
            return "while the model moves to the card"
        if phase.stage == "validation":
            return "during validation"
        return (
            f"in step {phase.step + 1}'s {'optimizer update' if phase.stage == 'optimizer' else phase.stage + ' pass'}"
        )

    def by_module(self) -> list[tuple[str, int, int]]:
        """(path, what its passes hold, what its weights hold), with numbered siblings added together."""
        passing: Counter[str] = Counter()
        lasting: Counter[str] = Counter()
        for index, size in self.busiest.blocks.items():
            if (module := self.trace.allocations[index].module) is not None:
                path = _LAYER_NUMBER.sub("*", module)
                (passing if self.kinds[index] in ("activations", "temporaries") else lasting)[path] += size
        return [(path, passing[path], lasting[path]) for path, _ in (passing + lasting).most_common()]

    def by_line(self) -> list[tuple[Frame, int, int]]:
        """(line, bytes, tensors)"""
        sizes: dict[Frame, list[int]] = defaultdict(list)
        for index, size in self.busiest.blocks.items():
            if site := self.trace.allocations[index].site:
                sizes[replace(site, function="")].append(size)
        return sorted(((site, sum(held), len(held)) for site, held in sizes.items()), key=lambda row: -row[1])
