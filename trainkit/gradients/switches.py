"""The fixes that can be tried without editing the model, and what came of trying one."""

import re
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import median

from trainkit.gradients.diagnosis.comparison import Comparison
from trainkit.gradients.diagnosis.evidence import UNFINISHED_REDUCTION, Evidence, counted, format_error
from trainkit.gradients.diagnosis.rank_causes import same_data
from trainkit.gradients.records import Changes, Plan
from trainkit.gradients.trial import Trial
from trainkit.report import Finding, Outcome
from trainkit.report.catalog import advice, remedy


@dataclass(frozen=True)
class Switch:
    id: str
    summary: str
    changes: Changes = Changes()

    def applied_to(self, plan: Plan) -> Plan:
        """With a new sampler the batches are recorded, to see whether they now differ."""
        return replace(plan, changes=self.changes, is_detailed=plan.is_detailed or bool(self.changes.split_loader))


AS_WRITTEN = Switch("as-written", "")
NON_REENTRANT = Switch("non-reentrant", remedy("non-reentrant").summary, Changes("non-reentrant"))
NO_CHECKPOINT = Switch("no-checkpoint", advice("no-checkpoint"), Changes("off"))
FIND_UNUSED_OFF = Switch(
    "find-unused-off", advice("find-unused-off"), Changes(ddp=(("find_unused_parameters", False),))
)
FIND_UNUSED_ON = Switch("find-unused-on", advice("find-unused-on"), Changes(ddp=(("find_unused_parameters", True),)))
NO_BUFFER_SYNC = Switch("no-buffer-sync", advice("no-buffer-sync"), Changes(ddp=(("sync_buffers", False),)))
STATIC_GRAPH_OFF = Switch("static-graph-off", advice("static-graph-off"), Changes(ddp=(("static_graph", False),)))
STATIC_GRAPH = Switch("static-graph", advice("static-graph"), Changes(ddp=(("static_graph", True),)))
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
DISTRIBUTED_SAMPLER = Switch(
    "distributed-sampler", "Give the loader a `DistributedSampler`, and call its `set_epoch` before each epoch."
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


def likely_fixes(evidence: Evidence, faults: list[Finding]) -> list[Attempt]:
    """What to suggest, untested, when no fix is run."""
    if not faults or not evidence.trial.setup or faults[0].facts.get("hand_written"):
        return []
    likely = _LIKELY_FIXES.get(faults[0].facts.get("route") or faults[0].id, ())
    return [Attempt(switch) for switch in candidates(evidence, faults[0]) if switch in likely]


def candidates(evidence: Evidence, fault: Finding) -> list[Switch]:
    """The switches that would change something, least invasive first."""
    flags, setup = evidence.flags, evidence.trial.setup
    if setup is None or fault.id == "process-died":  # with no known cause, a run that survives proves no fix
        return []
    if fault.id == "ddp-same-data":
        loader = evidence.trial.logs[0].loader
        return (
            [replace(DISTRIBUTED_SAMPLER, changes=Changes(split_loader=loader.created_at))]
            if loader and loader.without_sampler
            else []
        )
    if fault.id == "ddp-state-drift":
        return [BUFFER_SYNC] if fault.facts["route"] == "buffers" else []
    if fault.id == "ddp-rank-mismatch":
        broadcasts = any("buffers" in rank["doing"] for rank in fault.facts.get("ranks", ()) if isinstance(rank, dict))
        runs_out = fault.facts.get("route") in ("uneven-batches", "skipped-step") and setup.wrapper == "user"
        return [JOIN] if runs_out else [NO_BUFFER_SYNC] if broadcasts else []
    kinds = {region.kind for trial in (evidence.trial, evidence.reference) if trial for region in trial.regions()}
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
    attempt = Attempt(switch, steps=comparison.steps if trial.complete else trial.steps_done)
    if not trial.complete:
        step = trial.steps_done + 1
        if trial.failure:
            attempt.outcome, attempt.seen = "fails", f"step {step}: {_gist(trial.failure[1].message)}"
        elif trial.mismatch or trial.stalled:
            attempt.outcome, attempt.seen = "fails", f"step {step}: the ranks wait for different things"
        elif trial.record.ending == "exited":
            attempt.outcome, attempt.seen = "fails", f"step {step}: a rank died"
        else:
            attempt.seen = {"timeout": "ran out of time", "memory-limit": "ran out of memory"}.get(
                str(trial.record.ending), "stopped"
            )
        return attempt
    if comparison.drifting:
        attempt.outcome, attempt.seen = "wrong-gradients", f"the ranks disagree on {counted(comparison.drifting)}"
    elif comparison.weights_apart:
        attempt.outcome, attempt.seen = "wrong-gradients", "the ranks' weights differ"
    elif comparison.missing:
        attempt.outcome, attempt.seen = "wrong-gradients", f"no gradient for {counted(comparison.missing)}"
    elif comparison.wrong:
        attempt.outcome, attempt.seen = (
            "wrong-gradients",
            f"wrong by up to {format_error(max(comparison.wrong.values()))}",
        )
    elif switch.changes.split_loader and same_data(Evidence(trial)):
        attempt.outcome, attempt.seen = "fails", "the ranks still get the same batches"
    elif doubt := comparison.doubt or trial.unsettled or ("" if comparison.steps else "no step could be compared"):
        attempt.seen = f"ran, but {doubt}"
    else:
        attempt.outcome, attempt.seen = "works", "gradients match"
    # The first two steps also build and rebuild DDP's buckets.
    steps = [step for log in trial.logs for step in log.steps[2:] or log.steps]
    attempt.step_seconds = median(step.seconds for step in steps)
    attempt.activation_bytes = trial.logs[0].activation_bytes
    return attempt


def _gist(message: str) -> str:
    gists = {
        "ready only once": "marked ready twice",
        "graph has changed": "the graph changed",
        UNFINISHED_REDUCTION: "DDP waits for a gradient",
        "Recomputed values": "the recomputation differs",
    }
    first_line = message.strip().partition("\n")[0].replace("`", "'")
    shortened = first_line if len(first_line) <= 60 else first_line[:59] + "…"
    return next((gist for words, gist in gists.items() if re.search(words, message)), shortened)
