"""Decides which trial to run next: the job as written, the reference, and then each fix."""

from dataclasses import replace

from trainkit.exhibits import Note
from trainkit.gradients import diagnosis, switches
from trainkit.gradients import report as reporting
from trainkit.gradients.diagnosis.comparison import Comparison, compare, repeats
from trainkit.gradients.diagnosis.evidence import Evidence
from trainkit.gradients.records import Changes, Onward, Plan
from trainkit.gradients.switches import Attempt, Switch
from trainkit.gradients.trial import Trial
from trainkit.gradients.trials import Trials
from trainkit.gradients.trials_check_first_trial import first_trial
from trainkit.report import Finding, Report

_MOST_COMBINATIONS = 8
_BRIEF_EPOCH_SECONDS = 5.0  # for a fix of something that went wrong in the first steps


class Investigation:
    def __init__(self, trials: Trials, plan: Plan, try_fixes: bool, fake: bool | None) -> None:
        self.trials, self.session = trials, trials.session
        self.plan, self.try_fixes, self.fake = plan, try_fixes, fake
        self._finished: dict[Plan, Trial] = {}
        self._repeatable: bool | None = None

    def run(self) -> Report:
        if self.fake:
            return self._on_fake_tensors("Fake tensors were asked for.")
        self.session.status("running as written")
        trial = first_trial(self.trials, replace(self.plan, is_detailed=True), may_fake=self.fake is None)
        if isinstance(trial, str):
            return self._on_fake_tensors(trial)
        self.plan = replace(trial.plan, is_detailed=False).launched(guards_size=False)
        evidence = Evidence(trial)
        if faults := diagnosis.without_reference(evidence):
            report = reporting.build(evidence, faults, switches.likely_cures(evidence, faults), run_fixes=False)
            if not self.try_fixes:
                return report
            self.session.publish(report)
        if diagnosis.needs_reference(trial):
            evidence = self._beside_the_reference(trial)
            if self.fake is None and self.reference.ran_out_of_memory:
                return self._on_fake_tensors("Without checkpointing, the model ran out of memory here.")
        elif trial.steps_done:
            evidence.comparison = compare(trial, None)
        faults = diagnosis.diagnose(evidence)
        attempts: list[Attempt] = []
        if not self.try_fixes:
            attempts = switches.likely_cures(evidence, faults)
        elif not faults and evidence.reference and trial.complete and self.trials.program.loop:
            attempts = self._try_other_loops(evidence)
        elif faults and evidence.reference and not diagnosis.is_beyond_switches(evidence, faults[0]):
            attempts = self._try_switches(evidence, faults)
        return reporting.build(evidence, faults, attempts, self.try_fixes)

    def _beside_the_reference(self, trial: Trial) -> Evidence:
        self.session.status("running without DDP's reducer or checkpointing, as a reference")
        self.reference = self.trials.run(replace(self.plan.as_reference(), is_detailed=True))
        evidence = Evidence(trial, self.reference, self._compare(trial, self.reference))
        comparison = evidence.comparison
        assert comparison is not None
        agree_on_wrong = (comparison.missing or comparison.wrong) and not comparison.drifting and trial.complete
        if agree_on_wrong and any(region.kind != "function" for region in trial.regions()):
            evidence.right_without_checkpoints = self._attempt(switches.NO_CHECKPOINT).outcome == "works"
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
        """Another reference, if a difference from the first can be put down to its plan."""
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
            if self._repeatable is None:
                self._repeatable = repeats(reference, self.trials.run(reference.plan))
            if not self._repeatable:
                comparison.missing, comparison.wrong, comparison.first_bad_step = {}, {}, None
                comparison.doubt = "two runs with the same seeds give different gradients even without DDP"
                if self.session.stopping.is_set():
                    comparison.doubt = "the check was stopped before a difference could be confirmed"
        return comparison

    def _attempt(self, switch: Switch, accumulate: bool = False, late_step: int | None = None) -> Attempt:
        self.session.status(f"trying {switch.id}" + (" with no_sync()" if accumulate else ""))
        plan = switch.applied_to(self.plan)
        if accumulate:
            plan = replace(plan, steps=max(2, plan.steps // 2), changes=replace(plan.changes, accumulate=True))
        onward = Onward(0, _BRIEF_EPOCH_SECONDS) if late_step is None else Onward(late_step + 2)
        plan = replace(plan, onward=replace(onward, skips_batches=plan.onward.skips_batches))
        trial = self._once(plan)
        comparison = self._compare(trial, self._reference_for(plan) if trial.complete else self.reference)
        if switch != switches.NO_CHECKPOINT:
            del self._finished[plan]  # only that one is asked for twice
        attempt = switches.judge(switch, trial, comparison)
        if attempt.outcome == "works" and late_step is not None and trial.out_of_time:
            return replace(attempt, outcome="untested", seen="ran, but there was no time to get past the fault")
        return attempt

    def _try_other_loops(self, evidence: Evidence) -> list[Attempt]:
        """Three functions do not say what loop is around them, so the two that often break a model are tried."""
        attempts = [Attempt(switches.AS_WRITTEN)]
        early = reporting.build(evidence, [], attempts)
        if early.verdict == "healthy":
            self.session.publish(early)
            attempts[0].accumulation = self._attempt(switches.AS_WRITTEN, accumulate=True).outcome
            hides = any(region.kind != "non-reentrant" and region.parameters for region in evidence.trial.regions())
            if hides and not (evidence.flags.find_unused_parameters or evidence.flags.static_graph):
                attempts.append(self._attempt(switches.FIND_UNUSED_ON))
        return attempts

    def _try_switches(self, evidence: Evidence, faults: list[Finding]) -> list[Attempt]:
        single = switches.candidates(evidence, faults[0])
        attempts = [Attempt(switch, seen="waiting") for switch in single]
        is_late = evidence.step >= self.plan.steps or faults[0].id == "ddp-rank-mismatch"
        late_step = evidence.step if is_late else None

        def settle(index: int, switch: Switch) -> Attempt:
            self.session.publish(reporting.build(evidence, faults, attempts))
            attempts[index : index + 1] = [_distrusted(self._attempt(switch, late_step=late_step), evidence, faults[0])]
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
                self.session.publish(reporting.build(evidence, faults, attempts))
                attempt.accumulation = self._attempt(attempt.switch, accumulate=True).outcome
        return attempts

    def _on_fake_tensors(self, reason: str) -> Report:
        self.session.status("tracing on fake tensors")
        trial = self.trials.run(replace(self.plan, on_shapes=True))
        evidence = Evidence(trial)
        faults = diagnosis.predict(evidence)
        report = reporting.build(evidence, faults, switches.likely_cures(evidence, faults), run_fixes=False)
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
