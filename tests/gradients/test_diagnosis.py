"""The diagnosis on saved journals. No process is started."""

import json
from dataclasses import replace

import pytest

from tests.conftest import ROOT
from tests.gradients import scripts
from tests.gradients.saved import CASES, FUNCTIONS, SCRIPTS, replay
from trainkit.gradients import diagnosis

pytestmark = pytest.mark.quick

TRUTH = json.loads((CASES / "truth.json").read_text())


def working(report):
    return {fix.id for finding in report.findings[:1] for fix in finding.fixes if fix.outcome == "works"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_three_functions(name):
    report, truth = replay(name), TRUTH[name]
    assert report.verdict == ("faulty" if truth["ids"] else "healthy")
    assert [finding.id for finding in report.findings[:1] if truth["ids"]] == truth["ids"]
    assert working(report) & truth["fixes"].keys() == {fix for fix, how in truth["fixes"].items() if how == "works"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script(name):
    report, case = replay(name), (scripts.HEALTHY | scripts.FAULTY)[name]
    assert [finding.id for finding in report.findings[:1]] == ([case.cause] if case.cause else [])
    assert (report.verdict == "healthy", working(report)) == (not case.cause, case.works)


@pytest.mark.parametrize("name", ["late_branch", "frozen_embedding_default_ddp"])
def test_lightnings_rewording_of_ddps_error_hides_no_cause(name):
    reworded = []

    def reword(trial):
        for rank in trial.record.ranks:
            if rank.crash and "finished reduction" in rank.crash.message:
                message = "It looks like your LightningModule has parameters that were not used in producing the loss"
                rank.crash = replace(rank.crash, message=message)
                reworded.append(rank)

    plain, cause = replay(name, fixes=False).findings[0], replay(name, reword, fixes=False).findings[0]
    assert reworded and plain.names
    assert (cause.id, cause.names, cause.detail) == (plain.id, plain.names, plain.detail)


def blind(trial):
    trial.unobserved = "torch 9.0 has no Reducer.prepare_for_backward"


def reference_cut_short(trial):
    for log in trial.logs if trial.plan.is_reference else ():
        log.done, log.steps = False, log.steps[:3]


def never_saw_the_end(trial):
    trial.is_cut_off = trial.logs[0].out_of_step = True


@pytest.mark.parametrize("change", [blind, reference_cut_short, never_saw_the_end])
def test_a_healthy_run_that_was_not_seen_whole_is_not_healthy(change):
    assert replay("as it is", change).verdict == "inconclusive"


def test_one_wrong_gradient_in_one_step_is_enough():
    def double_one(trial):
        for log in () if trial.plan.is_reference else trial.logs:
            sketch = log.steps[5].gradients["3.bias"]
            log.steps[5].gradients["3.bias"] = sketch._replace(values=[2 * value for value in sketch.values])

    cause = replay("as it is", double_one, fixes=False).findings[0]
    assert (cause.id, cause.names) == ("ddp-wrong-grads", ["3.bias"])


@pytest.mark.parametrize("module", diagnosis.OBSERVERS_WORK)
def test_the_files_whose_errors_are_trainkits_own_exist(module):
    assert list((ROOT / "trainkit").rglob(f"{module}.py"))
