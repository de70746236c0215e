"""The fixes that can be tried without editing the model, and what came of trying one."""

from dataclasses import dataclass, replace
from itertools import combinations
from statistics import median

from trainkit.gradients.diagnosis.comparison import Comparison
from trainkit.gradients.diagnosis.evidence import UNFINISHED_REDUCTION, Evidence, counted, format_error
from trainkit.gradients.diagnosis.rank_causes import same_data
from trainkit.gradients.records import Changes
from trainkit.gradients.trial import Trial
from trainkit.report import Finding, Outcome
from trainkit.report.catalog import advice, remedy


@dataclass(frozen=True)
class Switch:
    id: str
    summary: str
    changes: Changes = Changes()


def _ddp_switch(id: str, **flags: bool) -> Switch:
    return Switch(id, advice(id), Changes(ddp=tuple(flags.items())))


AS_WRITTEN = Switch("as-written", "")
NON_REENTRANT = Switch("non-reentrant", remedy("non-reentrant").summary, Changes("non-reentrant"))
NO_CHECKPOINT = Switch("no-checkpoint", advice("no-checkpoint"), Changes("off"))
FIND_UNUSED_OFF = _ddp_switch("find-unused-off", find_unused_parameters=False)
FIND_UNUSED_ON = _ddp_switch("find-unused-on", find_unused_parameters=True)
NO_BUFFER_SYNC = _ddp_switch("no-buffer-sync", sync_buffers=False)
STATIC_GRAPH_OFF = _ddp_switch("static-graph-off", static_graph=False)
STATIC_GRAPH = _ddp_switch("static-graph", static_graph=True)
BUFFER_SYNC = Switch(
    "buffer-sync-on",
    "Let DDP broadcast the buffers before each forward. They then depend only on rank 0's batches.",
    Changes(ddp=(("sync_buffers", True),)),
)
JOIN = Switch(
    "join",
    "Run each epoch under `model.join()`. A rank that has no more batches then still takes part in the collectives. "
    "It takes no optimizer steps, so its optimizer state differs from the others'.",
    Changes(join=True),
)
GATHER_WITH_GRAD = Switch(
    "gather-with-grad",
    "Give the collective a backward that sums the gradient over all ranks.",
    Changes(exact_gathers=True),
)
WORKAROUNDS = (STATIC_GRAPH, NO_CHECKPOINT, FIND_UNUSED_ON, JOIN, BUFFER_SYNC)  # these leave the cause in place
# By a finding's id, or by its route.
_LIKELY_FIXES: dict[str, tuple[Switch, ...]] = {
    "repeated-checkpoint": (NON_REENTRANT,),
    "checkpoint-find-unused": (NON_REENTRANT, FIND_UNUSED_OFF),
    **dict.fromkeys(("outside-forward", "earlier-forward", "opaque-output", "not-returned"), (FIND_UNUSED_OFF,)),
    "ddp-inplace-buffer": (NO_BUFFER_SYNC,),
    "checkpoint-captured-tensor": (NON_REENTRANT,),
    "ddp-unused-params": (FIND_UNUSED_ON,),
    "checkpoint-no-grad": (NON_REENTRANT,),
    "checkpoint-kwarg": (NON_REENTRANT,),
    "checkpoint-autograd-grad": (NON_REENTRANT,),
    "ddp-gather-gradient": (GATHER_WITH_GRAD,),
}
_GISTS = {
    "ready only once": "marked ready twice",
    "graph has changed": "the graph changed",
    UNFINISHED_REDUCTION: "DDP waits for a gradient",
    "Recomputed values": "the recomputation differs",
}


@dataclass
class Attempt:
    switch: Switch
    outcome: Outcome = "untested"
    seen: str = "not run"
    steps: int | None = None
    step_seconds: float | None = None
    activation_bytes: int | None = None
    accumulation: Outcome = "untested"
    is_patched: bool = False  # the user's source was edited for the trial
    later_error: Finding | None = None  # that the job met once this fault was gone


def likely_fixes(evidence: Evidence, fault: Finding) -> list[Attempt]:
    """What to suggest, untested, when no fix is run."""
    if fault.facts.get("hand_written"):
        return []
    likely = _LIKELY_FIXES.get(fault.facts.get("route") or fault.id, ())
    return [Attempt(switch) for switch in candidates(evidence, fault) if switch in likely]


def candidates(evidence: Evidence, fault: Finding) -> list[Switch]:
    """The switches that would change something, least invasive first."""
    flags, setup = evidence.flags, evidence.trial.setup
    if setup is None or fault.id == "process-died":  # with no known cause, a run that survives proves no fix
        return []
    if fault.id == "ddp-same-data":
        if not ((loader := evidence.trial.logs[0].loader) and loader.without_sampler):
            return []
        summary = "Give the loader a `DistributedSampler`, and call its `set_epoch` before each epoch."
        return [Switch("distributed-sampler", summary, Changes(split_loader=loader.created_at))]
    if fault.id == "ddp-state-drift":
        return [BUFFER_SYNC] if fault.facts["route"] == "buffers" else []
    if fault.id == "ddp-rank-mismatch":
        broadcasts = any("buffers" in rank["doing"] for rank in fault.facts.get("ranks", ()) if isinstance(rank, dict))
        runs_out = fault.facts.get("route") in ("uneven-batches", "skipped-step") and setup.wrapper == "user"
        return [JOIN] if runs_out else [NO_BUFFER_SYNC] if broadcasts else []
    kinds = {region.kind for trial in evidence.trials for region in trial.regions()}
    if fault.id == "ddp-gather-gradient":
        return [GATHER_WITH_GRAD]
    applies = {
        NON_REENTRANT: "reentrant" in kinds,
        STATIC_GRAPH_OFF: flags.static_graph,
        FIND_UNUSED_OFF: flags.find_unused_parameters,
        FIND_UNUSED_ON: not flags.find_unused_parameters,
        NO_BUFFER_SYNC: flags.sync_buffers and bool(setup.buffers),
        NO_CHECKPOINT: bool(kinds - {"function"}),
        STATIC_GRAPH: not flags.static_graph,
    }
    return [switch for switch, applicable in applies.items() if applicable]


def combined(switches: list[Switch]) -> list[Switch]:
    """Two or three switches at once, for a model with more than one fault."""
    usable = [switch for switch in switches if switch != STATIC_GRAPH]
    groups = [group for size in (2, 3) for group in combinations(usable, size)]
    groups = [group for group in groups if not (NON_REENTRANT in group and NO_CHECKPOINT in group)]
    return [
        Switch(
            "+".join(switch.id for switch in group),
            " ".join(switch.summary for switch in group),
            Changes(
                next((s.changes.checkpointing for s in group if s in (NON_REENTRANT, NO_CHECKPOINT)), "as-written"),
                tuple(setting for switch in group for setting in switch.changes.ddp),
            ),
        )
        for group in sorted(groups, key=lambda group: NO_CHECKPOINT in group)
    ]


def has_taken_effect(changes: Changes, trial: Trial) -> bool:
    """Whether an edit of the source has made every change that it was meant to make."""
    removed = {"as-written": (), "non-reentrant": ("reentrant",), "off": ("reentrant", "non-reentrant")}
    is_set = trial.setup is not None and all(getattr(trial.setup.flags, name) == value for name, value in changes.ddp)
    return is_set and not any(region.kind in removed[changes.checkpointing] for region in trial.regions())


def judge(switch: Switch, trial: Trial, comparison: Comparison) -> Attempt:
    """`works` needs every step run, and every rank's gradients equal to a reference that can be trusted."""
    attempt = Attempt(switch, *_outcome(switch, trial, comparison), trial.steps_done, is_patched=bool(trial.plan.edits))
    if trial.complete:
        attempt.steps, attempt.activation_bytes = comparison.steps, trial.logs[0].activation_bytes
        # The first two steps also build and rebuild DDP's buckets.
        attempt.step_seconds = median(step.seconds for log in trial.logs for step in log.steps[2:] or log.steps)
    return attempt


def _outcome(switch: Switch, trial: Trial, comparison: Comparison) -> tuple[Outcome, str]:
    if not trial.complete:
        step = f"step {trial.steps_done + 1}"
        if trial.crash:
            first_line = trial.crash.message.strip().partition("\n")[0].replace("`", "'")
            shortened = first_line if len(first_line) <= 60 else first_line[:59] + "…"
            return "fails", f"{step}: {next((gist for words, gist in _GISTS.items() if trial.says(words)), shortened)}"
        if trial.mismatch or trial.stalled:
            return "fails", f"{step}: the ranks wait for different things"
        if trial.record.ending == "exited":
            return "fails", f"{step}: a rank died"
        limits = {"timeout": "ran out of time", "memory-limit": "ran out of memory"}
        return "untested", limits.get(str(trial.record.ending), "stopped")
    if comparison.drifting:
        return "wrong-gradients", f"the ranks disagree on {counted(comparison.drifting)}"
    if comparison.weights_apart:
        return "wrong-gradients", "the ranks' weights differ"
    if comparison.missing:
        return "wrong-gradients", f"no gradient for {counted(comparison.missing)}"
    if comparison.wrong:
        return "wrong-gradients", f"wrong by up to {format_error(max(comparison.wrong.values()))}"
    if switch.changes.split_loader and same_data(Evidence(trial)):
        return "fails", "the ranks still get the same batches"
    if doubt := comparison.doubt or trial.unsettled or ("" if comparison.steps else "no step could be compared"):
        return "untested", f"ran, but {doubt}"
    return "works", "gradients match"


def distrusted(attempt: Attempt, evidence: Evidence, root: Finding) -> Attempt:
    """Matching the reference for a few steps is not always enough."""
    if attempt.outcome != "works":
        return attempt
    # The reference runs a hand-written Function too, so it shares the fault.
    if root.facts.get("hand_written") or any(region.unstable for region in evidence.trial.regions()):
        return replace(attempt, outcome="wrong-gradients", seen="the hand-written Function's fault remains")
    if attempt.switch == STATIC_GRAPH and evidence.usage_changes:
        return replace(attempt, outcome="untested", seen="it passed, but only by luck: the graph is not static")
    return attempt
