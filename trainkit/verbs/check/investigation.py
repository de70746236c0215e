"""Decides which trial to run next: the reference, the model as written, and then each fix."""

from dataclasses import replace

from trainkit.meters.host import limits
from trainkit.observers.ddp.records import Plan, Weight
from trainkit.report import Finding, Report
from trainkit.report.exhibits import Note
from trainkit.units import format_bytes, plural
from trainkit.verbs.check import diagnosis, reporting, switches
from trainkit.verbs.check.comparison import Comparison, compare, repeats
from trainkit.verbs.check.evidence import Evidence
from trainkit.verbs.check.switches import Attempt, Switch
from trainkit.verbs.check.trial import Trial
from trainkit.verbs.check.trials import Trials

_MOST_COMBINATIONS = 8
# By a finding's id, or by the route to a ready-twice.
_LIKELY_CURES: dict[str, tuple[Switch, ...]] = {
    "repeated-checkpoint": (switches.NON_REENTRANT,),
    "checkpoint-find-unused": (switches.NON_REENTRANT, switches.FIND_UNUSED_OFF),
    **dict.fromkeys(
        ("outside-forward", "earlier-forward", "opaque-output", "not-returned"), (switches.FIND_UNUSED_OFF,)
    ),
    "ddp-inplace-buffer": (switches.NO_BUFFER_SYNC,),
    "checkpoint-captured-tensor": (switches.NON_REENTRANT,),
    "ddp-unused-params": (switches.FIND_UNUSED_ON,),
    "checkpoint-no-grad": (switches.NON_REENTRANT,),
    "checkpoint-kwarg": (switches.NON_REENTRANT,),
    "checkpoint-autograd-grad": (switches.NON_REENTRANT,),
}


class Investigation:
    def __init__(self, trials: Trials, plan: Plan, try_fixes: bool, fake: bool | None) -> None:
        self.trials, self.session = trials, trials.session
        self.plan, self.try_fixes, self.fake = plan, try_fixes, fake
        self._finished: dict[Plan, Trial] = {}
        self._repeatable: bool | None = None

    def run(self) -> Report:
        if self.fake:
            return self._on_fake_tensors("Fake tensors were asked for.")
        self.session.status("running without DDP or checkpointing, as a reference")
        reference = self._first_reference(size_guard=self.fake is None)
        if any(log.too_big == "perhaps" for log in reference.logs):
            if reason := self._too_large():
                return self._on_fake_tensors(reason)
            reference = self._first_reference(size_guard=False)
        if any(log.too_big == "meta" for log in reference.logs):
            return self._on_fake_tensors("The model's parameters are on the meta device.")
        if self.fake is None and _out_of_memory(reference):
            return self._on_fake_tensors("Without checkpointing, the model ran out of memory here.")
        self.reference = reference
        if not reference.setup or reference.stalled or reference.record.ending in ("timeout", "lost"):
            trial = reference  # DDP would never get its turn
        else:
            self.session.status("running on DDP, as written")
            trial = self.trials.run(replace(self.plan, observe=True))
        if self.fake is None and _out_of_memory(trial):
            return self._on_fake_tensors("With DDP, the model ran out of memory here.")
        evidence = Evidence(trial, reference, None if trial is reference else self._compare(trial, reference))
        self._blame_or_clear_checkpoints(evidence)
        faults = diagnosis.diagnose(evidence)
        attempts: list[Attempt] = []
        if self.try_fixes and not faults and trial.complete:
            self._try_accumulation_as_written(evidence, attempts)
        elif self.try_fixes and faults and self._switches_might_help(evidence, faults[0]):
            self._try_switches(evidence, faults, attempts)
        elif not self.try_fixes:
            attempts = self._likely_cures(evidence, faults)
        return reporting.build(evidence, faults, attempts, self.try_fixes)

    def _first_reference(self, size_guard: bool) -> Trial:
        reference = self.trials.run(replace(self.plan, reference=True, observe=True, size_guard=size_guard))
        if diagnosis.needs_gpu(reference) and not self.plan.cuda_as_cpu:
            self.plan = replace(self.plan, cuda_as_cpu=True)
            return self._first_reference(size_guard)
        if diagnosis.mixes_devices(reference) and self.plan.device == "auto":  # written for the CPU, perhaps
            on_cpu = self.trials.run(replace(reference.plan, device="cpu"))
            if on_cpu.steps_done > reference.steps_done:
                self.plan = replace(self.plan, device="cpu")
                on_cpu.logs[0].notes.append("On a GPU the code mixes devices and raises, so it was run on the CPU.")
                return on_cpu
        return reference

    def _once(self, plan: Plan) -> Trial:
        if plan not in self._finished:
            self._finished[plan] = self.trials.run(plan)
        return self._finished[plan]

    def _reference_for(self, plan: Plan) -> Trial:
        """Of the switches, only the one for buffers changes what the right gradients are."""
        buffers = tuple(setting for setting in plan.ddp if setting[0] == "sync_buffers")
        if self.reference.complete and not any(trace.buffers_differ for trace in self.reference.traces()):
            buffers = ()
        if not buffers and not plan.accumulate:
            return self.reference
        return self._once(replace(self.plan, reference=True, ddp=buffers, accumulate=plan.accumulate, steps=plan.steps))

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

    def _blame_or_clear_checkpoints(self, evidence: Evidence) -> None:
        comparison = evidence.comparison
        agree_on_wrong = comparison and comparison.differs and not comparison.drifting and evidence.trial.complete
        if agree_on_wrong and any(region.kind != "function" for region in evidence.trial.regions()):
            evidence.right_without_checkpoints = self._attempt(switches.NO_CHECKPOINT).outcome == "works"

    def _attempt(self, switch: Switch, accumulate: bool = False) -> Attempt:
        self.session.status(f"trying {switch.id}" + " with no_sync()" * accumulate)
        plan = replace(switch.applied_to(self.plan), accumulate=accumulate, measure_activations=not accumulate)
        if accumulate:
            plan = replace(plan, steps=max(2, plan.steps // 2))
        trial = self._once(plan)
        comparison = self._compare(trial, self._reference_for(plan) if trial.complete else self.reference)
        if switch != switches.NO_CHECKPOINT:
            del self._finished[plan]  # only that one is asked for twice
        return switches.judge(switch, trial, comparison)

    def _try_accumulation_as_written(self, evidence: Evidence, attempts: list[Attempt]) -> None:
        early = reporting.build(evidence, [], [Attempt(switches.AS_WRITTEN)])
        attempts.append(Attempt(switches.AS_WRITTEN))
        if early.verdict == "healthy":
            self.session.publish(early)
            attempts[0].accumulation = self._attempt(switches.AS_WRITTEN, accumulate=True).outcome

    def _switches_might_help(self, evidence: Evidence, root: Finding) -> bool:
        if root.id in diagnosis.INCOMPLETE or diagnosis.fails_anyway(evidence):
            return False
        # If the ranks part ways without DDP, no setting of DDP helps, unless the collective is its buffer broadcast.
        own_collective = self.reference.standoff and not any("buffers" in s.doing for s in self.reference.standoff)
        return evidence.trial is not self.reference and evidence.trial.setup is not None and not own_collective

    def _try_switches(self, evidence: Evidence, faults: list[Finding], attempts: list[Attempt]) -> None:
        single = self._candidates(evidence)
        attempts += [Attempt(switch, seen="waiting") for switch in single]

        def settle(index: int, switch: Switch) -> Attempt:
            self.session.publish(reporting.build(evidence, faults, attempts))
            attempts[index : index + 1] = [_distrusted(self._attempt(switch), evidence, faults[0])]
            return attempts[index]

        for index, switch in enumerate(single):
            settle(index, switch)
        if not any(attempt.outcome == "works" and attempt.switch != switches.STATIC_GRAPH for attempt in attempts):
            for switch in switches.combined(single)[:_MOST_COMBINATIONS]:
                if self.session.stopping.is_set() or settle(len(attempts), switch).outcome == "works":
                    break
                attempts.pop()  # a combination earns its row only by working
        for attempt in attempts:
            if attempt.outcome == "works":
                self.session.publish(reporting.build(evidence, faults, attempts))
                attempt.accumulation = self._attempt(attempt.switch, accumulate=True).outcome

    def _candidates(self, evidence: Evidence) -> list[Switch]:
        assert evidence.trial.setup is not None
        trials = (trial for trial in (evidence.trial, evidence.reference) if trial)
        return switches.candidates(
            evidence.trial.setup, {region.kind for trial in trials for region in trial.regions()}
        )

    def _likely_cures(self, evidence: Evidence, faults: list[Finding]) -> list[Attempt]:
        """What to suggest, untested, when no fix is run."""
        if not faults or not evidence.trial.setup or faults[0].facts.get("hand_written"):
            return []
        cures = _LIKELY_CURES.get(faults[0].facts.get("route") or faults[0].id, ())
        return [Attempt(switch) for switch in self._candidates(evidence) if switch in cures]

    def _too_large(self) -> str:
        """Why the model cannot be run for real, or nothing."""
        self.session.status("weighing the model")
        weighing = self.trials.run_alone("fake:weigh", self.plan)
        if diagnosis.needs_gpu(weighing) and not self.plan.cuda_as_cpu:
            self.plan = replace(self.plan, cuda_as_cpu=True)
            return self._too_large()
        weight: Weight | None = weighing.record.ranks[0].result
        if weight is None:
            return ""  # the memory limit still guards the real run
        ranks, cluster = self.trials.resources.ranks, self.trials.cluster
        here = cluster.local_ranks if cluster else ranks
        # Beside the weights, a rank holds their gradients, DDP's buckets, and a copy while it rebuilds them.
        each = weight.total_bytes + 3 * weight.trainable_bytes
        if weight.card_bytes and each * -(-here // weight.cards) > weight.card_bytes:
            needed, there, place = each * -(-here // weight.cards), weight.card_bytes, "each GPU has"
        else:
            needed = here * (weight.process_bytes + (weight.total_bytes if weight.cards else each))
            there, place = self.trials.resources.memory_limit or limits().usable_bytes, "the run may use"
        reason = (
            f"On {plural(here, 'rank')} the model would need about {format_bytes(needed)} before activations "
            f"(modelled), and {place} {format_bytes(there)}."
        )
        return self.trials.agreed(reason if needed > 0.8 * there else "")

    def _on_fake_tensors(self, reason: str) -> Report:
        self.session.status("tracing on fake tensors")
        trial = self.trials.run_alone("fake:trace_on_fake_tensors", replace(self.plan, device="cpu"))
        if diagnosis.needs_gpu(trial) and not self.plan.cuda_as_cpu:
            self.plan = replace(self.plan, cuda_as_cpu=True)
            return self._on_fake_tensors(reason)
        evidence = Evidence(trial)
        faults = diagnosis.predict(evidence)
        report = reporting.build(evidence, faults, self._likely_cures(evidence, faults), run_fixes=False)
        report.exhibits.append(Note(f"{reason} To prove a fix, check a smaller configuration.", "Why fake tensors"))
        return report


def _out_of_memory(trial: Trial) -> bool:
    message = trial.failure[1].message if trial.failure else ""
    return trial.record.ending == "memory-limit" or "CUDA out of memory" in message


def _distrusted(attempt: Attempt, evidence: Evidence, root: Finding) -> Attempt:
    """Matching the reference for a few steps is not always enough."""
    if attempt.outcome != "works":
        return attempt
    # The reference runs a hand-written Function too, so it shares the fault.
    if root.facts.get("hand_written") or any(region.unstable for region in evidence.trial.regions()):
        return replace(attempt, outcome="wrong-gradients", seen="the hand-written Function's fault remains")
    if attempt.switch == switches.STATIC_GRAPH and evidence.usage_changes:
        return replace(attempt, outcome="untested", seen="it passed, but only by luck: the graph is not static")
    return attempt
