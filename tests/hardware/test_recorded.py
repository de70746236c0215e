"""Today's code against what a real GPU gave, in `recorded/`. These tests need no GPU."""

import json
import lzma
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import trainkit as tk
from tests.conftest import ROOT
from tests.gpu_memory.fit import jobs
from tests.gpu_memory.recorded import report_on
from trainkit.gpu_memory.fit.diagnosis.accounting import Usage, budget_for
from trainkit.gpu_memory.fit.records import Settings
from trainkit.gpu_memory.gpus import GPUS
from trainkit.inject.loop.options import TrainingOptions
from trainkit.units import MiB

H100 = Path(__file__).parent / "recorded" / "h100"
PEAKS = json.loads((H100 / "peaks.json").read_text())
XMEM = json.loads((H100.parent / "xmem.json").read_text())
KEYS = ("peak_allocated_bytes", "peak_reserved_bytes")


def traced(path):
    chip = GPUS["H100"].chip
    trace = jobs.trace_job(lambda: runpy.run_path(str(ROOT / "tests" / f"{path}.py")), chip=chip)
    return trace, Settings(loop=TrainingOptions(), chip=chip)


def replayed(name):
    return report_on(pickle.loads(lzma.decompress((H100 / f"{name}.pickle.xz").read_bytes())))


@pytest.mark.quick
def test_a_snapshot_replays_exactly():
    facts, truth = replayed("growing_batches_expandable").facts, PEAKS["snapshots"]["growing_batches_expandable"]
    assert [facts[key] for key in (*KEYS, "replay_match")] == [*(truth[key] for key in KEYS), 1]


@pytest.mark.quick
def test_replay_finds_the_leak_in_a_job_that_ran_out():
    report = replayed("ran_out")
    assert [finding.id for finding in report.findings] == ["cuda-memory-growth", "cuda-oom-capacity"]
    assert report.facts["replay_match"] == 1


@pytest.mark.quick
def test_explain_finds_the_limit_in_its_log():
    (finding,) = tk.explain(H100 / "ran_out.log").findings
    assert (finding.id, finding.facts["cause"]) == ("cuda-oom-capacity", "capped")
    assert (finding.facts["requested_bytes"], finding.locations[0].code) == (20 * MiB, "loss.backward()")


@pytest.mark.parametrize("name", PEAKS["fit"])
def test_peaks_without_convolutions(name):
    usage = Usage(*traced(f"gpu_memory/fit/cases/{name}"))
    measured = [PEAKS["fit"][name][key] for key in KEYS]
    assert [usage.peak_allocated, usage.peak_reserved] == pytest.approx(measured, rel=0.01)


@pytest.mark.quick
@pytest.mark.parametrize("path", PEAKS["convolutions"])
def test_the_safe_figure_covers_cudnns_workspaces(path):
    reserved = PEAKS["convolutions"][path]["benchmark off"]["peak_reserved_bytes"]
    assert reserved <= budget_for(*traced(path)).safe_reserved


@pytest.mark.libraries
@pytest.mark.parametrize("name", XMEM)
def test_nets_that_the_allowance_was_not_chosen_on(name, request):
    from torchvision import models

    run = XMEM[name]
    if name.startswith("MnasNet"):
        request.applymarker(pytest.mark.xfail(reason="the safe figure is 0.3% too low", strict=True))
    gpu = GPUS[run["gpu"]]
    trace = jobs.trace(
        lambda: models.get_model(run["model"]),
        lambda: (torch.zeros(run["batch"], 3, 86, 86), torch.zeros(run["batch"], dtype=torch.long)),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        optimizer=run["optimizer"],
        chip=gpu.chip,
    )
    budget = budget_for(
        trace, Settings(loop=TrainingOptions(), capacity=gpu.memory, context=gpu.context, chip=gpu.chip)
    )
    assert not budget.fits if run["peak_bytes"] is None else run["peak_bytes"] <= budget.safe_reserved
