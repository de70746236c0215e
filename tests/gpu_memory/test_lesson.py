import json

import pytest

import trainkit as tk
from tests.gpu_memory import lesson_without_jupyter
from trainkit.lessons.allocator import observe
from trainkit.units import MiB


@pytest.mark.mock_cuda
@pytest.mark.parametrize("mib, scaled", [(81920, False), (14912, True), (8192, True)], ids=["80GiB", "T4", "8GiB"])
def test_the_lessons_claims_hold_on_pytorchs_allocator_and_nvml(mock_cuda, mib, scaled):
    done = mock_cuda(lesson_without_jupyter.__file__, capacity=f"{mib}MiB", env={"MOCK_CUDA_CONTEXT": "300MiB"})
    growing, pinned = json.loads(done.stdout).values()
    assert growing["basis"] == pinned["basis"] == "measured"
    assert growing["peak_nvidia_smi_bytes"] == growing["peak_reserved_bytes"] + 300 * MiB
    assert ("every size divided by" in growing["summary"]) == scaled
    assert growing["peak_reserved_bytes"] < mib * MiB / 2
    assert (pinned["tensors"], pinned["reserved_bytes"]) == (["t2"], 600 * MiB)


@pytest.mark.mock_cuda
def test_where_expandable_segments_are_ignored_or_refused_the_model_stands_in(mock_cuda):
    script = """
import torch
from trainkit.lessons.allocator_gpus import observe_in_rank
def is_measured(conf):
    return observe_in_rank({"workload": lambda gpu: gpu.empty(9)}, conf, 2**31).device is not None
print(is_measured(""), is_measured("expandable_segments:True"))  # this process was started without it
def refuse(*_, **__):
    raise RuntimeError("CUDA driver error: operation not supported")
torch.empty = refuse
print(is_measured("expandable_segments:True"))
"""
    assert mock_cuda("-c", script).stdout.split() == ["True", "False", "False"]


def test_a_mistake_in_a_workload_is_a_finding():
    report = observe(lambda gpu: gpu.empty(1 // 0)).wait()
    assert (report.findings[0].id, report.facts) == ("user-error", {})
    with pytest.raises(tk.BadInput, match="unknown option"):
        observe(print, conf="fast:True")
