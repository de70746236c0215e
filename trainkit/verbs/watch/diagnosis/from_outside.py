"""The verdict on a job seen only from outside, by the clock, with no steps, epochs or holders to go on."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from trainkit.meters.samples import ProcessSample, TreeSample
from trainkit.units import MiB, format_seconds
from trainkit.verbs.watch.diagnosis.cause import Growth, Where
from trainkit.verbs.watch.diagnosis.trend import Trend, trend

FEWEST_SECONDS = 3.0
FEWEST_SAMPLES = 8
LEAST_GROWTH = 16 * MiB  # resident memory wanders by less than this
_START_UP = 0.25  # of a watch that began with the job: imports, and building the model and the dataset
_LEAST_PLATEAU = 48 * MiB
_COPIED_SHARE = 0.3


@dataclass(frozen=True)
class Outside:
    growth: Growth
    reason: str = ""
    where: Where | None = None
    mechanism: str = "unnamed-growth"
    grown_bytes: float | None = None
    memory: Trend = Trend("flat")  # rates are per second
    shared: Trend = Trend("flat")
    descriptors: Trend = Trend("flat")


def is_worker(process: ProcessSample) -> bool:
    return "worker" in process.label


def diagnose(samples: list[TreeSample], saw_start: bool, saw_end: bool) -> Outside:
    samples = _running(samples, saw_start, saw_end)
    seconds = samples[-1].time - samples[0].time if samples else 0
    if len(samples) < FEWEST_SAMPLES or seconds < FEWEST_SECONDS:
        return Outside("undecided", f"{format_seconds(seconds)} of steady running is too little to tell")

    def curve(read: Callable[[TreeSample], float | None], least: float = LEAST_GROWTH) -> Trend:
        return trend(((sample.time, read(sample)) for sample in samples), least)

    total = curve(lambda sample: sample.total_bytes)
    # Workers that are replaced each epoch take their share of the main process's pages with them.
    main = curve(lambda sample: sum(_resident(p) for p in sample.processes if not is_worker(p)))
    shared = curve(lambda sample: sample.shared_bytes)
    files = curve(lambda sample: max((p.descriptors or 0 for p in sample.processes), default=None), 24)
    children = curve(lambda sample: len(sample.processes), 3)
    is_main = main.gain + shared.gain >= total.gain / 2 or children.shape == "rising"
    where: Where = "main" if is_main else "workers"

    def verdict(growth: Growth, reason: str, mechanism: str = "unnamed-growth") -> Outside:
        return Outside(growth, reason, where, mechanism, total.gain, total, shared, files)

    lives = _worker_lives(samples)
    if total.shape in ("rising", "slowing") and where == "workers" and _only_copies(lives, total.rise):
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
    ended = [life for life in lives if life[-1].pid not in {process.pid for process in samples[-1].processes}]
    grown = sorted(_own(life[-1]) - _own(life[1]) for life in ended if len(life) > 2)
    if grown and grown[len(grown) // 2] >= LEAST_GROWTH:
        reason = "each worker grows until it is replaced"
        return Outside("bounded", reason, "workers", grown_bytes=max(grown) * max(map(_worker_count, samples)))
    if total.shape == "levelled" and total.gain >= _LEAST_PLATEAU:
        return verdict("bounded", "it rose and then levelled off")
    return Outside("flat")


def _running(samples: list[TreeSample], saw_start: bool, saw_end: bool) -> list[TreeSample]:
    """Without start-up, and without the fall as the job exits, which would hide that its floor had risen."""
    if len(samples) < 2:
        return samples
    start, span = samples[0].time, samples[-1].time - samples[0].time
    if saw_end:
        last = max((s for s in samples if s.time >= start + 0.75 * span), key=lambda s: (s.total_bytes, s.time))
        samples = [sample for sample in samples if sample.time <= last.time]
    if saw_start:
        # Libraries are mapped files, so imports are over when those stop arriving.
        mapped = [sum(p.mapped_bytes or 0 for p in sample.processes if not is_worker(p)) for sample in samples]
        loaded = next(s.time for s, size in zip(samples, mapped, strict=True) if size >= 0.9 * max(mapped))
        begin = max(start + _START_UP * span, min(loaded, start + 0.6 * span))
        samples = [sample for sample in samples if sample.time >= begin]
    return samples


def _own(process: ProcessSample) -> int:
    return process.rss_bytes if process.own_bytes is None else process.own_bytes


def _resident(process: ProcessSample) -> int:
    return process.rss_bytes - (process.mapped_bytes or 0)


def _worker_count(sample: TreeSample) -> int:
    return sum(map(is_worker, sample.processes))


def _worker_lives(samples: list[TreeSample]) -> list[list[ProcessSample]]:
    lives = defaultdict(list)
    for sample in samples:
        for process in filter(is_worker, sample.processes):
            lives[process.pid].append(process)
    return list(lives.values())


def _only_copies(lives: list[list[ProcessSample]], rise: float) -> bool:
    allocated = sum(_resident(life[-1]) - _resident(life[len(life) // 5]) for life in lives)
    return bool(lives) and allocated < _COPIED_SHARE * rise
