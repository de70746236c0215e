"""From evidence to findings, root cause first. Nothing here starts a process."""

import re
from dataclasses import replace
from pathlib import Path

from trainkit.exhibits import Listing
from trainkit.gradients.diagnosis import gradient_causes, loop_causes, rank_causes
from trainkit.gradients.diagnosis.evidence import Evidence, named
from trainkit.gradients.trial import Trial
from trainkit.inject.frames import Crash, is_trainkit
from trainkit.logs import crashes, refusals
from trainkit.logs.missing import for_lack_of_a_gpu, needs_a_gpu
from trainkit.report import Finding

# A cause comes before those that it resembles: a checkpoint with no gradient looks like unused parameters.
_CAUSES = (
    gradient_causes.keyword,
    gradient_causes.other_code,
    gradient_causes.no_gradient,
    rank_causes.lost_at_a_collective,
    gradient_causes.static_graph_changed,
    gradient_causes.ready_twice,
    gradient_causes.unused_parameters,
    rank_causes.rank_mismatch,
    gradient_causes.reentrant_limit,
    gradient_causes.inplace_buffer,
    gradient_causes.recompute_mismatch,
    gradient_causes.unsynced,
    rank_causes.state_drift,
)
OBSERVERS_WORK = ("tensors", "epochs", "collectives", "sketches", "wrappers")


def diagnose(evidence: Evidence) -> list[Finding]:
    """The faults, if there are any. Advice that is no fault comes from `advice`."""
    if evidence.trial.logs[0].deepspeed:
        detail = "Its engine computes and averages gradients in its own way. Run the job without it to check the model."
        return [Finding("not-supported", "DeepSpeed is not supported", detail)]
    faults = _ddp_faults_and_errors(evidence)
    mistakes = [] if evidence.chosen else loop_causes.mistakes(evidence)
    # A loop that does not train also makes the ranks look wrong, and NaN makes a job raise.
    leads = bool(faults) and is_about_ddp(faults[0])
    causes_others = [each for each in mistakes if each.id == "not-finite" or (faults and is_a_limit(faults[0]))]
    return faults + mistakes if leads else causes_others + faults + [m for m in mistakes if m not in causes_others]


def is_about_ddp(finding: Finding) -> bool:
    """Or about checkpointing."""
    return finding.id.startswith(("ddp-", "checkpoint-"))


def is_an_error(finding: Finding) -> bool:
    """As opposed to the kinds of fault that `check` looks for."""
    return not is_about_ddp(finding) and finding.id not in loop_causes.IDS


def depends_on_the_guess(evidence: Evidence, finding: Finding) -> bool:
    """Whether the real input or the real constructor arguments could make this fault go away."""
    if evidence.chosen is None:
        return False
    if finding.id != "ddp-unused-params":
        return not is_about_ddp(finding) and "inplace" not in finding.headline
    used = tuple(f"{path}." for path in evidence.chosen.maybe_used)
    return all(f"{name}.".startswith(used) for name in finding.names)


def _ddp_faults_and_errors(evidence: Evidence) -> list[Finding]:
    trial = evidence.trial
    was_traced = evidence.predicted and trial.setup and trial.record.ending in ("exited", "stopped")
    if not (was_traced or trial.has_ranks):
        return own_errors(trial)
    if fails_anyway(evidence):
        return [_not_blaming_ddp(finding) for finding in own_errors(trial)]
    finding = next(filter(None, (cause(evidence) for cause in _CAUSES)), None)
    same_data = [found for found in [rank_causes.same_data(evidence)] if found]
    if finding is None:
        if evidence.predicted:  # an exception may be the fake tensors' own doing
            return []
        return (_unexplained_gradients(evidence) if trial.complete else own_errors(trial)) + same_data
    if trial.failure:
        rank, crash = trial.failure
        finding.facts |= {"rank": rank, "exception": crash.type, "message": crash.message}
        finding.exhibits.append(Listing(crash.traceback, f"PyTorch's error on rank {rank}", folded=True))
    finding.facts["step"] = evidence.step + 1
    unstable = any(region.unstable for region in trial.regions()) and finding.id != "checkpoint-recompute-mismatch"
    second = gradient_causes.recompute_mismatch(evidence) if unstable else None
    return [finding, *filter(None, [second]), *same_data]


def without_reference(evidence: Evidence) -> list[Finding]:
    """The fault, where PyTorch's error and the trace leave nothing for a reference to decide."""
    is_plain = evidence.trial.says(gradient_causes.READY_TWICE) and not evidence.flags.static_graph
    return diagnose(evidence) if is_plain and evidence.trial.has_ranks else []


def needs_reference(trial: Trial) -> bool:
    is_bad_input = trial.crash and trial.crash.bad_input
    ran = trial.has_ranks and trial.setup and trial.loaded and trial.record.ending == "exited"
    return bool(ran and not (is_bad_input or trial.not_compared or trial.unobserved))


def is_a_limit(root: Finding) -> bool:
    """Whether it is a limit of trainkit or of the machine, and so no fault of the model."""
    return root.id == "memory-limit" or crashes.verdict_for([root]) == "inconclusive"


def is_beyond_switches(evidence: Evidence, root: Finding) -> bool:
    is_the_users = root.id == "user-error" and not evidence.reference_got_further
    return root.id in loop_causes.IDS or is_a_limit(root) or fails_anyway(evidence) or is_the_users


def advice(evidence: Evidence) -> list[Finding]:
    return [*filter(None, (gradient_causes.implicit_reentrant(evidence), rank_causes.same_order(evidence)))]


def fails_anyway(evidence: Evidence) -> bool:
    """Whether the step raises the same error without DDP or checkpointing, which clears both."""
    crash, other = evidence.trial.crash, evidence.reference.crash if evidence.reference else None
    if crash and crash.bad_input:
        return True
    if not crash or not other:
        return False
    if evidence.trial.says("does not require grad") and any(region.cut for region in evidence.trace.regions.values()):
        return False  # a hand-written Function, which the reference runs too
    return crash.type == other.type and re.sub(r"\d", "", crash.message) == re.sub(r"\d", "", other.message)


def own_errors(trial: Trial) -> list[Finding]:
    """What the job raised. An error that comes from a missing GPU, or from trainkit's own work, says so."""
    findings = crashes.diagnose(trial.record)
    if not (findings and trial.crash):
        return findings
    first, on_gpu = findings[0], "cuda" in (trial.record.device, trial.device)
    is_explained = first.id in ("bad-input", "internal-error", "not-on-this-machine", *refusals.IDS)
    if not (is_explained or on_gpu) and needs_a_gpu(trial.crash):
        findings[0] = for_lack_of_a_gpu(first)
        if trial.plan.device == "cuda":  # too few GPUs, a busy one, or an NCCL that does not start
            findings[0].headline = "The job could not start on this machine's GPUs"
            findings[0].detail = f'With `device="auto"` it would run on the CPU. Here: {first.headline}'
    elif _is_the_observers(trial.crash):
        headline = f"trainkit could not observe this code: {first.headline}"
        findings[0] = replace(first, id="internal-error", headline=headline, fixes=[])
    return findings


def _is_the_observers(crash: Crash) -> bool:
    """Where trainkit only passes a call on, an error is the caller's."""
    last = next((frame for frame in reversed(crash.frames) if frame.is_user or is_trainkit(frame.file)), None)
    if last is None or last.is_user or crash.bad_input:
        return False
    return Path(last.file).stem in OBSERVERS_WORK and "*args" not in last.code


def _not_blaming_ddp(finding: Finding) -> Finding:
    """The wording of an error may point to DDP or to checkpointing, where the reference has cleared them."""
    if not is_about_ddp(finding) or "message" not in finding.facts:
        return finding
    headline = f"{finding.facts['exception']}: {finding.facts['message'].partition(chr(10))[0]:.300}"
    return Finding("user-error", headline, locations=finding.locations, facts=finding.facts, exhibits=finding.exhibits)


def _unexplained_gradients(evidence: Evidence) -> list[Finding]:
    comparison = evidence.comparison
    errors = comparison.missing | comparison.wrong if comparison else {}
    if not comparison or not errors or comparison.could_be_rounding:
        return []
    names = sorted(errors, key=lambda name: -errors[name])
    headline = f"The gradients of {named(names)} differ from those computed without DDP"
    return [
        Finding("ddp-wrong-grads", headline, f"{evidence.consequence()} The cause is not one that check knows.", names)
    ]
