"""Diagnosis on records alone, with no processes."""

import random
from dataclasses import replace

import pytest

from trainkit.host_memory.diagnosis import from_outside
from trainkit.host_memory.diagnosis.code import Code
from trainkit.host_memory.diagnosis.growth import Cause, trend
from trainkit.host_memory.diagnosis.verdict import Diagnosis, diagnose, time_left_of
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import EpochEnd, Gauge, HeapRecording, Holder, LoaderSettings, Scan, Start
from trainkit.inject.journal import Journal
from trainkit.run.following import JournalReader
from trainkit.run.history import MOST_POINTS, keep_sample
from trainkit.run.records import Job, JobRecord
from trainkit.run.samples import HostLimits, ProcessSample, TreeSample
from trainkit.units import GiB, KiB, MiB

pytestmark = pytest.mark.quick

LIMITS = HostLimits(16 * GiB, 10 * GiB, None, None, GiB, GiB, 1024)


def shape(height, steps=400):
    return trend(((step, height(step)) for step in range(steps)), least=4).shape


@pytest.mark.parametrize(
    ("height", "expected"),
    [
        (lambda x: x, "rising"),
        (lambda x: x // 100 * 50, "rising"),
        (lambda x: x // 134 * 50, "rising"),
        (lambda x: x / 4 + x % 50 * 4, "rising"),
        (lambda x: min(x, 100), "levelled"),
        (lambda x: min(x, 300), "levelled"),
        (lambda x: 100 - 100 * 0.99**x, "slowing"),
        (lambda x: max(x, 230), "unclear"),
        (lambda x: x / 1000, "flat"),
    ],
)
def test_shapes(height, expected):
    assert shape(height) == expected


def test_no_sawtooth_or_noise_is_rising_however_it_is_sampled():
    chance = random.Random(0)
    for period in range(3, 300):
        steps = sorted(chance.sample(range(400), 100))
        assert trend(((step, step % period * 100 / period) for step in steps), 4).shape != "rising", period
        assert trend(((step, chance.uniform(0, 100)) for step in steps), 4).shape != "rising"


def recording(items, *, kind="sequence", each=64 * KiB, epochs=4, source="", live=None, **fields):
    """A main process with 100 steps to an epoch, whose `kept` has `items(step)` items."""
    record = HeapRecording(start=Start(100, epochs, LIMITS), sources={"train.py": source})
    record.loaders.append(LoaderSettings(0, False, True, None, 100, 800))
    for step in range(1, 100 * epochs + 1):
        count = items(step)
        heap = GiB + (live(step) if live else count * each)
        gauge = Gauge(step, step, heap, heap, heap)
        if step in (2, 8, 16, 32, 64) or step % 50 == 0:
            holder = Holder("kept", "kept", "kept", kind, count, count * each, count * each, **fields)
            record.add(record.main, Scan(step, {"kept": holder} if count else {}, gauge, step % 100 == 0))
        else:
            record.add(record.main, gauge)
        if step % 100 == 0:
            record.add(record.main, EpochEnd(step, step))
    return record


FLUSHED = "def step(x):\n    kept.append(x)\n    if due():\n        kept.clear()\n"
ONCE = "def step(x):\n    if not full:\n        kept.append(x)\n"
NEVER_RESET = "def step(x):\n    kept.append(x)\ndef reset():\n    kept.clear()\n"


@pytest.mark.parametrize(
    ("record", "growth"),
    [
        (recording(lambda step: step), "leak"),
        (recording(lambda step: step // 100 * 50), "leak"),
        (recording(lambda step: step, source=NEVER_RESET), "leak"),
        (recording(lambda step: step, source=NEVER_RESET, epochs=1), "undecided"),
        (recording(lambda step: step, source=ONCE, epochs=1), "undecided"),
        (recording(lambda step: step, source=FLUSHED), "undecided"),
        (recording(lambda step: step, kind="mapping", epochs=1), "undecided"),
        (recording(lambda step: step, kind="mapping", epochs=1, float_keys=True), "leak"),
        (recording(lambda step: step, kind="mapping", largest_index=399), "leak"),
        (recording(lambda step: step, cap=5000), "bounded"),
        (recording(lambda step: min(8 * step, 800), kind="mapping"), "bounded"),
        (recording(lambda step: step, each=32), "flat"),
        (recording(lambda step: min(step, 5), each=20 * MiB), "flat"),
        (recording(lambda step: (step - 1) % 100 + 1, each=MiB), "flat"),
        (recording(lambda step: step, live=lambda step: 0), "flat"),
        (recording(lambda step: 0, live=lambda step: step * MiB), "undecided"),  # it needs the closer look
    ],
)
def test_verdicts(record, growth):
    assert diagnose(record).growth == growth


def test_a_holder_that_grows_fast_is_not_called_flat_because_the_run_was_short():
    record = recording(lambda step: step, epochs=1)
    record.epochs, record.main.gauges = [], record.main.gauges[:18]
    record.main.scans = [scan for scan in record.main.scans if scan.step <= 18]
    diagnosis = diagnose(record)
    assert diagnosis.growth == "undecided" and "`kept`" in diagnosis.doubt


def test_a_heap_that_outgrows_what_is_in_use_is_blamed_on_the_small_tensors_kept():
    record = recording(lambda step: step, each=2 * KiB, traits=frozenset({"array"}))
    assert diagnose(record).growth == "flat"
    sizes = ((gauge, GiB + gauge.step * MiB) for gauge in record.main.gauges)
    record.main.gauges = [replace(gauge, resident_bytes=size, heap_total_bytes=size) for gauge, size in sizes]
    (cause,) = diagnose(record).causes
    assert (cause.growth, cause.mechanism, cause.names) == ("leak", "heap-fragmentation", ["kept"])


def test_a_cache_that_is_filling_ever_more_slowly_has_its_size_estimated():
    (cause,) = diagnose(recording(lambda step: round(5000 * (1 - 0.75 ** (step / 100))), kind="mapping")).causes
    assert (cause.growth, cause.projected) == ("bounded", True)
    assert cause.ceiling_bytes == pytest.approx(5000 * 64 * KiB, rel=0.1)


@pytest.mark.parametrize(
    ("body", "cap"),
    [
        ("self.pool.append(x)\n  if len(self.pool) > self.size: self.pool.pop(0)", 500),
        ("self.pool.append(x)\n  while 2 * LIMIT < len(self.pool): del self.pool[0]", 600),
        ("if len(self.pool) < 400: self.pool.append(x)\n  else: self.pool[0] = x", 400),
        ("self.pool.append(x)\n  if len(self.pool) < 400: return x", None),
        ("self.pool.append(x)\n  if len(self.pool) > 10: self.pool.pop()", None),  # it has 100, so that never runs
        ("self.pool.append(x)\n  if len(self.pool) > unknown(): self.pool.pop()", None),
    ],
)
def test_caps_written_by_hand(body, cap):
    code = Code({"train.py": f"class Patches:\n def add(self, x):\n  {body}\n"})
    holder = Holder("patches.pool", "Patches.pool", "pool", "sequence", 100)
    assert code.cap(holder, {"Patches.size": 500, "Other.size": 7, "LIMIT": 300}) == cap


def time_left(limits, bytes_per_second, shared=0, files=0):
    """After a watch of 10 s, in which the job took 2 GiB. `shared` and `files` are its growth per second."""
    placed = []
    for second in range(11):
        own = 2 * GiB * bool(second) - shared * second
        process = ProcessSample(1, 0, "main", True, own, own, shared * second, 24 + files * second, 1)
        placed.append((second, TreeSample(second, [process], "pss")))
    cause = Cause("unnamed-growth", "leak", "main", "", bytes_per_second=bytes_per_second)
    return time_left_of(Diagnosis("leak", [cause], no_holder="from outside"), placed, 10, limits, ranks=1)


def test_what_runs_out_first():
    assert time_left(LIMITS, MiB).seconds == 8 * 1024
    assert time_left(LIMITS, MiB, shared=MiB).resource == "shared-memory"
    assert time_left(LIMITS, MiB, shared=MiB, files=10).seconds == 90
    in_cgroup = HostLimits(16 * GiB, 10 * GiB, 2 * GiB, GiB, None, None, -1)
    assert time_left(in_cgroup, MiB, shared=MiB, files=10).resource == "cgroup"
    assert time_left(LIMITS, 0) is None


def tree(second, main=0, worker=0, copied=0, worker_pid=2):
    processes = [
        ProcessSample(1, 0, "main", True, GiB + main, GiB + main, 0, 10, 2, 0),
        ProcessSample(worker_pid, 1, "worker 0", False, GiB + worker + copied, 2 * GiB + worker, 0, 10, 2, 0),
    ]
    return TreeSample(second, processes, "pss")


@pytest.mark.parametrize(
    ("sample", "growth", "where"),
    [
        (lambda s: tree(s, main=s * MiB), "leak", "main"),
        (lambda s: tree(s, worker=s * MiB), "leak", "workers"),
        (lambda s: tree(s, copied=s * MiB), "bounded", "workers"),
        (lambda s: tree(s, worker=s % 20 * 4 * MiB, worker_pid=2 + s // 20), "bounded", "workers"),
        (lambda s: tree(s, main=min(s, 40) * 4 * MiB), "bounded", "main"),
        (lambda s: tree(s, main=s % 20 * 8 * MiB), "flat", None),
    ],
)
def test_verdicts_from_outside(sample, growth, where):
    seen = from_outside.diagnose([sample(second) for second in range(100)], saw_start=False, saw_end=False)
    assert (seen.growth, seen.causes[0].where if seen.causes else None) == (growth, where)


@pytest.mark.parametrize("steps", [1, 40])
@pytest.mark.parametrize(("seconds", "growth"), [(18, "undecided"), (100, "leak")])
def test_a_job_whose_observer_failed_is_given_time_to_start(steps, seconds, growth):
    recording = HeapRecording(1)
    recording.main.gauges += [Gauge(step, 0.0, GiB) for step in range(steps + 1)]
    samples = [tree(second, main=second * 20 * MiB) for second in range(seconds)]
    record = JobRecord(Job(), [], torch_version="2.13.0")
    watched = Watched(recordings={1: recording}, samples=samples, errors=["TypeError"], record=record)
    assert from_outside.where_unseen(Diagnosis("flat", recording=recording), watched).growth == growth


def test_forking_a_worker_that_copies_nothing_adds_nothing_to_the_total():
    def process(pid, sharers):  # 300 MiB that is also mapped by a server outside the tree
        return ProcessSample(pid, 0, "", pid == 1, 300 * MiB // sharers, 400 * MiB, 0, 9, 1, 100 * MiB, 0)

    alone, forked = TreeSample(0, [process(1, 2)], "pss"), TreeSample(0, [process(1, 3), process(2, 3)], "pss")
    assert alone.standalone().total_bytes == forked.standalone().total_bytes == 300 * MiB


def test_a_long_watch_keeps_few_samples_and_its_peak():
    samples = []
    for second in range(20_000):
        keep_sample(samples, tree(second, main=GiB * (second == 777)))
    assert len(samples) <= MOST_POINTS and (samples[0].time, samples[-1].time) == (0, 19_999)
    assert max(samples, key=lambda sample: sample.total_bytes).time == 777


def test_a_half_written_entry_is_read_once_it_is_whole(tmp_path):
    journal, reader = Journal(tmp_path, 7), JournalReader()
    for step in (1, 2):
        journal.write("heap", Gauge(step, 0.0, MiB))
    path = tmp_path / "7.journal"
    whole = path.read_bytes()
    read = []
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        read += reader.news(tmp_path)
    assert [gauge.step for _, _, gauge in read] == [1, 2]


def test_without_heap_counters_memory_that_the_allocator_keeps_after_a_flush_is_not_growth():
    record = recording(lambda step: step % 130, each=MiB, live=lambda step: min(step, 130) * MiB)
    record.main.gauges = [replace(gauge, heap_bytes=None, heap_total_bytes=None) for gauge in record.main.gauges]
    assert diagnose(record).growth == "flat"


@pytest.mark.parametrize("traits", [frozenset(), frozenset({"shared"})])
def test_a_batch_that_first_appears_in_the_last_scan_has_not_grown(traits):
    record = recording(lambda step: 3 * MiB * (step == 100), kind="array", each=1, epochs=1, traits=traits)
    assert [cause.holder for cause in diagnose(record).causes if cause.holder] == []


def test_the_current_batch_from_a_worker_is_not_a_collection_of_batches():
    record = recording(lambda step: step * 64 * KiB, kind="array", each=1, traits=frozenset({"shared"}))
    assert "kept-worker-batches" not in [cause.mechanism for cause in diagnose(record).causes]


def test_a_pinned_batch_that_gets_larger_is_no_fault():
    traits = frozenset({"array", "pinned"})
    record = recording(lambda step: step * 20 * KiB, kind="array", each=1, epochs=1, live=lambda _: 0, traits=traits)
    assert diagnose(record).growth == "flat"


def test_an_array_that_grows_by_concatenation_is_a_leak():
    (cause,) = diagnose(recording(lambda step: step * 64 * KiB, kind="array", each=1)).causes
    assert (cause.growth, cause.mechanism, cause.names) == ("leak", "growing-collection", ["kept"])
