"""`check`: runs the job as written on real DDP ranks, then a reference, and then each fix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit import alone
from trainkit.errors import BadInput, require_choice, require_count, require_flag, require_seconds
from trainkit.exhibits import Note
from trainkit.gradients import diagnosis, switches
from trainkit.gradients.diagnosis.comparison import (
    Comparison,
    compare,
    compare_despite,
    needs_another_run,
    noise_between,
)
from trainkit.gradients.diagnosis.evidence import Evidence
from trainkit.gradients.edits import edit_for
from trainkit.gradients.records import Changes, Plan
from trainkit.gradients.report import build_report
from trainkit.gradients.switches import Attempt, Switch
from trainkit.gradients.trial import Trial
from trainkit.gradients.trials import Trials, own_cluster, torchrun_ranks
from trainkit.inject.loop.options import TrainingOptions
from trainkit.logs import crashes
from trainkit.report import Finding, Report
from trainkit.run import gpu_probe
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.session import Session
from trainkit.units import parse_size

MOST_RANKS, MOST_STEPS = 64, 200
_USUAL_STEPS, _STEPS_ON_A_MADE_UP_INPUT = 8, 3
_MOST_COMBINATIONS = 8
_PRELOADED = [
    "trainkit.gradients.observe.rank",
    "trainkit.inject.loop.loading",
    "trainkit.inject.loop.model_alone",
    "trainkit.inject.cpu",
    "trainkit.inject.tracing.start",  # it also loads torch._dynamo, which every optimizer imports
]


def check(
    make_model: Any = None,
    make_batch: Any = None,
    step: Callable[[Any, Any], Any] | None = None,
    *,
    command: Sequence[str] | str | None = None,
    ddp: Mapping[str, Any] | None = None,
    input_shape: Any = None,
    ranks: int = 2,
    steps: int | None = None,
    fixes: bool = True,
    fake: bool | None = None,
    device: str = "auto",
    timeout: float | None = 600,
    memory_limit: int | str | None = None,
    allow_network: bool = False,
) -> Run:
    """Compare every rank's gradients under DDP, at every step, with plain autograd's without checkpointing.

    The job is a `command`, a `Source`, a model, or three functions. A model without a batch gets a made-up input,
    of `input_shape` if that is given. A script or command runs as it is,
    for `steps` optimizer steps and on to the end of its epoch, in a temporary copy of its folder.

    `make_model` and `make_batch` are functions, or a module and a batch, which are copied and never changed.
    `step(model, batch)` gets the DDP wrapper, returns the loss and does not call backward; without it, a loss is
    made from the model's output. `ddp` holds DistributedDataParallel's keywords.

    `fixes=False` stops at the diagnosis. `fake=True` traces three functions on fake tensors, which by default happens
    only to a model that is too large for the machine. `timeout` is in seconds for each trial. `ranks` is ignored
    where the job starts its own, and under torchrun. `allow_network` is for a job that streams its data.
    """
    require_flag("fixes", fixes)
    require_flag("fake", False if fake is None else fake)
    require_choice("device", device, ("auto", "cpu", "cuda"))
    count = _USUAL_STEPS if steps is None else require_count("steps", steps, least=2, most=MOST_STEPS)
    launched = torchrun_ranks()
    ranks = launched or require_count("ranks", ranks, least=2, most=MOST_RANKS)
    timeout = None if timeout is None else require_seconds("timeout", timeout)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    if not isinstance(ddp, Mapping | None):
        raise BadInput(f"ddp must be a dict of DistributedDataParallel's keywords, not {type(ddp).__name__}")
    loop = TrainingOptions(count, compares_gradients=True)
    program = Program.of("check", make_model, command, loop, make_batch=make_batch, step=step, ddp=ddp and dict(ddp))
    program = alone.with_input_shape(program, input_shape)
    count = _STEPS_ON_A_MADE_UP_INPUT if program.alone and steps is None else count
    if fake and not program.loop:
        raise BadInput("Fake tensors need make_model and make_batch. Check a script with a smaller configuration.")

    def drive(session: Session) -> Report:
        """On the run's thread. For a script, `alone.answer` only calls `investigate`.

        A model alone gets its input first. If a script cannot run here, its model is tested.
        """
        report = alone.answer(session, "check", "Gradients", program, partial(investigate, session))
        again = partial(
            check, steps=steps, ranks=ranks, fixes=fixes, device=device, timeout=timeout, memory_limit=limit
        )
        return alone.or_its_model(session, program, report, again)

    def investigate(session: Session, program: Program) -> Report:
        picks_its_gpus, obstacle = program.loop is None, ""
        if device == "auto" and not (launched or fake):
            obstacle = gpu_probe.why_not_on_gpus(session, program.ranks or ranks, picks_its_gpus)
        plan = Plan(count, device="cpu" if obstacle else device, claims_gpus=picks_its_gpus)
        trials = Trials(session, program, ranks, timeout, limit, own_cluster() if launched else None)
        report = Investigation(trials, plan, fixes, fake if program.loop else False).run()
        session.failed = any(map(diagnosis.is_an_error, report.findings[:1]))
        return gpu_probe.with_fallback(report, obstacle)

    return Run(drive, verb="check", preload_modules=_PRELOADED, allow_network=allow_network, **program.run_options)


class Investigation:
    """Chooses each trial from the results of the earlier ones."""

    def __init__(self, trials: Trials, plan: Plan, try_fixes: bool, fake: bool | None) -> None:
        self.trials, self.session = trials, trials.session
        self.plan, self.try_fixes, self.fake = plan, try_fixes, fake
        self._finished: dict[Plan, Trial] = {}
        self._noises: list[list[float]] = []  # one for each time that the reference was run again
        self._chosen = trials.program.alone.chosen if trials.program.alone else None

    def run(self) -> Report:
        if self.fake:
            return self._on_fake_tensors("Fake tensors were asked for.")
        # 1. The job as written. PyTorch's own error may already show the cause.
        self.session.status("running as written")
        trial = self.trials.first(replace(self.plan, is_detailed=True), may_fake=self.fake is None)
        if isinstance(trial, str):  # not a trial, but the reason that it needs fake tensors
            return self._on_fake_tensors(trial)
        self.plan = replace(trial.plan, is_detailed=False, guards_size=False, may_ask_for_ranks=False)
        evidence = Evidence(trial, chosen=self._chosen)
        if faults := diagnosis.without_reference(evidence):
            if not self.try_fixes:
                return build_report(evidence, faults)
            self.session.publish(build_report(evidence, faults))
        # 2. The reference, and the diagnosis.
        if diagnosis.needs_reference(trial):
            evidence = self._beside_the_reference(trial)
            if self.fake is None and self.reference.ran_out_of_memory:
                return self._on_fake_tensors("Without checkpointing, the model ran out of memory here.")
        elif trial.steps_done:
            evidence.comparison = compare(trial, None)
        self._trace_the_first_nan(evidence)
        faults = diagnosis.diagnose(evidence)
        if not self.try_fixes:
            return build_report(evidence, faults)
        # 3. The fixes.
        attempts = self._try_switches(evidence, faults) if faults else self._try_other_loops(evidence)
        return build_report(evidence, faults, attempts)

    def _on_fake_tensors(self, reason: str) -> Report:
        trial = self.trials.run(replace(self.plan, on_shapes=True), "tracing on fake tensors")
        evidence = Evidence(trial, chosen=self._chosen)
        report = build_report(evidence, diagnosis.diagnose(evidence))
        report.exhibits.append(Note(f"{reason} To prove a fix, check a smaller configuration.", "Why fake tensors"))
        return report

    def _beside_the_reference(self, trial: Trial) -> Evidence:
        status = "running without DDP's reducer or checkpointing, as a reference"
        self.reference = self.trials.run(replace(self.plan.as_reference(), is_detailed=True), status)
        comparison = self._compare(trial, self.reference)
        evidence = Evidence(trial, self.reference, comparison, chosen=self._chosen)
        if comparison.is_wrong_on_all and trial.complete and any(each.kind != "function" for each in trial.regions()):
            evidence.right_without_checkpoints = self._attempt(evidence, switches.NO_CHECKPOINT).outcome == "works"
        if any(trace.gathers for trace in self.reference.traces()):
            self.session.status("running with gradients sent back through its collectives")
            evidence.exact = self._other_reference(self.plan.as_reference(exact_gathers=True))
        if comparison.buffers_apart:
            self.session.status("running with rank 0's buffers on every rank")
            evidence.same_buffers = self._other_reference(self.plan.as_reference(ddp=switches.BUFFER_SYNC.changes.ddp))
            evidence.equal_start = self.trials.run(self.plan.as_reference(equal_start=True))
        return evidence

    def _compare(self, trial: Trial, reference: Trial) -> Comparison:
        """Before a difference counts against a trial, the reference has to agree with itself."""
        comparison = compare(trial, reference)
        if comparison.is_wrong_on_all and trial.complete:
            while needs_another_run(self._noises, trial, reference):
                self._noises.append(noise_between(reference, self.trials.run(reference.plan)))
            comparison = compare_despite(self._noises, trial, reference)
            if self.session.stopping.is_set() and not comparison.differs:
                comparison.doubt = "the check was stopped before a difference could be confirmed"
        return comparison

    def _other_reference(self, plan: Plan) -> Trial | None:
        """None if it cannot be compared with the first."""
        other = self._once(plan)
        return other if other.steps_done and not self._compare(other, self.reference).doubt else None

    def _once(self, plan: Plan) -> Trial:
        if plan not in self._finished:
            self._finished[plan] = self.trials.run(plan)
        return self._finished[plan]

    def _trace_the_first_nan(self, evidence: Evidence) -> None:
        steps = [each.step for log in evidence.trial.logs for each in log.mistakes if each.id == "not-finite"]
        if steps and not self._chosen:
            status = f"running again, to find the first NaN of step {min(steps) + 1}"
            traced = self.trials.run(replace(evidence.trial.plan, traced_step=min(steps)), status)
            origins = [log.origin for log in traced.logs if log.origin]
            evidence.origin = max(origins, key=lambda origin: bool(origin[1]), default=None)  # others only receive it

    def _try_other_loops(self, evidence: Evidence) -> list[Attempt]:
        """Three functions do not say what loop is around them, so the two that often break a model are tried."""
        trial, attempts = evidence.trial, [Attempt(switches.AS_WRITTEN)]
        # Both loops matter only with checkpoints, or with a step or DDP settings of the user's own.
        if not trial.is_built_in or (self._chosen and not any(trial.regions())):
            return []
        if (early := build_report(evidence, [], attempts)).verdict == "healthy":
            self.session.first_answer(early)
            attempts[0].accumulation = self._attempt(evidence, switches.AS_WRITTEN, accumulate=True).outcome
            hides = any(region.kind != "non-reentrant" and region.parameters for region in trial.regions())
            if hides and not (evidence.flags.find_unused_parameters or evidence.flags.static_graph):
                attempts.append(self._attempt(evidence, switches.FIND_UNUSED_ON))
        return attempts

    def _try_switches(self, evidence: Evidence, faults: list[Finding]) -> list[Attempt]:
        root = faults[0]
        if not evidence.reference or diagnosis.is_beyond_switches(evidence, root):
            return []
        self.session.first_answer(build_report(evidence, faults))
        single = switches.candidates(evidence, root)
        attempts = [Attempt(switch, seen="waiting") for switch in single]
        late_step = evidence.step if evidence.step >= self.plan.steps or root.id == "ddp-rank-mismatch" else None

        def tried(switch: Switch) -> Attempt:
            self.session.publish(build_report(evidence, faults, attempts))
            return switches.distrusted(self._attempt(evidence, switch, late_step=late_step), evidence, root)

        for index, switch in enumerate(single):
            attempts[index] = tried(switch)
        if not any(attempt.outcome == "works" and attempt.switch != switches.STATIC_GRAPH for attempt in attempts):
            for switch in switches.combined(single)[:_MOST_COMBINATIONS]:
                if not self.session.stopping.is_set() and (attempt := tried(switch)).outcome == "works":
                    attempts.append(attempt)  # a combination gets a row only if it works
                    break
        for attempt in attempts:
            if attempt.outcome == "works" and evidence.trial.is_built_in:
                self.session.publish(build_report(evidence, faults, attempts))
                attempt.accumulation = self._attempt(evidence, attempt.switch, accumulate=True).outcome
        return attempts

    def _attempt(
        self, evidence: Evidence, switch: Switch, accumulate: bool = False, late_step: int | None = None
    ) -> Attempt:
        """Run the job with one fix. `late_step` is that of a fault which comes after the compared steps."""
        self.session.status(f"trying {switch.id}" + (" with no_sync()" if accumulate else ""))
        plan = replace(
            self.plan,
            steps=max(2, self.plan.steps // 2) if accumulate else self.plan.steps,
            changes=replace(switch.changes, accumulate=accumulate),
            is_detailed=bool(switch.changes.split_loader),  # to see whether the ranks' batches now differ
            follow_to_step=0 if late_step is None else late_step + 2,
        )
        run = self._once if switch == switches.NO_CHECKPOINT else self.trials.run  # only that one is asked for twice
        trial = run(replace(plan, edits=tuple(edit_for(switch.changes, evidence).sources.items())))
        if trial.plan.edits and not switches.has_taken_effect(switch.changes, trial):
            trial = run(plan)
        later_error, until_then = None, trial.before_its_later_error()
        if until_then and trial.crash and trial.steps_done > (late_step or 0):
            error = diagnosis.own_errors(trial)[0]
            if not diagnosis.is_about_ddp(error):
                is_sure = not trial.has_skipped or crashes.is_sure_despite_skipping(trial.crash)
                later_error, trial = error if is_sure else None, until_then
        comparison = self._compare(trial, self._reference_for(plan) if trial.complete else self.reference)
        attempt = replace(switches.judge(switch, trial, comparison), later_error=later_error)
        if attempt.outcome == "works" and late_step is not None and trial.is_cut_off:
            return replace(attempt, outcome="untested", seen="ran, but the place of the fault was not reached")
        return attempt

    def _reference_for(self, plan: Plan) -> Trial:
        """Of the switches, only those for buffers, gathers and samplers change what the right gradients are."""
        buffers = tuple(setting for setting in plan.changes.ddp if setting[0] == "sync_buffers")
        if self.reference.complete and not any(trace.buffers_differ for trace in self.reference.traces()):
            buffers = tuple(setting for setting in buffers if setting[1])
        changes = replace(plan.changes, checkpointing="as-written", join=False, ddp=buffers)
        if changes == Changes():
            return self.reference
        return self._once(replace(self.plan, is_reference=True, changes=changes, steps=plan.steps))
