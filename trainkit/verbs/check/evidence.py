"""Everything that a diagnosis may look at, and the questions that several causes ask of it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from trainkit.observers.ddp.records import Region, Settings, Trace
from trainkit.observers.frames import Crash, Frame
from trainkit.report import Location
from trainkit.units import plural
from trainkit.verbs.check.comparison import Comparison
from trainkit.verbs.check.trial import Trial

MOST_LOCATIONS = 6


@dataclass
class Evidence:
    """`reference` and `comparison` are None for a trace on fake tensors, from which faults are predicted."""

    trial: Trial
    reference: Trial | None = None
    comparison: Comparison | None = None
    right_without_checkpoints: bool | None = None  # tried only when the ranks agree on wrong gradients

    @property
    def predicted(self) -> bool:
        return self.reference is None

    @property
    def settings(self) -> Settings:
        return self.trial.setup.settings if self.trial.setup else Settings()

    @property
    def trainable(self) -> list[str]:
        return self.trial.setup.trainable if self.trial.setup else []

    @property
    def crash(self) -> Crash | None:
        return self.trial.failure[1] if self.trial.failure else None

    def says(self, pattern: str) -> bool:
        return bool(self.crash and re.search(pattern, self.crash.message))

    @property
    def step(self) -> int:
        """The step that went wrong."""
        if self.trial.failure:
            return max(len(self.trial.logs[self.trial.failure[0]].steps) - 1, 0)
        if self.comparison and self.comparison.first_bad_step is not None:
            return self.comparison.first_bad_step
        if self.predicted:
            return next((index for index, step in enumerate(self.trial.logs[0].steps) if self._uneven(step.trace)), 0)
        return 0 if self.trial.complete else self.trial.steps_done

    def _uneven(self, trace: Trace) -> bool:
        counts = firing_counts(trace)
        least = 0 if self.settings.find_unused_parameters else 1
        return any(not least <= counts[name] <= 1 for name in self.trainable)

    @cached_property
    def traces(self) -> list[Trace]:
        """That step on each rank, beginning with the one that raised."""
        first = self.trial.failure[0] if self.trial.failure else 0
        logs = [self.trial.logs[first], *self.trial.logs[:first], *self.trial.logs[first + 1 :]]
        return [log.steps[self.step].trace for log in logs if len(log.steps) > self.step] or [Trace()]

    @property
    def trace(self) -> Trace:
        return self.traces[0]

    def lost_gradients(self, trace: Trace) -> list[str]:
        """Parameters whose hook never fired in `trace`, though plain autograd reaches them in that step."""
        ranks = [rank for rank, log in enumerate(self.trial.logs) if any(step.trace is trace for step in log.steps)]
        if not ranks or not self.reference_got_further:
            return []
        wanted, fired = self.reference_usage[self.step][ranks[0]], firing_counts(trace)
        return [name for name in self.trainable if name in wanted and name not in fired]

    @property
    def reference_got_further(self) -> bool:
        return self.reference is not None and self.reference.steps_done > self.step

    @cached_property
    def reference_usage(self) -> list[list[set[str]]]:
        """For each step and rank, the parameters that plain autograd gives a gradient."""
        if self.reference is None:
            return []
        steps = range(self.reference.steps_done)
        return [[set(log.steps[step].gradients or ()) for log in self.reference.logs] for step in steps]

    @cached_property
    def sometimes_used(self) -> list[str]:
        """Parameters that get a gradient on some steps or ranks and not on others."""
        usage = [used for step in self.reference_usage for used in step]
        return [name for name in self.trainable if len({name in used for used in usage}) > 1]

    @property
    def usage_changes(self) -> bool:
        """Whether some rank uses other parameters than it did in the first step."""
        return any(step != self.reference_usage[0] for step in self.reference_usage)

    def consequence(self) -> str:
        """How the fault showed itself, as a sentence."""
        if self.predicted:
            return "This is predicted from a trace on fake tensors."
        if self.trial.failure:
            return f"PyTorch raises in step {self.step + 1}."
        comparison, when = self.comparison, f"Nothing raises, but from step {self.step + 1}"
        if comparison and comparison.drifting:
            return f"{when} the ranks hold different gradients for {counted(comparison.drifting)}, and drift apart."
        if comparison and comparison.missing:
            return f"{when} no gradient reaches {counted(comparison.missing)}, and the ranks agree on that."
        if comparison and comparison.wrong:
            error = format_error(max(comparison.wrong.values()))
            return f"{when} the gradients of {counted(comparison.wrong)} are off by up to {error} on every rank."
        return "Nothing raises."


def firing_counts(trace: Trace) -> Counter[str]:
    return Counter(firing.parameter for firing in trace.firings)


def counted(names: Iterable[str]) -> str:
    return plural(len(list(names)), "parameter")


def named(names: list[str]) -> str:
    """`a`, or `a` and 3 more."""
    return f"`{names[0]}`" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def format_error(error: float) -> str:
    return f"{error:.0%}" if error >= 0.1 else f"{error:.1%}" if error >= 0.001 else f"{error:.0e}"


def locate(notes: Iterable[tuple[Frame | None, str]]) -> list[Location]:
    """One location for each line and note, with repeats counted."""
    counts = Counter((site, note) for site, note in notes if site)
    return [
        Location(site.file, site.line, site.code, note + (f", {count} times" if count > 1 else ""))
        for (site, note), count in counts.most_common(MOST_LOCATIONS)
    ]


def describe(region: Region) -> str:
    what = f"`{region.function}`" if region.kind == "function" else f"{region.kind} checkpoint"
    return f"{what} in `{region.module}`" if region.module else what


def locate_regions(regions: Iterable[Region]) -> list[Location]:
    return locate((region.site, describe(region)) for region in regions)


def locate_uses(trace: Trace, names: list[str]) -> list[Location]:
    """Each line that uses the first of `names`, or opens a checkpoint that does."""
    module = names[0].rpartition(".")[0] or names[0]
    uses = [use for use in trace.uses if use.parameter == names[0]]
    regions = [region for region in trace.regions.values() if names[0] in region.parameters and not region.in_backward]
    with_inner_backward = [region for region in regions if region.kind != "non-reentrant"]
    notes = [(region.site, describe(region)) for region in with_inner_backward or regions]
    for use in uses:
        if use.region not in trace.regions:
            where = " outside DDP's forward" if use.forward is None else ""
            if use.forward is not None and len(trace.forwards) > 1:
                where = f" in forward {use.forward + 1} of {len(trace.forwards)}"
            notes.append((use.site, f"uses `{module}`{where}"))
    return locate(notes)
