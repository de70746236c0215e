"""Predictions against `mock_cuda/record_peaks.py`, which ran torch 2.14.1's CUDA path on the mock driver."""

import json
import subprocess

import pytest
import torch

from tests.conftest import ROOT
from tests.gpu_memory.fit.jobs import CASES, TRUTH, trace_case
from trainkit.gpu_memory.fit.diagnosis.accounting import Usage
from trainkit.gpu_memory.fit.records import Settings

# Before these releases the model cannot be written, or torch's own code for it allocates differently.
NEEDS_TORCH = {"grouped_checkpointed_bf16": "2.13", "masked_attention": "2.5", "hf_llama_bf16": "2.5"}


def assert_close(allocated, reserved, truth):
    assert allocated == pytest.approx(truth["peak_allocated_bytes"], rel=0.02)
    assert reserved == pytest.approx(truth["peak_reserved_bytes"], rel=0.05)


@pytest.mark.parametrize("name", TRUTH)
def test_prediction_matches_the_recording(name):
    if torch.__version__ < NEEDS_TORCH.get(name, "2"):
        pytest.skip(f"recorded with code that needs torch {NEEDS_TORCH[name]}")
    if name.startswith("hf_") and not pytest.importorskip("transformers").is_torch_available():
        pytest.skip("transformers does not support this torch")
    outcome = Usage(trace_case(name), Settings())
    assert_close(outcome.peak_allocated, outcome.peak_reserved, TRUTH[name])


def test_every_case_has_a_recording():
    assert {path.stem for path in CASES.glob("*.py")} == set(TRUTH)


@pytest.mark.mock_cuda
def test_a_recording_can_be_made_again(mock_cuda):
    done = mock_cuda(ROOT / "tests/mock_cuda/record_peaks.py", CASES / "masked_attention.py", capacity="80GiB")
    assert_close(*json.loads(done.stdout).values(), TRUTH["masked_attention"])


@pytest.mark.mock_cuda
def test_the_cuda_build_traces_without_a_driver(cuda_python):
    case = CASES / "grouped_checkpointed_bf16.py"
    command = [cuda_python, "-m", "trainkit", "fit", case, "--json", "--no-measure", "--no-search"]
    facts = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)["facts"]
    assert_close(facts["peak_allocated_bytes"], facts["peak_reserved_bytes"], TRUTH[case.stem])
