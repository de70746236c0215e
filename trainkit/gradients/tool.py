"""`check`: runs the job as written on real DDP ranks, then a reference, and then each fix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit import alone
from trainkit.errors import BadInput, require_choice, require_count, require_flag, require_seconds
from trainkit.exhibits import Note
from trainkit.gradients import diagnosis, switches, torchrun
from trainkit.gradients.diagnosis.comparison import (
    Comparison,
    compare,
    compare_despite,
    needs_another_run,
    noise_between,
)
from trainkit.gradients.diagnosis.evidence import Evidence
from trainkit.gradients.edits import edit_for
from trainkit.gradients.records import Changes, Launch, Plan
from trainkit.gradients.report import build_report, has_failed
from trainkit.gradients.switches import Attempt, Switch
from trainkit.gradients.trial import Trial
from trainkit.gradients.trials import Resources, Trials, first_trial
from trainkit.inject.frames import Frame
from trainkit.inject.loop.options import TrainingOptions
from trainkit.logs import crashes
from trainkit.report import Finding, Report
from trainkit.run import gpu_probe
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.session import Session
from trainkit.units import parse_size

_MOST_COMBINATIONS = 8
_STEPS_ON_A_MADE_UP_INPUT = 3


class Investigation:
    def __init__(self, trials: Trials, plan: Plan, try_fixes: bool, fake: bool | None) -> None:
        self.trials, self.session = trials, trials.session
        self.plan, self.try_fixes, self.fake = plan, try_fixes, fake
        self._finished: dict[Plan, Trial] = {}
        self._noises: list[list[float]] = []  # one for each time that the reference was run again
        self._chosen = trials.program.alone.chosen if trials.program.alone else None

    def run(self) -> Report:
        if self.fake:
            return self._on_fake_tensors("Fake tensors were asked for.")
        self.session.status("running as written")
        trial = first_trial(self.trials, replace(self.plan, is_detailed=True), may_fake=self.fake is None)
        if isinstance(trial, str):
            return self._on_fake_tensors(trial)
        self.plan = replace(trial.plan, is_detailed=False).launched(guards_size=False, may_ask_for_ranks=False)
        evidence = Evidence(trial, chosen=self._chosen)
        if faults := diagnosis.without_reference(evidence):
            report = build_report(evidence, faults, switches.likely_fixes(evidence, faults), run_fixes=False)
            if not self.try_fixes:
                return report
            self.session.publish(report)
        if diagnosis.needs_reference(trial):
            evidence = self._beside_the_reference(trial)
            if self.fake is None and self.reference.ran_out_of_memory:
                return self._on_fake_tensors("Without checkpointing, the model ran out of memory here.")
        elif trial.steps_done:
            evidence.comparison = compare(trial, None)
        evidence.origin = self._origin_of_nan(trial)
        faults = diagnosis.diagnose(evidence)
        attempts: list[Attempt] = []
        if not self.try_fixes:
            attempts = switches.likely_fixes(evidence, faults)
        elif not faults and evidence.reference and trial.complete and self.trials.program.loop:
            # Both loops matter only with checkpoints, or with a step or DDP settings of the user's own.
            attempts = self._try_other_loops(evidence) if any(trial.regions()) or not self._chosen else []
        elif faults and evidence.reference and not diagnosis.is_beyond_switches(evidence, faults[0]):
            self.session.first_answer(build_report(evidence, faults, switches.likely_fixes(evidence, faults), False))
            attempts = self._try_switches(evidence, faults)
        return build_report(evidence, faults, attempts, self.try_fixes)

    def _origin_of_nan(self, trial: Trial) -> tuple[Frame | None, str] | None:
        steps = [each.step for log in trial.logs for each in log.mistakes if each.id == "not-finite"]
        if not steps or self._chosen:
            return None
        self.session.status(f"running again, to find the first NaN of step {min(steps) + 1}")
        traced = self.trials.run(replace(trial.plan, traced_step=min(steps)))
        origins = [log.origin for log in traced.logs if log.origin]
        return max(origins, key=lambda origin: bool(origin[1]), default=None)  # other ranks only receive the value

    def _beside_the_reference(self, trial: Trial) -> Evidence:
        self.session.status("running without DDP's reducer or checkpointing, as a reference")
        self.reference = self.trials.run(replace(self.plan.as_reference(), is_detailed=True))
        evidence = Evidence(trial, self.reference, self._compare(trial, self.reference), chosen=self._chosen)
        comparison = evidence.comparison
        assert comparison is not None
        agree_on_wrong = (comparison.missing or comparison.wrong) and not comparison.drifting and trial.complete
        if agree_on_wrong and any(region.kind != "function" for region in trial.regions()):
            evidence.right_without_checkpoints = self._attempt(evidence, switches.NO_CHECKPOINT).outcome == "works"
        if any(trace.gathers for trace in self.reference.traces()):
            self.session.status("running with gradients sent back through its collectives")
            evidence.exact = self._confirmed(self.plan.as_reference(exact_gathers=True))
        if comparison.buffers_apart:
            self.session.status("running with rank 0's buffers on every rank")
            evidence.same_buffers = self._confirmed(switches.BUFFER_SYNC.applied_to(self.plan.as_reference()))
            evidence.equal_start = self.trials.run(self.plan.as_reference(equal_start=True))
        return evidence

    def _once(self, plan: Plan) -> Trial:
        if plan not in self._finished:
            self._finished[plan] = self.trials.run(plan)
        return self._finished[plan]

    def _confirmed(self, plan: Plan) -> Trial | None:
        """Run another reference. Return None if it cannot be compared with the first."""
        other = self._once(plan)
        return other if other.steps_done and not self._compare(other, self.reference).doubt else None

    def _reference_for(self, plan: Plan) -> Trial:
        """Of the switches, only those for buffers, gathers and samplers change what the right gradients are."""
        buffers = tuple(setting for setting in plan.changes.ddp if setting[0] == "sync_buffers")
        if self.reference.complete and not any(trace.buffers_differ for trace in self.reference.traces()):
            buffers = tuple(setting for setting in buffers if setting[1])
        changes = replace(plan.changes, checkpointing="as-written", join=False, ddp=buffers)
        if changes == Changes():
            return self.reference
        return self._once(replace(self.plan, is_reference=True, changes=changes, steps=plan.steps))

    def _compare(self, trial: Trial, reference: Trial) -> Comparison:
        """Before a difference counts against a trial, the reference has to agree with itself."""
        comparison = compare(trial, reference)
        if (comparison.missing or comparison.wrong) and not comparison.drifting and trial.complete:
            while needs_another_run(self._noises, trial, reference):
                self._noises.append(noise_between(reference, self.trials.run(reference.plan)))
            comparison = compare_despite(self._noises, trial, reference)
            if self.session.stopping.is_set() and not comparison.differs:
                comparison.doubt = "the check was stopped before a difference could be confirmed"
        return comparison

    def _attempt(
        self, evidence: Evidence, switch: Switch, accumulate: bool = False, late_step: int | None = None
    ) -> Attempt:
        self.session.status(f"trying {switch.id}" + (" with no_sync()" if accumulate else ""))
        plan = switch.applied_to(self.plan)
        if accumulate:
            plan = replace(plan, steps=max(2, plan.steps // 2), changes=replace(plan.changes, accumulate=True))
        plan = replace(plan, onward=replace(plan.onward, steps=0 if late_step is None else late_step + 2))
        trial = self._once(replace(plan, edits=tuple(edit_for(switch.changes, evidence).sources.items())))
        if trial.plan.edits and not switches.has_taken_effect(switch.changes, trial):
            trial = self._once(plan)
        if switch != switches.NO_CHECKPOINT:
            self._finished.pop(trial.plan, None)  # only that one is asked for twice
        later_error, until_then = None, trial.before_its_later_error()
        if until_then and trial.steps_done > (late_step or 0):
            errors = diagnosis.own_errors(trial)
            if not diagnosis.is_about_ddp(errors[0]):
                is_sure = not trial.has_skipped or (
                    trial.failure and crashes.is_sure_despite_skipping(trial.failure[1])
                )
                later_error, trial = errors[0] if is_sure else None, until_then
        comparison = self._compare(trial, self._reference_for(plan) if trial.complete else self.reference)
        attempt = switches.judge(switch, trial, comparison)
        attempt.is_patched, attempt.later_error = bool(trial.plan.edits), later_error
        if attempt.outcome == "works" and late_step is not None and trial.is_cut_off:
            return replace(attempt, outcome="untested", seen="ran, but the place of the fault was not reached")
        return attempt

    def _try_other_loops(self, evidence: Evidence) -> list[Attempt]:
        """Three functions do not say what loop is around them, so the two that often break a model are tried."""
        attempts = [Attempt(switches.AS_WRITTEN)]
        early = build_report(evidence, [], attempts)
        if early.verdict == "healthy":
            self.session.first_answer(early)
            attempts[0].accumulation = self._attempt(evidence, switches.AS_WRITTEN, accumulate=True).outcome
            hides = any(region.kind != "non-reentrant" and region.parameters for region in evidence.trial.regions())
            if hides and not (evidence.flags.find_unused_parameters or evidence.flags.static_graph):
                attempts.append(self._attempt(evidence, switches.FIND_UNUSED_ON))
        return attempts

    def _try_switches(self, evidence: Evidence, faults: list[Finding]) -> list[Attempt]:
        single = switches.candidates(evidence, faults[0])
        attempts = [Attempt(switch, seen="waiting") for switch in single]
        is_late = evidence.step >= self.plan.steps or faults[0].id == "ddp-rank-mismatch"
        late_step = evidence.step if is_late else None

        def settle(index: int, switch: Switch) -> Attempt:
            self.session.publish(build_report(evidence, faults, attempts))
            attempts[index : index + 1] = [
                _distrusted(self._attempt(evidence, switch, late_step=late_step), evidence, faults[0])
            ]
            return attempts[index]

        for index, switch in enumerate(single):
            settle(index, switch)
        if not any(attempt.outcome == "works" and attempt.switch != switches.STATIC_GRAPH for attempt in attempts):
            for switch in switches.combined(single)[:_MOST_COMBINATIONS]:
                if self.session.stopping.is_set() or settle(len(attempts), switch).outcome == "works":
                    break
                attempts.pop()  # a combination earns its row only by working
        for attempt in attempts:
            if attempt.outcome == "works" and self.trials.program.loop:
                self.session.publish(build_report(evidence, faults, attempts))
                attempt.accumulation = self._attempt(evidence, attempt.switch, accumulate=True).outcome
        return attempts

    def _on_fake_tensors(self, reason: str) -> Report:
        self.session.status("tracing on fake tensors")
        trial = self.trials.run(replace(self.plan, on_shapes=True))
        evidence = Evidence(trial, chosen=self._chosen)
        faults = diagnosis.predict(evidence)
        report = build_report(evidence, faults, switches.likely_fixes(evidence, faults), run_fixes=False)
        report.exhibits.append(Note(f"{reason} To prove a fix, check a smaller configuration.", "Why fake tensors"))
        return report


def _distrusted(attempt: Attempt, evidence: Evidence, root: Finding) -> Attempt:
    """Matching the reference for a few steps is not always enough."""
    if attempt.outcome != "works":
        return attempt
    # The reference runs a hand-written Function too, so it shares the fault.
    if root.facts.get("hand_written") or any(region.unstable for region in evidence.trial.regions()):
        return replace(attempt, outcome="wrong-gradients", seen="the hand-written Function's fault remains")
    if root.id == "ddp-gather-gradient" and not attempt.switch.changes.exact_gathers:
        return replace(attempt, outcome="wrong-gradients", seen="the gradient is still lost at the collective")
    if attempt.switch == switches.STATIC_GRAPH and evidence.usage_changes:
        return replace(attempt, outcome="untested", seen="it passed, but only by luck: the graph is not static")
    return attempt


MOST_RANKS = 64
_USUAL_STEPS, MOST_STEPS = 8, 200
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
    launched = torchrun.torchrun_ranks()
    resources = Resources(
        launched or require_count("ranks", ranks, least=2, most=MOST_RANKS),
        None if timeout is None else require_seconds("timeout", timeout),
        None if memory_limit is None else parse_size(memory_limit, "memory_limit"),
    )
    if not isinstance(ddp, Mapping | None):
        raise BadInput(f"ddp must be a dict of DistributedDataParallel's keywords, not {type(ddp).__name__}")
    loop = TrainingOptions(count, compares_gradients=True)
    program = Program.of("check", make_model, command, loop, make_batch=make_batch, step=step, ddp=ddp and dict(ddp))
    program = alone.with_input_shape(program, input_shape)
    count = _STEPS_ON_A_MADE_UP_INPUT if program.alone and steps is None else count
    if fake and not program.loop:
        raise BadInput("Fake tensors need make_model and make_batch. Check a script with a smaller configuration.")

    def drive(session: Session) -> Report:
        report = alone.answer(session, "check", "Gradients", program, partial(investigate, session))
        again = partial(
            check, steps=steps, ranks=ranks, fixes=fixes, device=device, timeout=timeout, memory_limit=memory_limit
        )
        return alone.or_its_model(session, program, report, again)

    def investigate(session: Session, program: Program) -> Report:
        picks_its_gpus = program.loop is None
        launch, obstacle = Launch(device, claims_gpus=picks_its_gpus), ""
        if device == "auto" and not (launched or fake):
            obstacle = gpu_probe.why_not_on_gpus(session, program.ranks or ranks, picks_its_gpus)
        plan = Plan(count, replace(launch, device="cpu") if obstacle else launch)
        trials = Trials(session, resources, torchrun.cluster() if launched else None, program)
        report = Investigation(trials, plan, fixes, fake if program.loop else False).run()
        session.failed = has_failed(report)
        return gpu_probe.with_fallback(report, obstacle)

    return Run(drive, verb="check", preload_modules=_PRELOADED, allow_network=allow_network, **program.run_options)
