"""Remedies, overlays, and the paths that macOS and Windows take: spawned workers and no PSS."""

import pytest

import trainkit as tk
from tests.host_memory.conftest import curve, needs_pss, watched
from trainkit.report import Report

SPAWNED = """
def make_loader():
    return DataLoader(Utterances(), 16, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
"""
ONE_WORKER = """
def make_loader():
    return DataLoader(Captions(100_000), batch_size=1024, shuffle=True, num_workers=1)
"""


@needs_pss
@pytest.mark.slow
def test_remedies_are_run_and_a_flat_curve_that_is_higher_is_no_fix():
    report = watched("caption_records", ONE_WORKER, epochs=1, remedies=["no-workers", "persistent-off", "spawn"])
    fixes = {fix.id: fix for fix in report.findings[0].fixes}
    assert "persistent-off" not in fixes  # it is off already
    assert (fixes["no-workers"].outcome, fixes["no-workers"].facts["growth"]) == ("works", "flat")
    assert fixes["spawn"].outcome == "fails" and "does not grow. The peak is higher" in fixes["spawn"].detail
    assert max(curve(report, "num_workers=0", "Total memory").y) < max(curve(report, "no change", "Total memory").y)


@pytest.mark.slow
def test_replacing_workers_turns_their_leak_into_a_plateau_and_less_prefetch_does_not():
    report = watched("class_registry", remedies=["persistent-off", "smaller-prefetch"])
    tried = report.facts["remedies"]
    assert (tried["persistent-off"]["growth"], tried["persistent-off"]["outcome"]) == ("bounded", "works")
    assert (tried["smaller-prefetch"]["growth"], tried["smaller-prefetch"]["outcome"]) == ("leak", "fails")


def test_remedies_for_a_loader_without_workers_say_that_none_applies():
    report = watched("replay_buffer", remedies=True)
    assert "remedies" not in report.facts and "No DataLoader setting applies" in [
        each.title for each in report.exhibits
    ]


@pytest.mark.slow
def test_a_holder_in_a_spawned_worker_is_named():
    report = watched("speech_features", SPAWNED, epochs=2)
    assert (report.facts["growth"], report.facts["where"]) == ("leak", "workers")
    assert report.findings[0].names[0] == "Utterances.features"
    assert "self.features[key] =" in report.findings[0].locations[0].code


def test_without_pss_a_holder_is_still_named_and_totals_are_withheld(monkeypatch):
    monkeypatch.setenv("TRAINKIT_NO_PSS", "1")
    report = watched("sentence_vectors")
    assert (report.facts["growth"], report.findings[0].names[0]) == ("leak", "vectors")
    assert (report.facts["method"], report.facts["peak_total_bytes"]) == ("rss", None)
    assert "PSS" in report.unknown["peak_total_bytes"] and report.facts["peak_summed_rss_bytes"] > 0
    assert watched("healthy_flushes").facts["growth"] == "flat"


@needs_pss
@pytest.mark.slow
def test_without_pss_copy_on_access_is_not_ruled_out(monkeypatch):
    monkeypatch.setenv("TRAINKIT_NO_PSS", "1")
    report = watched("caption_records", ONE_WORKER, epochs=1)
    assert report.facts["growth"] == "undecided" and "cannot measure that" in report.summary


@pytest.fixture(scope="module")
def before_and_after():
    return watched("sentence_vectors", epochs=2), watched("sentence_vectors", "def step(batch): pass", epochs=2)


def test_saved_reports_are_overlaid(before_and_after, tmp_path):
    before, after = before_and_after
    before.save(tmp_path / "before.json")
    overlay = tk.compare(tk.load(tmp_path / "before.json"), after)
    assert overlay.verdict == "healthy"
    assert [facts["growth"] for facts in overlay.facts.values()] == ["leak", "flat"]
    assert curve(overlay, "before", "Total memory").y == curve(before).y
    overlay.save(tmp_path / "overlay.json")
    assert tk.load(tmp_path / "overlay.json").summary == overlay.summary


def test_compare_refuses_what_it_cannot_draw(before_and_after):
    before, after = before_and_after
    for other, labels, complaint in [
        ("after.json", None, "not a str"),
        (Report("check", "healthy", ""), None, "from check"),
        (Report("watch", "inconclusive", ""), None, "no memory curve"),
        (after, ["same", "same"], "2 different names"),
        (after, "ab", "2 different names"),
    ]:
        with pytest.raises(tk.BadInput, match=complaint):
            tk.compare(before, other, labels=labels)
