"""Loaders that never end, never start or die, and arguments that make no sense."""

import itertools
import os
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import trainkit as tk
from tests.host_memory.conftest import curve, needs_pss, posix_only, source, watched
from trainkit.run.source import Source


def test_an_endless_healthy_loader_ends_with_its_time_and_says_what_was_not_seen():
    report = tk.watch(lambda: itertools.count(), epochs=2, seconds=2).wait()
    assert (report.facts["growth"], report.facts["epochs"]) == ("flat", 0)
    assert "the time limit" in report.summary and "No epoch ended" in report.summary
    assert len(curve(report).x) < 100 < report.facts["steps"]


def test_an_endless_leak_ends_as_soon_as_it_is_clear():
    kept = []

    def step(_):
        kept.append(torch.ones(10_000))
        time.sleep(0.001)

    report = tk.watch(lambda: itertools.count(), step, seconds=120).wait()
    assert report.facts["growth"] == "leak" and "time limit" not in report.summary
    assert report.findings[0].names[0].endswith("kept")


def test_without_epochs_a_healthy_loader_runs_until_it_is_decided():
    report = tk.watch(DataLoader(torch.ones(400, 3), batch_size=4), seconds=120).wait()
    assert report.facts["growth"] == "flat" and report.facts["epochs"] >= 3 and "time limit" not in report.summary


def test_a_dataset_and_a_generator_are_run_for_every_epoch():
    for make_loader in (TensorDataset(torch.ones(30)), lambda: (index for index in range(30))):
        facts = tk.watch(make_loader, epochs=3).wait().facts
        assert (facts["steps"], facts["epochs"], facts["growth"]) == (90, 3, "flat")


def test_a_few_steps_are_undecided():
    report = tk.watch(range(5), epochs=1).wait()
    assert (report.verdict, report.facts["growth"]) == ("inconclusive", "undecided")


def test_a_cache_in_its_first_epoch_is_not_called_a_leak():
    report = watched("shuffled_cache", epochs=1)
    assert (report.facts["growth"], report.findings[0].names[0]) == ("undecided", "Spectrograms.loaded")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("def make_loader(): return []", "yielded no batches"),
        ("def make_loader(): return None", "not NoneType"),
        ("EPOCHS = 'two'\ndef make_loader(): return [1]", "EPOCHS must be a whole number"),
        ("step = 3\ndef make_loader(): return [1]", "step must be a function"),
    ],
)
def test_a_source_that_cannot_be_run_says_why(text, complaint):
    report = tk.watch(Source(text)).wait()
    assert (report.verdict, report.findings[0].id, report.facts["growth"]) == ("inconclusive", "bad-input", "undecided")
    assert complaint in report.findings[0].headline


@posix_only
def test_a_killed_worker_is_reported_with_the_curve_so_far():
    def collate(samples):
        if samples[0] == 200:
            os.kill(os.getpid(), signal.SIGKILL)
        return samples

    run = tk.watch(lambda: DataLoader(range(400), batch_size=2, num_workers=1, collate_fn=collate))
    report = run.wait()
    assert (run.state, report.verdict, report.facts["growth"]) == ("failed", "faulty", "undecided")
    assert "worker" in report.findings[0].headline
    assert curve(report).x[-1] >= 64


def test_an_exception_in_the_step_shows_its_line():
    report = tk.watch(range(100), lambda index: 1 / (50 - index)).wait()
    assert (report.findings[0].id, report.facts["growth"]) == ("user-error", "undecided")
    assert "1 / (50 - index)" in report.findings[0].locations[0].code


def test_a_step_that_hangs_is_ended_and_located():
    report = tk.watch(range(100), lambda index: time.sleep(600 * (index == 20)), seconds=0.5).wait()
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "timeout")
    assert "time.sleep" in report.findings[0].locations[0].code


@pytest.mark.slow
def test_a_loader_that_is_never_built_is_ended_and_located(monkeypatch):
    tk.watch(range(5), epochs=1).wait()  # the shortened limit should not be spent on a cold start
    monkeypatch.setattr("trainkit.host_memory.trials.BUILD_SECONDS", 1)
    report = tk.watch(lambda: time.sleep(600), seconds=4).wait()
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "timeout")
    assert "taken no step" in report.findings[0].headline and "`seconds`" in report.findings[0].detail
    assert "time.sleep" in report.findings[0].locations[0].code


def test_the_leak_is_the_root_cause_when_it_reaches_the_memory_limit():
    report = watched("sentence_vectors", epochs=1000, memory_limit="400MiB")
    assert [finding.id for finding in report.findings] == ["pinned-views", "memory-limit"]


@needs_pss
def test_the_leak_is_the_root_cause_when_descriptors_run_out():
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))\n"
    report = watched("shard_readers", limit, epochs=10)
    assert [finding.id for finding in report.findings] == ["open-files", "fd-exhausted"]
    assert report.facts["runs_out"] == "descriptors"


@needs_pss
@pytest.mark.slow
def test_a_worker_that_runs_out_of_descriptors_does_not_hang_the_watch():
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (225, 225))\n"  # as the third epoch starts
    report = watched("mask_metrics", limit, seconds=300)
    assert [finding.id for finding in report.findings] == ["kept-worker-batches", "fd-exhausted"]


def test_stop_keeps_what_was_seen():
    run = tk.watch(lambda: itertools.count(), lambda _: time.sleep(0.002), seconds=300)
    while not (run.session.shown and (run.session.shown.ranks[0].step or 0) > 50):
        assert run.state == "running"
        time.sleep(0.05)
    run.stop()
    assert run.state == "stopped" and "until it was stopped" in run.wait().summary
    assert curve(run.wait()).x[-1] >= 32


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "got none"),
        ({"make_loader": [1], "pid": 1}, "make_loader and pid"),
        ({"make_loader": 1234}, "write pid="),
        ({"make_loader": "train.py"}, "not str"),
        ({"make_loader": [1], "step": 3}, "step must be a function"),
        ({"make_loader": [1], "epochs": 0}, "epochs"),
        ({"make_loader": [1], "seconds": float("nan")}, "seconds"),
        ({"make_loader": [1], "remedies": ["prayer"]}, "'spawn'"),
        ({"make_loader": Source("x = 1")}, "must define make_loader"),
        ({"make_loader": source("house_prices"), "step": print}, "its own step"),
        ({"pid": -1}, "pid"),
        ({"pid": 1, "epochs": 2}, "epochs cannot be used with pid"),
        ({"command": []}, "list of words"),
        ({"command": "python 'unclosed"}, "cannot be split"),
        ({"command": ["no-such-program-anywhere"]}, "no such program"),
    ],
)
def test_a_bad_argument_is_named(arguments, complaint):
    with pytest.raises(tk.BadInput, match=complaint):
        tk.watch(**arguments)
