"""Which of a script's own loops are shortened."""

import pytest
import torch

from trainkit.inject import skipping

MODEL = torch.nn.Linear(2, 2).eval()
BODIES = {
    "evaluates": (lambda number: MODEL(torch.ones(3, 2)), True),
    "generates": (lambda number: MODEL(torch.ones(number + 1, 2)), False),
    "calls no model": (lambda number: torch.ones(2), False),
    "calls a model in train()": (lambda number: torch.nn.Linear(2, 2)(torch.ones(2)), False),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", BODIES)
def test_only_a_loop_that_evaluates_is_shortened(name, monkeypatch):
    monkeypatch.setattr(skipping.journal, "tell", lambda *_: None)
    body, is_shortened = BODIES[name]
    numbers = [(body(number), number)[1] for number in skipping._evaluation_numbers(None, range(200))]
    assert (len(numbers) < 20) == is_shortened
    assert (numbers[0], numbers[-1]) == (0, 199)
