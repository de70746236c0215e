"""From evidence to findings, root cause first. Nothing here starts a process."""

import re

from trainkit.messages import crashes
from trainkit.report import Finding
from trainkit.report.exhibits import Listing
from trainkit.verbs.check import checkpoint_causes, ddp_causes
from trainkit.verbs.check.evidence import Evidence, named
from trainkit.verbs.check.trial import Trial

# A cause comes before the ones that it can pose as: a starved checkpoint looks like unused parameters.
_CAUSES = (
    checkpoint_causes.keyword,
    checkpoint_causes.no_gradient,
    ddp_causes.static_graph_changed,
    ddp_causes.rank_mismatch,
    ddp_causes.ready_twice,
    ddp_causes.unused_parameters,
    checkpoint_causes.reentrant_limit,
    ddp_causes.inplace_buffer,
    checkpoint_causes.recompute_mismatch,
    ddp_causes.unsynced,
)
INCOMPLETE = ("bad-input", "internal-error", "needs-gpu", "timeout", "memory-limit")  # these say nothing of DDP
_NEEDS_GPU = (
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs are available|_cuda_setDevice|driver version is insuff"
)
_MIXED_DEVICES = (
    r"same device|device type tensor to numpy|Input type .* should be the same|Expected a .\w+. device type"
)


def diagnose(evidence: Evidence) -> list[Finding]:
    """The fault, if there is one. Advice that is no fault comes from `advice`."""
    trial = evidence.trial
    if fails_anyway(evidence):
        return [_not_blaming_ddp(finding) for finding in own_errors(trial)]
    finding = next(filter(None, (cause(evidence) for cause in _CAUSES)), None)
    if finding is None:
        if evidence.predicted:
            return []
        return _unexplained_gradients(evidence) if trial.complete else own_errors(trial)
    if trial.failure:
        rank, crash = trial.failure
        finding.facts |= {"rank": rank, "exception": crash.type, "message": crash.message}
        finding.exhibits.append(Listing(crash.traceback, f"PyTorch's error on rank {rank}", folded=True))
    finding.facts["step"] = evidence.step + 1
    unstable = any(region.unstable for region in trial.regions()) and finding.id != "checkpoint-recompute-mismatch"
    second = checkpoint_causes.recompute_mismatch(evidence) if unstable else None
    return [finding, second] if second else [finding]


def predict(evidence: Evidence) -> list[Finding]:
    """The fault that a trace on fake tensors points to. An exception there may be the fake tensors' own doing."""
    trial = evidence.trial
    if not trial.setup or trial.record.ending not in ("exited", "stopped"):
        return own_errors(trial)
    return diagnose(evidence)


def advice(evidence: Evidence) -> list[Finding]:
    return [finding for finding in (checkpoint_causes.implicit_reentrant(evidence),) if finding]


def fails_anyway(evidence: Evidence) -> bool:
    """Whether the step raises the same error without DDP or checkpointing, which clears both."""
    crash, other = evidence.crash, evidence.reference.failure if evidence.reference else None
    if crash and crash.bad_input:
        return True
    if not crash or not other:
        return False
    if evidence.says("does not require grad") and any(region.cut for region in evidence.trace.regions.values()):
        return False  # a hand-written Function, which the reference runs too
    return crash.type == other[1].type and re.sub(r"\d", "", crash.message) == re.sub(r"\d", "", other[1].message)


def needs_gpu(trial: Trial) -> bool:
    return bool(trial.failure and re.search(_NEEDS_GPU, trial.failure[1].message))


def mixes_devices(trial: Trial) -> bool:
    on_gpu = trial.setup is not None and trial.setup.device == "cuda"
    return bool(on_gpu and trial.failure and re.search(_MIXED_DEVICES, trial.failure[1].message))


def own_errors(trial: Trial) -> list[Finding]:
    findings = crashes.diagnose(trial.record)
    if findings and needs_gpu(trial):
        detail = "Nothing was checked. Keep `.cuda()` inside `make_model`, `make_batch` and `step`, or leave it out."
        findings[0].id, findings[0].detail, findings[0].fixes = "needs-gpu", detail, []
        findings[0].headline = "The code needs a GPU, and this machine has none"
    return findings


def _not_blaming_ddp(finding: Finding) -> Finding:
    """The wording of an error may point to DDP or to checkpointing, where the reference has cleared them."""
    if not finding.id.startswith(("ddp-", "checkpoint-")) or "message" not in finding.facts:
        return finding
    headline = f"{finding.facts['exception']}: {finding.facts['message'].partition(chr(10))[0]:.300}"
    return Finding("user-error", headline, locations=finding.locations, facts=finding.facts, exhibits=finding.exhibits)


def _unexplained_gradients(evidence: Evidence) -> list[Finding]:
    comparison = evidence.comparison
    errors = comparison.missing | comparison.wrong if comparison else {}
    if not comparison or not errors or comparison.could_be_rounding:
        return []
    names = sorted(errors, key=lambda name: -errors[name])
    headline = f"The gradients of {named(names)} differ from plain autograd's"
    return [
        Finding("ddp-wrong-grads", headline, f"{evidence.consequence()} The cause is not one that check knows.", names)
    ]
