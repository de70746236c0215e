"""What differs in the newest torch, which is the one that the mock driver's environment has. This runs on the CPU."""

import json

import pytest

FORGETS_DROPOUT = """
import torch
from torch import nn

class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, hidden):
        ctx.module, ctx.hidden = module, hidden.detach().requires_grad_()
        return module(hidden)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.module(ctx.hidden).backward(gradient)
        return None, ctx.hidden.grad

stored_apply = Recompute.apply

class Model(nn.Sequential):
    def forward(self, x):
        return stored_apply(self[1], self[0](x))

def make_model():
    return Model(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)))

def make_batch():
    return torch.randn(4, 8)
"""


@pytest.mark.mock_cuda
def test_a_hand_written_function_is_seen_though_apply_is_native(mock_cuda, tmp_path):
    (tmp_path / "model.py").write_text(FORGETS_DROPOUT)
    command = ("-m", "trainkit", "check", tmp_path / "model.py", "--json", "--no-fixes", "--steps=2", "--device=cpu")
    report = json.loads(mock_cuda(*command, check=False).stdout)
    assert [finding["id"] for finding in report["findings"]] == ["checkpoint-recompute-mismatch"]


@pytest.mark.mock_cuda
def test_an_apply_that_a_library_stored_before_the_check_began_is_seen_too(mock_cuda, tmp_path):
    (tmp_path / "library.py").write_text(FORGETS_DROPOUT)
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import library
from trainkit.gradients.observe.passes import RoundRecorder
from trainkit.inject.patches import Patcher
recorder = RoundRecorder(Patcher(), True, "off")
recorder.around_function = lambda name, apply, *args: print(name) or apply(*args)
library.make_model()(library.make_batch())
"""
    assert mock_cuda("-c", script).stdout.split() == ["Recompute"]
