"""Sketches keep the distances between gradients, and the comparison reads them rightly. No process is started."""

import math

import pytest
import torch

from trainkit.gradients.diagnosis.comparison import compare, compare_despite, needs_another_run, noise_between
from trainkit.gradients.observe.sketches import sketch
from trainkit.gradients.records import Plan, RankLog, Round, Step
from trainkit.gradients.trial import Trial
from trainkit.run.records import Job, JobRecord

pytestmark = pytest.mark.quick

GENERATOR = torch.Generator().manual_seed(0)
FIRST, SECOND = torch.randn(2, 40, 50, generator=GENERATOR)
MEAN = (FIRST + SECOND) / 2


def trial(*ranks, low_precision=False):
    steps = [Step(Round(low_precision=low_precision), {k: sketch(v) for k, v in rank.items()}) for rank in ranks]
    return Trial(Plan(1), [RankLog(steps=[step]) for step in steps], JobRecord(Job(), []))


REFERENCE = trial({"w": FIRST}, {"w": SECOND})


@pytest.mark.parametrize("shape", [(3,), (125,), (31, 31), (1000, 62), (768, 768)])
def test_a_sketch_is_small_and_keeps_the_length_of_any_error(shape):
    one_element = torch.zeros(shape)
    one_element.view(-1)[-1] = 1
    for error in (torch.randn(shape, generator=GENERATOR), one_element):
        values = sketch(error).values
        assert len(values) <= 124
        assert math.hypot(*values) == pytest.approx(error.norm().item(), rel=0.3)


def test_the_mean_matches_and_the_sum_does_not():
    assert not compare(trial({"w": MEAN}, {"w": MEAN}), REFERENCE).differs
    assert list(compare(trial({"w": 2 * MEAN}, {"w": 2 * MEAN}), REFERENCE).wrong) == ["w"]


def test_ranks_that_differ_by_less_than_rounding_are_still_drifting():
    assert list(compare(trial({"w": MEAN}, {"w": MEAN * (1 + 1e-6)}), REFERENCE).drifting) == ["w"]


def test_a_gradient_that_no_rank_has_is_missing():
    assert list(compare(trial({}, {}), REFERENCE).missing) == ["w"]


def test_a_rank_that_skips_a_parameter_counts_as_zero():
    assert not compare(trial({"w": FIRST / 2}, {"w": FIRST / 2}), trial({"w": FIRST}, {})).differs


def test_nan_where_the_reference_is_finite_is_wrong():
    assert compare(trial({"w": MEAN * math.nan}, {"w": MEAN * math.nan}), REFERENCE).differs


def test_a_gradient_made_of_rounding_is_judged_by_its_neighbours():
    reference = trial(*({"fc.weight": weight, "fc.bias": weight[0] * 1e-8} for weight in (FIRST, SECOND)))
    other_rounding = {"fc.weight": MEAN, "fc.bias": MEAN[1] * 1e-8}
    assert not compare(trial(other_rounding, other_rounding), reference).differs


def test_the_tolerance_follows_the_precision():
    off = trial({"w": MEAN * 1.02}, {"w": MEAN * 1.02})
    assert compare(off, REFERENCE).differs
    assert not compare(off, trial({"w": FIRST}, {"w": SECOND}, low_precision=True)).differs


def test_noise_hides_only_the_differences_that_are_not_far_above_it():
    noise = noise_between(REFERENCE, trial({"w": FIRST * 1.01}, {"w": SECOND}))
    mean = (FIRST + SECOND) / 2
    slight, large = (compare_despite([noise], trial(*[{"w": mean * factor}] * 2), REFERENCE) for factor in (1.01, 2))
    assert slight.doubt and not slight.wrong and large.wrong


def test_a_difference_from_a_noisy_reference_has_to_stand_out_from_several_runs():
    doubled = trial(*[{"w": MEAN * 2}] * 2)
    none, close, far = (noise_between(REFERENCE, trial({"w": FIRST * by}, {"w": SECOND})) for by in (1, 1.01, 3))
    assert needs_another_run([], doubled, REFERENCE) and needs_another_run([close], doubled, REFERENCE)
    for noises, is_wrong in (([none], True), ([close] * 6, True), ([close, far], False)):
        assert not needs_another_run(noises, doubled, REFERENCE)
        assert bool(compare_despite(noises, doubled, REFERENCE).wrong) == is_wrong
