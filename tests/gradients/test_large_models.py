"""A model that does not fit is examined on fake tensors, and one that does is still run for real."""

from pathlib import Path

import pytest
import torch
from torch import nn

import trainkit as tk
from tests.gradients.faulty_models import FAULTY, recompute
from tests.gradients.scenario import Base, classification_batch, cross_entropy
from trainkit.run.source import Source


class Huge(nn.Module):
    def __init__(self, uses):
        super().__init__()
        self.uses, self.stem, self.block = uses, nn.Linear(8, 2**21), nn.Linear(2**21, 2**21)

    def forward(self, inputs):
        hidden = self.stem(inputs) + torch.ones(1)
        for _ in range(self.uses):
            hidden = recompute(self.block, hidden)
        return hidden


@pytest.mark.slow
def test_a_7b_llama_is_diagnosed_within_2_gb_and_no_fix_is_claimed():
    pytest.importorskip("peft")
    report = tk.check(Source.from_file(Path(__file__).with_name("large_llama.py")), memory_limit="2GiB").wait()
    cause = report.findings[0]
    assert (report.verdict, report.basis, cause.id) == ("faulty", "modelled", "ddp-ready-twice"), report
    assert report.facts["parameters"] > 6.7e9 and "fixes were not run" in report.summary
    assert "lora_" in cause.names[0] and "layers.31" in cause.locations[0].note
    assert {fix.outcome for fix in cause.fixes} == {"untested"}
    assert "gradient_checkpointing_enable" in cause.fixes[0].edit


@pytest.mark.parametrize(("uses", "verdict"), [(2, "faulty"), (1, "inconclusive")])
def test_fake_tensors_can_show_a_fault_but_never_health(uses, verdict):
    report = tk.check(lambda: Huge(uses), torch.randn(2, 8), steps=2).wait()
    assert (report.verdict, report.facts["fake_tensors"]) == (verdict, True), report


@pytest.mark.parametrize("name", ["checkpoint that returns a dict", "auxiliary loss kept in an attribute"])
def test_the_prediction_is_what_real_ranks_show(name):
    case = FAULTY[name]
    cause = tk.check(case.make_model, case.make_batch, case.step, ddp=case.ddp, steps=2, fake=True).wait().findings[0]
    assert cause.id == case.cause and cause.names[0].startswith(case.blames)


def test_code_that_reads_values_cannot_be_judged_on_fake_tensors():
    def branches(model, batch):
        loss = cross_entropy(model, batch)
        return loss if loss.item() > 1 else 2 * loss

    report = tk.check(Base, classification_batch, branches, fake=True).wait()
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "on fake tensors it raised" in report.summary


def test_a_model_on_the_meta_device_is_traced():
    report = tk.check(lambda: Base().to("meta"), classification_batch, cross_entropy, steps=2).wait()
    assert (report.verdict, report.facts["fake_tensors"], report.facts["steps"]) == ("inconclusive", True, 2)


def test_a_model_that_is_weighed_and_fits_runs_for_real():
    def with_a_table():
        model = Base()
        model.table = nn.Parameter(torch.zeros(34 * 2**20), requires_grad=False)
        return model

    report = tk.check(with_a_table, classification_batch, cross_entropy, steps=2, fixes=False, device="cpu").wait()
    assert (report.verdict, report.facts["fake_tensors"]) == ("healthy", False)
