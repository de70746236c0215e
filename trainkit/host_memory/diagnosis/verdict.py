"""Combines the evidence from all processes into one diagnosis, and estimates when a resource runs out."""

from dataclasses import dataclass, field, replace

from trainkit.host_memory.diagnosis import holders, without_holder
from trainkit.host_memory.diagnosis.code import Code
from trainkit.host_memory.diagnosis.growth import (
    ENOUGH_EPOCHS,
    LEAST_DESCRIPTORS,
    LEAST_LEAK,
    LEAST_LEAK_PER_STEP,
    Cause,
    Growth,
    Process,
    Suspect,
    processes,
    trend,
)
from trainkit.host_memory.records import HeapRecording
from trainkit.run.history import Placed
from trainkit.run.samples import HostLimits
from trainkit.units import MiB, format_seconds

FEWEST_STEPS = 16
_ENOUGH_STEPS, _ENOUGH_WITHOUT_EPOCHS = 200, 4_000
_ORDER: list[Growth] = ["leak", "undecided", "bounded"]
_CAUSES_OF_OTHERS = ("piled-up-hooks", "abandoned-threads")  # each hook or thread may make other holders grow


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
    diagnosis = Diagnosis("flat", recording=recording)
    for process in processes(recording):
        if process.log.gauges:
            _add_process(diagnosis, process, second, is_final)
    diagnosis.causes = without_holder.with_process_tree(_one_for_each_metric(diagnosis.causes), recording)
    diagnosis.causes.sort(key=_severity)
    if recording.main.steps < FEWEST_STEPS:
        diagnosis.causes = [cause for cause in diagnosis.causes if cause.growth == "bounded"]
        diagnosis.doubt = f"trainkit needs at least {FEWEST_STEPS} steps to tell a leak from warm-up"
    if diagnosis.causes:
        diagnosis.growth, diagnosis.doubt = diagnosis.causes[0].growth, ""
    elif diagnosis.doubt:
        diagnosis.growth = "undecided"
    return diagnosis


def _add_process(diagnosis: Diagnosis, process: Process, second: HeapRecording | None, is_final: bool) -> None:
    code, causes = diagnosis.code, []
    found = holders.suspects(process, code)
    for candidate in found:
        if cause := holders.judge(candidate, process, code):
            causes.append(cause)
            continue
        diagnosis.harmless.append(candidate)
        if holders.is_too_early_for(candidate, process):
            label = candidate.holder.label
            diagnosis.doubt = f"`{label}` is growing, but the run was too short to tell whether that matters"
    others = without_holder.causes_beside(causes, found, process, code)
    explained = (without_holder.explain(c, process, second) if is_final and c.needs_tracing else c for c in others)
    diagnosis.causes += [*causes, *filter(None, explained)]
    if process.log.scans and process.log.scans[0].private_bytes is None and without_holder.copyable(process, code):
        diagnosis.doubt = "the workers may be copying the dataset, and this system cannot measure that"


def is_settled(diagnosis: Diagnosis, recording: HeapRecording) -> bool:
    """Whether more steps are unlikely to change the verdict."""
    if diagnosis.growth == "undecided" or recording.main.steps < _ENOUGH_STEPS:
        return False
    if diagnosis.growth == "flat":
        is_long_enough = len(recording.epochs) >= ENOUGH_EPOCHS or (
            not recording.has_epochs and recording.main.steps >= _ENOUGH_WITHOUT_EPOCHS
        )
        return is_long_enough and not is_growing_slowly(diagnosis)
    root = diagnosis.causes[0]
    return len(recording.epochs) >= ENOUGH_EPOCHS or (
        root.holder is not None and root.mechanism != "heap-fragmentation"
    )


def is_level(diagnosis: Diagnosis) -> bool:
    """Whether so little has grown that a run of three times the length would still find no leak."""
    recording = diagnosis.recording
    if diagnosis.growth != "flat" or recording.main.steps < 4 * FEWEST_STEPS or is_growing_slowly(diagnosis):
        return False
    is_covered = not recording.has_epochs or len(recording.epochs) >= ENOUGH_EPOCHS
    return is_covered and all(process.live.rise < LEAST_LEAK / 4 for process in processes(recording))


def is_growing_slowly(diagnosis: Diagnosis) -> bool:
    return any(each.course == "steady" and each.bytes_per_step >= LEAST_LEAK_PER_STEP for each in diagnosis.harmless)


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


@dataclass(frozen=True)
class TimeLeft:
    resource: str  # machine, cgroup, shared-memory, descriptors or gpu
    seconds: float

    def __str__(self) -> str:
        what = {
            "machine": "this machine's memory runs out",
            "cgroup": "the job's memory limit (its cgroup) is reached",
            "shared-memory": "shared memory (/dev/shm) runs out",
            "descriptors": "the limit on open files is reached",
            "gpu": "the GPU's memory runs out",
        }
        return f"At this rate, {what[self.resource]} in about {format_seconds(self.seconds)}."


def time_left_of(
    diagnosis: Diagnosis, placed: list[Placed], seconds: float, limits: HostLimits, ranks: int
) -> TimeLeft | None:
    """`placed` spans `seconds`, and `limits` were read at its start."""
    if not (diagnosis.causes and placed and seconds):
        return None
    first, peak = placed[0][1], max((sample for _, sample in placed), key=lambda sample: sample.total_bytes)
    recording, gpu_rate, gauge = diagnosis.recording, 0.0, None
    if diagnosis.no_holder:
        speed = 1.0
        file_rate = trend(((x, sample.most_descriptors) for x, sample in placed), LEAST_DESCRIPTORS).steady_rate
    else:  # the observers' readings are closer together
        speed, gauge = recording.main.steps / seconds, recording.main.gauges[-1]
        file_rate = max(process.descriptors.steady_rate / process.copies for process in processes(recording))
        gpu_rate = trend(((each.step, each.cuda_allocated_bytes) for each in recording.main.gauges), MiB).steady_rate
    host_rate = max(0, diagnosis.bytes_per_second(seconds) - gpu_rate * speed * len(diagnosis.causes[0].ranks))
    shared_rate = trend(((x, sample.shared_bytes) for x, sample in placed), MiB).steady_rate
    taken = peak.total_bytes * ranks - first.total_bytes
    shared = (peak.shared_bytes or 0) * ranks - (first.shared_bytes or 0)
    files = max(sample.most_descriptors or 0 for _, sample in placed)
    memory = "machine" if limits.usable_bytes == limits.available_bytes else "cgroup"
    budgets = [  # for each resource: its limit, how much of it has been used, and the growth per second
        (memory, limits.usable_bytes, taken, host_rate * ranks),
        ("shared-memory", limits.shm_available_bytes, shared, shared_rate * speed * ranks),
        ("descriptors", limits.descriptor_limit, files, file_rate * speed),
    ]
    if gauge:
        budgets.append(("gpu", gauge.cuda_total_bytes, gauge.cuda_allocated_bytes or 0, gpu_rate * speed))
    ends = [
        TimeLeft(resource, max(0, room - used) / rate)
        for resource, room, used, rate in budgets
        if room is not None and room >= 0 and rate > 0
    ]
    return min(ends, key=lambda end: end.seconds, default=None)
