"""Diagnoses a job that is seen only from outside. It uses time, because steps and holders are not known."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from trainkit.host_memory.diagnosis.growth import LEAST_DESCRIPTORS, Cause, Growth, Trend, Where, trend
from trainkit.host_memory.diagnosis.verdict import FEWEST_STEPS, Diagnosis
from trainkit.host_memory.following import Watched
from trainkit.run.samples import ProcessSample, TreeSample
from trainkit.units import MiB, format_seconds, plural

FEWEST_SECONDS = 3.0
FEWEST_SAMPLES = 8
LEAST_GROWTH = 16 * MiB  # resident memory normally varies by less than this
_LEAST_CHILDREN = 3
_START_UP, _LONGEST_START_UP = 0.25, 0.6  # shares of the run that may be imports and other set-up
_START_UP_SECONDS = 20.0
_SHUTDOWN = 0.25  # the share of the run in which a job may be exiting
_LEAST_PLATEAU = 48 * MiB
LEAST_UNSEEN = 64 * MiB  # this much growth from outside overrules observers that saw none
_COPIED_SHARE = 0.3


def where_unseen(inside: Diagnosis, watched: Watched) -> Diagnosis:
    """Return `inside`, unless the observers saw too few steps, or missed growth that is visible from outside."""
    is_seen = inside.recording.main.steps >= FEWEST_STEPS
    if watched.program.loop or (is_seen and inside.causes):  # the built-in script has no unseen steps
        return inside
    samples = watched.samples_since_first_step
    seconds = samples[-1].time - samples[0].time if samples else 0
    outside = replace(diagnose(samples, saw_start=True, saw_end=True), recording=inside.recording)
    if is_seen:
        return _overlooked(outside, seconds, watched.observer_failed) or inside
    if not (watched.record and watched.record.torch_version):
        return replace(outside, no_holder="trainkit could not inspect any process that imports torch")
    outside.no_holder = f"the search needs at least {FEWEST_STEPS} batches from a DataLoader, or backward passes"
    may_be_starting = seconds < _START_UP_SECONDS and (watched.observer_failed or not watched.ranks)
    looks_healthy = outside.growth in ("flat", "bounded") and all(
        c.mechanism == "unnamed-growth" for c in outside.causes
    )
    if may_be_starting or (looks_healthy and not watched.succeeded):
        doubt = f"trainkit saw only {plural(watched.recording.main.steps, 'step')} of the job"
        return replace(outside, growth="undecided", causes=[], doubt=doubt)
    return outside


def _overlooked(outside: Diagnosis, seconds: float, observer_failed: bool) -> Diagnosis | None:
    """Find growth in a process that takes no steps, or whose observer has failed."""
    if outside.growth != "leak" or (outside.causes[0].bytes_per_second or 0) * seconds < LEAST_UNSEEN:
        return None
    # Memory also rises during warm-up, and between two points at which it is freed.
    if not observer_failed or seconds < _START_UP_SECONDS:
        outside.growth = outside.causes[0].growth = "undecided"
    return replace(outside, no_holder="nothing grew in the processes and objects that trainkit could inspect")


def is_worker(process: ProcessSample) -> bool:
    return "worker" in process.label


def diagnose(samples: list[TreeSample], saw_start: bool, saw_end: bool) -> Diagnosis:
    samples = _running(samples, saw_start, saw_end)
    seconds = samples[-1].time - samples[0].time if samples else 0
    if len(samples) < FEWEST_SAMPLES or seconds < FEWEST_SECONDS:
        return Diagnosis("undecided", doubt=f"the job ran for only {format_seconds(seconds)} after its start-up")

    def curve(read: Callable[[TreeSample], float | None], least: float = LEAST_GROWTH) -> Trend:
        return trend(((sample.time, read(sample)) for sample in samples), least)

    total = curve(lambda sample: sample.total_bytes)
    # Use RSS for the main process, because its share of shared pages changes when workers are replaced.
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
            cause.evidence = "A cache that is still filling looks the same, so watch more than one epoch."
        return Diagnosis(growth, [cause])

    workers = _by_worker(samples)
    if total.shape in ("rising", "slowing") and where == "workers" and _only_copies(workers, total.rise):
        reason = "it stops when each worker has its own copy of the memory that they share"
        return verdict("bounded", reason, "copy-on-access")
    if children.shape == "rising":
        return verdict("leak", "child processes are started and never end", "abandoned-workers")
    if files.shape == "rising":
        mechanism = "kept-worker-batches" if shared.gain >= MiB else "open-files"
        return verdict("leak", "the number of open files rises steadily", mechanism)
    if total.shape == "rising":
        return verdict("leak", "it rose steadily for the whole watch")
    if total.shape in ("slowing", "unclear"):
        return verdict("undecided", "it is slowing down" if total.shape == "slowing" else "it began late in the run")
    ended = [worker for worker in workers if worker[-1].pid not in {process.pid for process in samples[-1].processes}]
    grown = sorted(_own(worker[-1]) - _own(worker[1]) for worker in ended if len(worker) > 2)
    if grown and grown[len(grown) // 2] >= LEAST_GROWTH:
        held = max(grown) * max(map(_worker_count, samples))
        cause = Cause("unnamed-growth", "bounded", "workers", "each worker grows until it is replaced", held)
        return Diagnosis("bounded", [cause])
    if total.shape == "levelled" and total.gain >= _LEAST_PLATEAU:
        return verdict("bounded", "it has stopped growing")
    return Diagnosis("flat")


def _running(samples: list[TreeSample], saw_start: bool, saw_end: bool) -> list[TreeSample]:
    """Drop the samples of start-up and of the exit. The fall at the exit would hide a rising floor."""
    if len(samples) < 2:
        return samples
    start, span = samples[0].time, samples[-1].time - samples[0].time
    if saw_end:
        last = max(
            (s for s in samples if s.time >= start + (1 - _SHUTDOWN) * span), key=lambda s: (s.total_bytes, s.time)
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
