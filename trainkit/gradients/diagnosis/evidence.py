"""Everything that a diagnosis may look at, and the questions that several causes ask of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from trainkit.gradients.diagnosis.comparison import Comparison
from trainkit.gradients.records import DdpFlags, Region, Round
from trainkit.gradients.trial import Trial
from trainkit.inject.frames import Frame
from trainkit.inject.loop.options import ChosenModel
from trainkit.report import Fix, Location
from trainkit.units import plural

MOST_LOCATIONS = 6
# "Expected to have finished reduction in the prior iteration", which Lightning replaces with words of its own
UNFINISHED_REDUCTION = "finished reduction|LightningModule has parameters that were not used"


@dataclass
class Evidence:
    trial: Trial
    reference: Trial | None = None
    comparison: Comparison | None = None
    right_without_checkpoints: bool | None = None  # tried only when the ranks agree on wrong gradients
    exact: Trial | None = None  # the reference again, with gradients sent back through its collectives
    same_buffers: Trial | None = None  # the reference again, with rank 0's buffers on every rank
    equal_start: Trial | None = None  # and with those only at the start
    origin: tuple[Frame | None, str] | None = None  # of the first value that is not finite
    chosen: ChosenModel | None = None  # if the model's input was made up

    @property
    def predicted(self) -> bool:
        """Whether the trial is a trace on fake tensors."""
        return self.trial.plan.on_shapes

    @property
    def flags(self) -> DdpFlags:
        return self.trace.flags or (self.trial.setup.flags if self.trial.setup else DdpFlags())

    @property
    def trainable(self) -> list[str]:
        return self.trial.setup.trainable if self.trial.setup else []

    @property
    def trials(self) -> list[Trial]:
        """The job as written, and the reference if there is one."""
        return [self.trial, self.reference] if self.reference else [self.trial]

    @property
    def step(self) -> int:
        """The step that went wrong."""
        if self.trial.failure:
            return sum(step.gradients is not None for step in self.trial.logs[self.trial.failure[0]].steps)
        if self.comparison and self.comparison.first_bad_step is not None:
            return self.comparison.first_bad_step
        if self.predicted:
            return next((index for index, step in enumerate(self.trial.logs[0].steps) if self._uneven(step.trace)), 0)
        return 0 if self.trial.complete else self.trial.steps_done

    def _uneven(self, trace: Round) -> bool:
        counts = trace.hook_call_counts()
        least = 0 if trace.flags and trace.flags.find_unused_parameters else 1
        return any(not least <= counts[name] <= 1 for name in self.trainable)

    @cached_property
    def traces(self) -> list[Round]:
        """That step on each rank, beginning with the one that raised."""
        waits = (rank for rank, log in enumerate(self.trial.logs) if log.steps and log.steps[-1].trace.unfinished)
        first = self.trial.failure[0] if self.trial.failure else next(waits, 0)
        logs = [self.trial.logs[first], *self.trial.logs[:first], *self.trial.logs[first + 1 :]]
        return [log.steps[self.step].trace for log in logs if len(log.steps) > self.step] or [Round()]

    @property
    def trace(self) -> Round:
        return self.traces[0]

    @property
    def waits_for_a_gradient(self) -> bool:
        """DDP says so at its next chance, unless the ranks hang before they get there."""
        said = self.trial.says(f"{UNFINISHED_REDUCTION}|undefined, but still allreduced")
        hangs = bool(self.trial.stalled or self.trial.mismatch)
        return said or (hangs and self.trace.unfinished)

    def lost_gradients(self, trace: Round) -> list[str]:
        """Parameters whose hook never fired in `trace`, though plain autograd reaches them in that round."""
        if not self.reference or not self.reference_got_further:
            return []
        for log, plain in zip(self.trial.logs, self.reference.logs, strict=False):
            for step in log.steps[self.step : self.step + 1]:
                if step.trace is trace:
                    rounds, fired = plain.steps[self.step].rounds, trace.hook_call_counts()
                    wanted = rounds[min(len(step.earlier), len(rounds) - 1)].used
                    return [name for name in self.trainable if name in wanted and name not in fired]
        return []

    @property
    def reference_got_further(self) -> bool:
        return self.reference is not None and self.reference.steps_done > self.step

    def reference_uses(self, name: str) -> bool:
        """Whether plain autograd gives it a gradient in the step that went wrong."""
        logs = self.reference.logs if self.reference else []
        return any(name in trace.used for log in logs for trace in log.steps[self.step].rounds)

    @cached_property
    def _usage_by_rank(self) -> list[list[Round]]:
        """The averaged rounds of the reference, and those of the trial beyond it."""
        if self.reference is None:
            return []
        later = self.reference.steps_done
        pairs = zip(self.reference.logs, self.trial.logs, strict=False)
        steps = (
            [*plain.steps[:later], *(log.steps[later:] if self.reference.complete else ())] for plain, log in pairs
        )
        return [[trace for step in each for trace in step.rounds if trace.expected] for each in steps]

    def _varying(self, traces: list[Round]) -> list[str]:
        seen = {(name, name in trace.used) for trace in traces for name in trace.expected}
        return [name for name in self.trainable if (name, True) in seen and (name, False) in seen]

    @cached_property
    def sometimes_used(self) -> list[str]:
        """Parameters that get a gradient on some steps or ranks and not on others."""
        return self._varying([trace for traces in self._usage_by_rank for trace in traces])

    @property
    def usage_changes(self) -> bool:
        """Whether some rank uses other parameters than it did in the first step."""
        return any(map(self._varying, self._usage_by_rank))

    def consequence(self) -> str:
        """How the fault showed itself, as a sentence."""
        if self.predicted:
            return "This is predicted from a trace on fake tensors."
        if self.trial.failure:
            return f"PyTorch raises an error in step {self.step + 1}."
        if self.trial.stalled or self.trial.mismatch:
            return f"In step {self.step + 1} the ranks then wait for each other."
        comparison, when = self.comparison, f"There is no error, but from step {self.step + 1}"
        if comparison and comparison.drifting:
            return f"{when} the ranks have different gradients for {counted(comparison.drifting)}."
        if comparison and comparison.missing:
            return f"{when} no gradient reaches {counted(comparison.missing)}, on any rank."
        if comparison and comparison.wrong:
            error = format_error(max(comparison.wrong.values()))
            return f"{when} the gradients of {counted(comparison.wrong)} are wrong by up to {error} on every rank."
        return "There is no error."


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


def locate_calls(trace: Round) -> list[Location]:
    return locate((site, "calls the model") for site in trace.forwards)


def locate_uses(trace: Round, names: list[str]) -> list[Location]:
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


def restructure(advice: str) -> list[Fix]:
    """The fix for a fault that no setting removes."""
    return [Fix("restructure", summary=advice)]
