"""Verdicts, causes and fixes, on real ranks, for every model with a known answer."""

import json
from pathlib import Path

import pytest

import trainkit as tk
from tests.gradients.faulty_models import FAULTY
from tests.gradients.healthy_models import HEALTHY
from trainkit.report import catalog
from trainkit.run.source import Source

CASES = Path(__file__).with_name("cases")
TRUTH = json.loads((CASES / "truth.json").read_text())
# The recordings ran every switch on every model. `check` leaves out those that have nothing to act on.
ON_CHECKPOINTS = {"non-reentrant", "no-checkpoint"}
NOT_TRIED = {
    "buffer_two_forwards": ON_CHECKPOINTS,
    "bypass_module_forward": ON_CHECKPOINTS,
    "head_outside_forward": ON_CHECKPOINTS,
    "late_branch": ON_CHECKPOINTS,
    "own_recompute": ON_CHECKPOINTS,  # it recomputes in a Function of its own
    "unused_parameter": ON_CHECKPOINTS,
    "recompute_shape": {"non-reentrant"},  # it already is
    "skipped_collective": {*ON_CHECKPOINTS, "find-unused-on", "static-graph"},  # no switch mends a collective
    "gather_without_graph": {"find-unused-off", "static-graph"},
}
WITH_BUFFERS = {"buffer_two_forwards", "hf_lora"}


def working(finding):
    return {fix.id for fix in finding.fixes if fix.outcome == "works"}


@pytest.mark.parametrize("name", TRUTH)
def test_case_matches_its_recorded_answer(name):
    if name == "hf_lora":
        pytest.importorskip("peft")
    truth = TRUTH[name]
    report = tk.check(Source.from_file(CASES / f"{name}.py"), device="cpu").wait()
    assert report.verdict == ("faulty" if truth["ids"] else "healthy"), report
    if truth["ids"]:
        cause = report.findings[0]
        assert cause.id in truth["ids"]
        assert not truth["names"] or cause.names[0] in truth["names"]
        assert cause.locations and all(place.file.endswith(f"{name}.py") for place in cause.locations)
        tried = {fix.id: fix.outcome for fix in cause.fixes if fix.id in truth["fixes"]}
        left_out = NOT_TRIED.get(name, set()) | (set() if name in WITH_BUFFERS else {"no-buffer-sync"})
        expected = {fix: outcome for fix, outcome in truth["fixes"].items() if fix not in left_out}
        if name == "buffer_two_forwards" and "exception" in cause.facts:  # older releases notice the overwrite
            expected = {fix: outcome.replace("wrong-gradients", "fails") for fix, outcome in expected.items()}
        assert tried == expected
        proven = working(cause) - {"gather-with-grad", "buffer-sync-on"}  # the recordings have no run of these
        assert proven == {fix for fix, outcome in truth["fixes"].items() if outcome == "works"}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_model_raises_no_alarm(name):
    case = HEALTHY[name]
    report = tk.check(case.make_model, case.make_batch, case.step, ddp=case.ddp, fixes=False, device="cpu").wait()
    assert (report.verdict, report.findings) == ("healthy", []), report
    assert report.facts["steps"] == 8


@pytest.mark.parametrize("name", FAULTY)
def test_faulty_model_gets_its_cause_and_only_the_fixes_that_work(name):
    case = FAULTY[name]
    report = tk.check(case.make_model, case.make_batch, case.step, ddp=case.ddp, steps=5, device="cpu").wait()
    assert report.verdict == "faulty", report
    cause = report.findings[0]
    assert cause.id == case.cause, report
    assert cause.id in catalog.entries()
    assert case.blames is None or cause.names[0].startswith(case.blames)
    assert working(cause) == case.works
    if case.works:
        assert cause.fixes[0].outcome == "works"
        assert cause.fixes[0].id != "static-graph" or case.works == {"static-graph"}
    else:
        assert (cause.fixes[0].id, cause.fixes[0].outcome) == ("restructure", "untested")
