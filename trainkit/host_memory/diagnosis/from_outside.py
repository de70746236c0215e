"""The verdict on a job seen only from outside, by the clock, with no steps, epochs or holders to go on."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from trainkit.host_memory.diagnosis.process import Cause, Growth, Trend, Where, trend
from trainkit.host_memory.diagnosis.verdict import FEWEST_STEPS, Diagnosis
from trainkit.host_memory.following import Watched
from trainkit.run.samples import ProcessSample, TreeSample
from trainkit.units import MiB, format_seconds, plural

FEWEST_SECONDS = 3.0
FEWEST_SAMPLES = 8
LEAST_GROWTH = 16 * MiB  # resident memory wanders by less than this
LEAST_DESCRIPTORS, _LEAST_CHILDREN = 24, 3
_START_UP, _LONGEST_START_UP = 0.25, 0.6  # of a watch that began with the job: imports, the model and the dataset
_START_UP_SECONDS = 20.0
_WINDING_DOWN = 0.25  # of a watch that saw the job end
_LEAST_PLATEAU = 48 * MiB
_LEAST_UNSEEN = 64 * MiB  # of growth that shows from outside, to doubt the observers
_COPIED_SHARE = 0.3


def where_unseen(inside: Diagnosis, watched: Watched) -> Diagnosis:
    """`inside`, unless the observers saw too few steps, or missed growth that shows from outside."""
    is_seen = inside.recording.main.steps >= FEWEST_STEPS
    if watched.program.loop or (is_seen and inside.causes):  # the built-in script has no unseen steps
        return inside
    samples = watched.samples_since_first_step
    seconds = samples[-1].time - samples[0].time if samples else 0
    outside = replace(diagnose(samples, saw_start=True, saw_end=True), recording=inside.recording)
    if is_seen:
        return _overlooked(outside, seconds, watched.is_blind) or inside
    if not (watched.record and watched.record.torch_version):
        return replace(outside, no_holder="no process that imports torch could be looked into")
    outside.no_holder = f"it takes {FEWEST_STEPS} batches from a DataLoader, or backward passes, to look for it"
    may_be_starting = seconds < _START_UP_SECONDS and (watched.is_blind or not watched.ranks)
    looks_healthy = outside.growth in ("flat", "bounded") and all(
        c.mechanism == "unnamed-growth" for c in outside.causes
    )
    if may_be_starting or (looks_healthy and not (watched.record and watched.record.succeeded)):
        doubt = f"the job took {plural(watched.recording.main.steps, 'step')} that could be seen"
        return replace(outside, growth="undecided", causes=[], doubt=doubt)
    return outside


def _overlooked(outside: Diagnosis, seconds: float, is_blind: bool) -> Diagnosis | None:
    """A process that takes no steps has no observer, and neither has one whose observer has failed."""
    if outside.growth != "leak" or (outside.causes[0].bytes_per_second or 0) * seconds < _LEAST_UNSEEN:
        return None
    # Between the low points that the observers see, a sawtooth rises too. So does a job that is warming up.
    if not is_blind or seconds < _START_UP_SECONDS:
        outside.growth = outside.causes[0].growth = "undecided"
    return replace(outside, no_holder="nothing grew in the processes and objects that were looked into")


def is_worker(process: ProcessSample) -> bool:
    return "worker" in process.label


def diagnose(samples: list[TreeSample], saw_start: bool, saw_end: bool) -> Diagnosis:
    samples = _running(samples, saw_start, saw_end)
    seconds = samples[-1].time - samples[0].time if samples else 0
    if len(samples) < FEWEST_SAMPLES or seconds < FEWEST_SECONDS:
        return Diagnosis("undecided", doubt=f"{format_seconds(seconds)} of steady running is too little to tell")

    def curve(read: Callable[[TreeSample], float | None], least: float = LEAST_GROWTH) -> Trend:
        return trend(((sample.time, read(sample)) for sample in samples), least)

    total = curve(lambda sample: sample.total_bytes)
    # Workers that are replaced each epoch take their share of the main process's pages with them.
    main = curve(lambda sample: sum(_resident(p) for p in sample.processes if not is_worker(p)))
    shared = curve(lambda sample: sample.shared_bytes)
    files = curve(lambda sample: sample.most_descriptors, LEAST_DESCRIPTORS)
    children = curve(lambda sample: len(sample.processes), _LEAST_CHILDREN)
    is_main = main.gain + shared.gain >= total.gain / 2 or children.shape == "rising"
    where: Where = "main" if is_main else "workers"

    def verdict(growth: Growth, reason: str, mechanism: str = "unnamed-growth") -> Diagnosis:
        rate = total.rate if total.shape in ("rising", "slowing") else None
        cause = Cause(mechanism, growth, where, reason, total.gain, bytes_per_second=rate)
        if growth == "leak":
            cause.evidence = (
                "From outside, a cache or pool that is still filling looks the same: watch for over an epoch."
            )
        return Diagnosis(growth, [cause])

    workers = _by_worker(samples)
    if total.shape in ("rising", "slowing") and where == "workers" and _only_copies(workers, total.rise):
        reason = (
            "the workers' RSS is level while their private memory grows, so it stops at the size of what they share"
        )
        return verdict("bounded", reason, "copy-on-access")
    if children.shape == "rising":
        return verdict("leak", "child processes are started and never end", "abandoned-workers")
    if files.shape == "rising":
        mechanism = "kept-worker-batches" if shared.gain >= MiB else "open-files"
        return verdict("leak", "the number of open files rises steadily", mechanism)
    if total.shape == "rising":
        return verdict("leak", "it rose steadily for the whole watch")
    if total.shape in ("slowing", "unclear"):
        return verdict(
            "undecided", "it is slowing" if total.shape == "slowing" else "it began to rise late in the watch"
        )
    ended = [worker for worker in workers if worker[-1].pid not in {process.pid for process in samples[-1].processes}]
    grown = sorted(_own(worker[-1]) - _own(worker[1]) for worker in ended if len(worker) > 2)
    if grown and grown[len(grown) // 2] >= LEAST_GROWTH:
        held = max(grown) * max(map(_worker_count, samples))
        cause = Cause("unnamed-growth", "bounded", "workers", "each worker grows until it is replaced", held)
        return Diagnosis("bounded", [cause])
    if total.shape == "levelled" and total.gain >= _LEAST_PLATEAU:
        return verdict("bounded", "it rose and then levelled off")
    return Diagnosis("flat")


def _running(samples: list[TreeSample], saw_start: bool, saw_end: bool) -> list[TreeSample]:
    """Without start-up, and without the fall as the job exits, which would hide that its floor had risen."""
    if len(samples) < 2:
        return samples
    start, span = samples[0].time, samples[-1].time - samples[0].time
    if saw_end:
        last = max(
            (s for s in samples if s.time >= start + (1 - _WINDING_DOWN) * span), key=lambda s: (s.total_bytes, s.time)
        )
        samples = [sample for sample in samples if sample.time <= last.time]
    if saw_start:
        # Libraries are mapped files, so imports are over when those stop arriving.
        mapped = [sum(p.mapped_bytes or 0 for p in sample.processes if not is_worker(p)) for sample in samples]
        loaded = next(s.time for s, size in zip(samples, mapped, strict=True) if size >= 0.9 * max(mapped))
        begin = max(start + _START_UP * span, min(loaded, start + _LONGEST_START_UP * span))
        samples = [sample for sample in samples if sample.time >= begin]
    return samples


def _own(process: ProcessSample) -> int:
    return process.rss_bytes if process.own_bytes is None else process.own_bytes


def _resident(process: ProcessSample) -> int:
    return process.rss_bytes - (process.mapped_bytes or 0)


def _worker_count(sample: TreeSample) -> int:
    return sum(map(is_worker, sample.processes))


def _by_worker(samples: list[TreeSample]) -> list[list[ProcessSample]]:
    workers = defaultdict(list)
    for sample in samples:
        for process in filter(is_worker, sample.processes):
            workers[process.pid].append(process)
    return list(workers.values())


def _only_copies(workers: list[list[ProcessSample]], rise: float) -> bool:
    allocated = sum(_resident(worker[-1]) - _resident(worker[len(worker) // 5]) for worker in workers)
    return bool(workers) and allocated < _COPIED_SHARE * rise
