"""Combines the evidence from all processes into one diagnosis."""

import ast
from dataclasses import dataclass, field, replace

from trainkit.host_memory.diagnosis import holders, without_holder
from trainkit.host_memory.diagnosis.candidates import Suspect, candidates
from trainkit.host_memory.diagnosis.code import Code, called_name
from trainkit.host_memory.diagnosis.process import LEAST_LEAK_PER_STEP, Cause, Growth, Process, processes, trend
from trainkit.host_memory.records import HeapRecording

FEWEST_STEPS = 16
_ENOUGH_EPOCHS = 3
_ENOUGH_STEPS, _ENOUGH_WITHOUT_EPOCHS = 200, 4_000
_ORDER: list[Growth] = ["leak", "undecided", "bounded"]
_CAUSES_OF_OTHERS = ("piled-up-hooks", "abandoned-threads")  # each hook or thread may make other holders grow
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
    harmless: list[Suspect] = field(default_factory=list)  # holders that grew too little to report
    doubt: str = ""  # why the verdict is `undecided` when there is no cause to say so
    recording: HeapRecording = field(default_factory=HeapRecording)  # of the rank that has the worst cause
    no_holder: str = ""  # set for a job that was seen only from outside: why no holder can be named

    @property
    def code(self) -> Code:
        return Code(self.recording.sources)

    @property
    def bytes_per_step(self) -> float:
        """The growth of one rank. It adds up the causes that have the same kind of growth as the worst."""
        return sum(cause.bytes_per_step or 0 for cause in self.causes if cause.growth == self.causes[0].growth)

    def bytes_per_second(self, seconds: float) -> float:
        """The growth of all ranks together, if the steps took `seconds`."""
        if not self.causes or not seconds:
            return 0
        root = self.causes[0]
        return root.bytes_per_second or self.bytes_per_step * len(root.ranks) * self.recording.main.steps / seconds

    @property
    def needs_tracing(self) -> bool:
        return any(cause.needs_tracing for cause in self.causes)


def diagnose_ranks(
    ranks: list[HeapRecording], second: HeapRecording | None = None, *, is_final: bool = True
) -> Diagnosis:
    """Diagnose each rank, and merge the results. A cause that several ranks have is listed once."""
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
    """`second` is the traced run, if there was one. Without `is_final`, causes that need tracing stay as they are."""
    code = Code(recording.sources)
    diagnosis = Diagnosis("flat", recording=recording)
    for process in processes(recording):
        if not process.log.gauges:
            continue
        found = holders.with_hidden_bytes(holders.without_graph_sources(candidates(process), code), process)
        judged = [(candidate, holders.judge(candidate, process, code)) for candidate in found]
        causes = [cause for _, cause in judged if cause]
        diagnosis.harmless += [candidate for candidate, cause in judged if cause is None]
        if early := [each for each, cause in judged if cause is None and holders.is_too_early_for(each, process)]:
            diagnosis.doubt = (
                f"`{early[0].holder.label}` is growing, but the run was too short to tell whether that matters"
            )
        unnamed = without_holder.unexplained(process, found)
        others = [unnamed, without_holder.copy_on_access(process, code), without_holder.gpu_cache(process)]
        if not any(cause.mechanism == "pinned-memory" for cause in causes):
            others.append(without_holder.pinned_memory(process))
        if not any(cause.growth == "leak" for cause in causes) and unnamed is None:
            resident = without_holder.resident_only(process, found, code)
            others.append(None if causes and resident and resident.holder is None else resident)
        if not any(cause.mechanism in _OWN_DESCRIPTORS for cause in causes):
            others.append(without_holder.descriptors(process))
        if is_final:
            others = [without_holder.explain(c, process, second) if c and c.needs_tracing else c for c in others]
        diagnosis.causes += causes + [cause for cause in others if cause]
        if process.log.scans and process.log.scans[0].private_bytes is None and without_holder.copyable(process, code):
            diagnosis.doubt = "the workers may be copying the dataset, and this system cannot measure that"
    diagnosis.causes = _with_process_tree(
        _one_for_each_metric(diagnosis.causes), Process(recording.main, recording), code
    )
    diagnosis.causes.sort(key=_severity)
    if recording.main.steps < FEWEST_STEPS:
        diagnosis.causes = [cause for cause in diagnosis.causes if cause.growth == "bounded"]
        diagnosis.doubt = f"trainkit needs at least {FEWEST_STEPS} steps to tell a leak from warm-up"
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
        is_long_enough = len(recording.epochs) >= _ENOUGH_EPOCHS or (
            not recording.has_epochs and recording.main.steps >= _ENOUGH_WITHOUT_EPOCHS
        )
        return is_long_enough and not is_growing_slowly(diagnosis)
    root = diagnosis.causes[0]
    return len(recording.epochs) >= _ENOUGH_EPOCHS or (
        root.holder is not None and root.mechanism != "heap-fragmentation"
    )


def is_growing_slowly(diagnosis: Diagnosis) -> bool:
    return any(
        each.course == "steady" and each.rate * each.bytes_each >= LEAST_LEAK_PER_STEP for each in diagnosis.harmless
    )


def _severity(cause: Cause) -> tuple[int, bool, float]:
    size = cause.bytes_per_step if cause.growth == "leak" else cause.total_ceiling_bytes or cause.held_bytes
    return _ORDER.index(cause.growth), cause.mechanism not in _CAUSES_OF_OTHERS, -(size or 0)


def _one_for_each_metric(causes: list[Cause]) -> list[Cause]:
    """Merge the lists of one metric, such as its predictions and targets, because one `reset` empties them all."""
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
    cause = Cause("abandoned-workers", "leak", "workers", "nothing ends these processes", gain, rate)
    cause.evidence = f"There were {count} child processes by the end."
    if site := code.calling(r"Process|Pool|ProcessPoolExecutor|Popen"):
        targets = [ast.unparse(keyword.value) for keyword in site.node.keywords if keyword.arg == "target"]
        cause.names = [*targets, site.function] if targets else [site.function, called_name(site)]
        cause.locations = [code.location(site.file, site.node.lineno, "started here")]
    return cause


def _with_process_tree(causes: list[Cause], main: Process, code: Code) -> list[Cause]:
    """Add the causes that show only in the whole process tree: other child processes, and shared memory."""
    trees = [(scan.step, scan.tree) for scan in main.scans if scan.tree]
    if any(cause.mechanism in _OWN_DESCRIPTORS and cause.holder for cause in causes) or main.recording.awaits_epochs:
        return causes
    total = trend(((step, tree.total_bytes) for step, tree in trees), without_holder.LEAST_UNNAMED)
    children = trend(((step, len(tree.processes)) for step, tree in trees), 2)
    if children.shape == "rising":
        cause = _abandoned_children(total.gain, total.rate, len(trees[-1][1].processes) - 1, code)
        return [cause, *(other for other in causes if other.mechanism != "open-files")]
    if causes or total.shape != "rising" or trees[-1][1].method != "pss":
        return causes
    shared = trend(((step, tree.shared_bytes) for step, tree in trees), without_holder.LEAST_UNNAMED)
    if shared.shape == "rising":
        # The system counts CUDA's pinned memory as shared memory, but it has no file descriptor.
        is_pinned = main.descriptors.shape != "rising" and not any(each.workers for each in main.recording.loaders)
        mechanism = "pinned-memory" if is_pinned else "kept-worker-batches"
        return [Cause(mechanism, "leak", "main", "it is not slowing down", shared.gain, shared.rate)]
    others = trend(
        ((step, sum(p.own_bytes or 0 for p in tree.processes[1:])) for step, tree in trees),
        without_holder.LEAST_UNNAMED,
    )
    if others.shape == "rising" and len(main.recording.epochs) >= _ENOUGH_EPOCHS:
        # Nothing grew inside the DataLoader's workers, so only growth in other children is surely a leak.
        growth: Growth = "undecided" if main.recording.workers else "leak"
        reason = "it is in child processes, where trainkit found no object that holds it"
        return [Cause("unnamed-growth", growth, "workers", reason, others.gain, others.rate)]
    return causes
