"""Puts the evidence from every process together into one verdict."""

import ast
from dataclasses import dataclass, field, replace

from trainkit.host_memory.diagnosis import holders, unheld
from trainkit.host_memory.diagnosis.code import Code, called_name
from trainkit.host_memory.diagnosis.process import LEAST_LEAK_PER_STEP, Cause, Growth, Process, processes, trend
from trainkit.host_memory.diagnosis.suspects import Suspect, suspects
from trainkit.host_memory.records import HeapRecording

FEWEST_STEPS = 16
_ENOUGH_EPOCHS = 3
_ENOUGH_STEPS, _ENOUGH_WITHOUT_EPOCHS = 200, 20_000
_ORDER: list[Growth] = ["leak", "undecided", "bounded"]
_CAUSES_OF_OTHERS = ("piled-up-hooks", "abandoned-threads")  # each hook or thread fills something in its turn
_OWN_DESCRIPTORS = (
    "kept-worker-batches",
    "abandoned-threads",
    "abandoned-workers",
    "open-files",
    "cycled-loader",
    "pinned-memory",
)


@dataclass
class Diagnosis:
    growth: Growth
    causes: list[Cause] = field(default_factory=list)  # the worst first
    harmless: list[Suspect] = field(default_factory=list)  # holders that grew without mattering
    doubt: str = ""  # why the verdict is `undecided` when there is no cause to say so
    recording: HeapRecording = field(default_factory=HeapRecording)  # of the rank that has the worst cause
    no_holder: str = ""  # for a verdict from outside, by the clock: why nothing could be named

    @property
    def code(self) -> Code:
        return Code(self.recording.sources)

    @property
    def bytes_per_step(self) -> float:
        """In one rank, from the causes that are as bad as the worst."""
        return sum(cause.bytes_per_step or 0 for cause in self.causes if cause.growth == self.causes[0].growth)

    def bytes_per_second(self, seconds: float) -> float:
        """In all ranks, if the steps took `seconds`."""
        if not self.causes or not seconds:
            return 0
        root = self.causes[0]
        return root.bytes_per_second or self.bytes_per_step * len(root.ranks) * self.recording.main.steps / seconds

    @property
    def wants_closer_look(self) -> bool:
        return any(cause.wants_closer_look for cause in self.causes)


def diagnose_ranks(
    ranks: list[HeapRecording], second: HeapRecording | None = None, *, is_final: bool = True
) -> Diagnosis:
    """With each cause once, at its worst, however many ranks have it."""
    enough = min(FEWEST_STEPS, max((rank.main.steps for rank in ranks), default=0))
    each = [diagnose(r, second, is_final=is_final) for r in ranks or [HeapRecording()] if r.main.steps >= enough]
    each.sort(key=lambda one: (one.growth == "flat", not one.causes, [_severity(c) for c in one.causes[:1]]))
    merged: dict[object, Cause] = {}
    for diagnosis in each:
        found = {(c.mechanism, c.where, c.holder and c.holder.path): c for c in reversed(diagnosis.causes)}
        for key, cause in reversed(found.items()):
            ranks_with_it = merged.setdefault(key, replace(cause, ranks=[])).ranks
            ranks_with_it += [] if diagnosis.recording.rank in ranks_with_it else [diagnosis.recording.rank]
    return replace(each[0], causes=sorted(merged.values(), key=_severity))


def diagnose(recording: HeapRecording, second: HeapRecording | None = None, *, is_final: bool = True) -> Diagnosis:
    """`second` is the closer look, if one was taken. A diagnosis that is not final assumes that it will be."""
    code = Code(recording.sources)
    diagnosis = Diagnosis("flat", recording=recording)
    for process in processes(recording):
        if not process.log.gauges:
            continue
        found = holders.with_hidden_bytes(holders.without_bystanders(suspects(process), code), process)
        judged = [(suspect, holders.judge(suspect, process, code)) for suspect in found]
        causes = [cause for _, cause in judged if cause]
        diagnosis.harmless += [suspect for suspect, cause in judged if cause is None]
        if early := [s for s, cause in judged if cause is None and holders.is_too_early_for(s, process)]:
            diagnosis.doubt = f"`{early[0].holder.label}` is growing, and there were too few steps to judge it"
        unnamed = unheld.unexplained(process, found)
        others = [unnamed, unheld.copy_on_access(process, code), unheld.gpu_cache(process)]
        if not any(cause.mechanism == "pinned-memory" for cause in causes):
            others.append(unheld.pinned_memory(process))
        if not any(cause.growth == "leak" for cause in causes) and unnamed is None:
            holes = unheld.beyond_the_heap(process, found, code)
            others.append(None if causes and holes and holes.holder is None else holes)
        if not any(cause.mechanism in _OWN_DESCRIPTORS for cause in causes):
            others.append(unheld.descriptors(process))
        if is_final:
            others = [unheld.explain(c, process, second) if c and c.wants_closer_look else c for c in others]
        diagnosis.causes += causes + [cause for cause in others if cause]
        if process.log.censuses and process.log.censuses[0].private_bytes is None and unheld.copyable(process, code):
            diagnosis.doubt = "forked workers may be copying the dataset, which cannot be seen without PSS"
    diagnosis.causes = _with_the_rest_of_the_tree(
        _one_for_each_metric(diagnosis.causes), Process(recording.main, recording), code
    )
    diagnosis.causes.sort(key=_severity)
    if recording.main.steps < FEWEST_STEPS:
        diagnosis.causes = [cause for cause in diagnosis.causes if cause.growth == "bounded"]
        diagnosis.doubt = f"it takes at least {FEWEST_STEPS} steps to tell growth from warm-up"
    if diagnosis.causes:
        diagnosis.growth, diagnosis.doubt = diagnosis.causes[0].growth, ""
    elif diagnosis.doubt:
        diagnosis.growth = "undecided"
    return diagnosis


def is_settled(diagnosis: Diagnosis, recording: HeapRecording) -> bool:
    """Whether more steps are unlikely to change the verdict."""
    if diagnosis.growth == "undecided" or recording.main.steps < _ENOUGH_STEPS:
        return False
    if diagnosis.growth == "flat":
        has_epochs = recording.epochs or (recording.start and recording.start.epoch_steps)
        is_long_enough = (
            len(recording.epochs) >= _ENOUGH_EPOCHS if has_epochs else recording.main.steps >= _ENOUGH_WITHOUT_EPOCHS
        )
        return is_long_enough and not is_growing_slowly(diagnosis)
    root = diagnosis.causes[0]
    return len(recording.epochs) >= _ENOUGH_EPOCHS or (
        root.holder is not None and root.mechanism != "heap-fragmentation"
    )


def is_growing_slowly(diagnosis: Diagnosis) -> bool:
    return any(s.course == "steady" and s.rate * s.bytes_each >= LEAST_LEAK_PER_STEP for s in diagnosis.harmless)


def _severity(cause: Cause) -> tuple[int, bool, float]:
    size = cause.bytes_per_step if cause.growth == "leak" else cause.total_ceiling_bytes or cause.held_bytes
    return _ORDER.index(cause.growth), cause.mechanism not in _CAUSES_OF_OTHERS, -(size or 0)


def _one_for_each_metric(causes: list[Cause]) -> list[Cause]:
    """A metric keeps predictions and targets in a list each, and one `reset` empties both."""
    merged: dict[object, Cause] = {}
    for cause in sorted(causes, key=_severity):
        holder = cause.holder
        is_list = holder and holder.metric and cause.mechanism == "growing-collection" and cause.growth == "leak"
        first = merged.setdefault(holder.path.rpartition(".")[0] if holder and is_list else id(cause), cause)
        if first is not cause:
            first.held_bytes = (first.held_bytes or 0) + (cause.held_bytes or 0)
            first.bytes_per_step = (first.bytes_per_step or 0) + (cause.bytes_per_step or 0)
            first.names = list(dict.fromkeys((first.names[0], cause.names[0], *first.names)))
    return list(merged.values())


def _abandoned_children(gain: float, rate: float, count: int, code: Code) -> Cause:
    cause = Cause("abandoned-workers", "leak", "workers", "nothing ends them", gain, rate)
    cause.evidence = f"There were {count} child processes by the end."
    if site := code.calling(r"Process|Pool|ProcessPoolExecutor|Popen"):
        targets = [ast.unparse(keyword.value) for keyword in site.node.keywords if keyword.arg == "target"]
        cause.names = [*targets, site.function] if targets else [site.function, called_name(site)]
        cause.locations = [code.location(site.file, site.node.lineno, "started here")]
    return cause


def _with_the_rest_of_the_tree(causes: list[Cause], main: Process, code: Code) -> list[Cause]:
    """Child processes that no DataLoader of ours accounts for, and shared memory that no holder does."""
    trees = [(census.step, census.tree) for census in main.censuses if census.tree]
    if any(cause.mechanism in _OWN_DESCRIPTORS and cause.holder for cause in causes) or main.awaits_epochs:
        return causes
    total = trend(((step, tree.total_bytes) for step, tree in trees), unheld.LEAST_UNNAMED)
    children = trend(((step, len(tree.processes)) for step, tree in trees), 2)
    if children.shape == "rising":
        cause = _abandoned_children(total.gain, total.rate, len(trees[-1][1].processes) - 1, code)
        return [cause, *(other for other in causes if other.mechanism != "open-files")]
    if causes or total.shape != "rising" or trees[-1][1].method != "pss":
        return causes
    shared = trend(((step, tree.shared_bytes) for step, tree in trees), unheld.LEAST_UNNAMED)
    if shared.shape == "rising":
        # CUDA's pinned memory is mapped as shared memory is, and has no descriptor.
        is_pinned = main.descriptors.shape != "rising" and not any(each.workers for each in main.recording.loaders)
        return [
            Cause(
                "pinned-memory" if is_pinned else "kept-worker-batches",
                "leak",
                "main",
                "it shows no sign of slowing",
                shared.gain,
                shared.rate,
            )
        ]
    others = trend(
        ((step, sum(p.own_bytes or 0 for p in tree.processes[1:])) for step, tree in trees), unheld.LEAST_UNNAMED
    )
    if others.shape == "rising" and len(main.recording.epochs) >= _ENOUGH_EPOCHS:
        # A DataLoader's workers were looked into and found level, so only other children can be called a leak.
        growth: Growth = "undecided" if main.recording.workers else "leak"
        reason = "it is in child processes, and no object or allocation that could be seen accounts for it"
        return [Cause("unnamed-growth", growth, "workers", reason, others.gain, others.rate)]
    return causes
