import random

import pytest

from trainkit.run.history import MOST_POINTS, History, Series
from trainkit.run.samples import ProcessSample, TreeSample

pytestmark = pytest.mark.quick


def tree(when, **owned):
    processes = [ProcessSample(1, 0, label, False, size, size, 0, 3, 1) for label, size in owned.items()]
    return TreeSample(when, processes, "pss")


def test_a_long_series_stays_small_and_keeps_its_extremes_and_ends():
    rng, series = random.Random(0), Series()
    values = [None if rng.random() < 0.2 else rng.random() for _ in range(40_000)]
    values[0], values[777], values[20_000], values[-1] = 0.5, 9.0, -9.0, 0.25
    for x, y in enumerate(values):
        series.add(x, y)
        assert len(series.points) <= MOST_POINTS
    assert {(0, 0.5), (777, 9.0), (20_000, -9.0), (39_999, 0.25)} <= set(series.points)
    assert [x for x, _ in series.points] == sorted(x for x, _ in series.points)


def test_a_process_that_is_gone_leaves_a_gap_rather_than_zero():
    history = History()
    for sample in (tree(10, main=5, worker=7), tree(11, main=5), tree(12, main=5, worker=8)):
        history.add(sample)
    lines = {line.label: line.y for line in history.exhibits()[0].lines}
    assert lines == {"main": [5, 5, 5], "worker": [7, None, 8], "total": [12, 5, 13]}


def test_many_processes_are_drawn_by_their_kind():
    history = History()
    for when in (1, 2):
        history.add(tree(when, main=3, **{f"worker {index}": 1 for index in range(100)}))
    lines = {line.label: line.y for line in history.exhibits()[0].lines}
    assert lines == {"main": [3, 3], "100 workers": [100, 100], "total": [103, 103]}
