"""The ways of giving `check` a model, a batch and a loss, and what it says when it cannot use them."""

import copy
import itertools
import os
import threading
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainkit as tk
from tests.gradients.faulty_models import Once, bypasses
from tests.gradients.healthy_models import two_views
from tests.gradients.scenario import Base, classification_batch, cross_entropy
from trainkit.run.source import Source


def diagnose(*args, **options):
    return tk.check(*args, **{"fixes": False, "steps": 3, "device": "cpu", **options}).wait()


@dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


class Returns(Base):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, inputs, labels=None):
        return self.wrap(super().forward(inputs))


@pytest.mark.parametrize(
    ("wrap", "batch"),
    [
        (lambda out: out.softmax(-1), torch.randn(8, 8)),
        (lambda out: (out.argmax(-1), [out]), classification_batch()),
        (lambda out: {"logits": out}, {"inputs": torch.randn(8, 8), "file": "a.png"}),
        (Output, (torch.randn(8, 8), None, "ignored")),
    ],
    ids=["tensor", "tuple", "dict", "dataclass"],
)
def test_without_a_step_the_loss_comes_from_the_output(wrap, batch):
    report = diagnose(Returns(wrap), batch)
    assert report.verdict == "healthy", report


def test_a_loss_attribute_is_preferred_to_the_other_outputs():
    class IgnoresItsHead(Base):
        def forward(self, inputs):
            hidden = self.block(self.stem(inputs))
            return Output(self.head(hidden), loss=hidden.square().mean())

    assert diagnose(IgnoresItsHead, torch.randn(8, 8)).findings[0].names == ["head.weight", "head.bias"]


def test_the_users_objects_are_left_as_they_were():
    model, batch = Once(), {"inputs": torch.randn(8, 8)}
    weights, inputs, state = copy.deepcopy(model.state_dict()), batch["inputs"].clone(), torch.get_rng_state()
    assert diagnose(model, batch, lambda m, b: m(b.pop("inputs").mul_(2)).square().mean()).verdict == "healthy"
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(batch["inputs"], inputs) and torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_stream_is_dealt_out_to_the_ranks_and_reused_when_it_ends():
    loader = DataLoader(TensorDataset(torch.randn(12, 8), torch.randint(0, 4, (12,))), batch_size=4)
    report = diagnose(Base, loader, cross_entropy)
    assert report.verdict == "healthy"
    assert report.facts["notes"] == ["`make_batch` ran out, so its last batches were used again."]


def test_a_stateful_make_batch_neither_alarms_nor_hides():
    counter = [0]

    def growing():
        counter[0] += 1
        return torch.full((counter[0], 8), 1 / counter[0]), torch.zeros(counter[0], dtype=torch.long)

    assert diagnose(Base, growing, cross_entropy).verdict == "healthy"
    assert diagnose(Base, growing, bypasses).findings[0].id == "ddp-unsynced-grads"
    assert counter == [0]


def test_one_fixed_batch_does_not_hide_an_overwritten_buffer():
    class Scaled(Base):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(16))

        def body(self, hidden):
            self.scale = hidden.detach().abs().amax(0)
            return self.block(hidden / self.scale)

    report = diagnose(Scaled, two_views(), lambda model, views: (model(views[0]) - model(views[1])).square().mean())
    assert report.findings[0].id == "ddp-inplace-buffer"


def test_a_wrong_shape_is_reported_as_the_users_own_error_with_its_line():
    run = tk.check(Once, lambda: torch.randn(8, 7), device="cpu")
    report = run.wait()
    assert run.state == "failed"
    (finding,) = report.findings
    assert (report.verdict, finding.id, finding.fixes) == ("faulty", "user-error", [])
    assert finding.locations[0].code == "return self.head(self.body(self.stem(inputs)))"


def test_a_limit_of_the_machine_is_no_verdict_on_the_model():
    def step(model, batch):
        threading.stack_size(1 << 47)  # root is exempt from `ulimit -u`, and this gives the same refusal
        threading.Thread(target=print).start()

    report = diagnose(Base, classification_batch, step)
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "machine-limit")
    assert report.summary == "The check could not be completed."


def test_an_in_place_error_of_the_models_own_is_not_blamed_on_ddp():
    class Overwrites(Base):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(16))

        def body(self, hidden):
            hidden = self.block(hidden * self.scale)
            self.scale.mul_(0.9)
            return hidden

    assert diagnose(Overwrites, classification_batch, cross_entropy).findings[0].id == "user-error"


def entropy_from_the_system(model, batch):
    return cross_entropy(model, batch) * (1 + int.from_bytes(os.urandom(4), "big") / 2**28)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (entropy_from_the_system, "two runs with the same seeds"),
        (lambda model, batch: cross_entropy(model, batch) * 0, "every gradient is zero"),
        (lambda model, batch: cross_entropy(model, batch) * (1 / model.find_unused_parameters), "ZeroDivisionError"),
    ],
    ids=["unrepeatable", "zero", "no reference"],
)
def test_what_cannot_be_established_is_inconclusive_with_the_reason(step, reason):
    report = diagnose(Base, classification_batch, step, ddp={"find_unused_parameters": True})
    assert (report.verdict, report.findings, report.facts["gradients_match"]) == ("inconclusive", [], None)
    assert reason in report.unknown["gradients_match"]


def test_no_fix_works_on_a_model_that_cannot_be_repeated():
    ddp = {"find_unused_parameters": True}
    report = diagnose(Once, classification_batch, entropy_from_the_system, ddp=ddp, fixes=True)
    assert report.findings[0].id == "ddp-ready-twice"
    assert {fix.outcome for fix in report.findings[0].fixes} == {"untested"}


def test_ranks_that_wait_for_each_other_are_ended_and_located():
    def waits(model, batch):
        loss = cross_entropy(model, batch)
        if dist.get_rank() == 0:
            dist.recv(torch.zeros(1), src=1)
        return loss

    cause = diagnose(Base, classification_batch, waits).findings[0]
    assert cause.id == "ddp-rank-mismatch"
    assert [rank["doing"] for rank in cause.facts["ranks"]] == ["is in `recv`", "has gone on to its next exchange"]
    assert cause.locations[0].code == "dist.recv(torch.zeros(1), src=1)"


def test_three_ranks_name_the_odd_one_out():
    def skips(model, batch):
        if dist.get_rank() != 1:
            dist.barrier()
        return cross_entropy(model, batch)

    cause = diagnose(Base, classification_batch, skips, ranks=3).findings[0]
    assert (cause.id, cause.locations[0].note) == ("ddp-rank-mismatch", "ranks 0 and 2")


def test_stopping_gives_no_verdict():
    def slow(model, batch):
        for _ in itertools.count():
            model(batch[0])

    run = tk.check(Base, classification_batch, slow)
    run.stop()
    assert (run.state, run.wait().verdict) == ("stopped", "inconclusive")


def test_cuda_at_the_top_of_a_file_goes_to_the_cpu():
    text = "import torch\nmake_batch = torch.randn(2, 3).cuda()\nmake_model = torch.nn.Linear(3, 1).cuda()\n"
    assert diagnose(Source(text)).verdict == "healthy"


def test_the_usual_alias_of_ddp_and_a_function_that_returns_a_loader_are_taken():
    text = """
import torch
from torch.nn.parallel import DistributedDataParallel as DDP
AUTOCAST = torch.bfloat16
def make_model(): return torch.nn.Linear(8, 1)
def make_batch(): return torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4)
"""
    report = diagnose(Source(text))
    assert (report.verdict, report.facts["tolerance"]) == ("healthy", 0.05), report


def test_loaders_of_unequal_length_are_a_hang():
    def make_loader():
        return DataLoader(torch.randn(40 + 4 * dist.get_rank(), 8), batch_size=4)

    cause = diagnose(Base, make_loader).findings[0]
    assert (cause.id, cause.facts["route"]) == ("ddp-rank-mismatch", "uneven-batches")


def test_a_healthy_model_is_warned_of_the_flag_that_would_break_it():
    report = diagnose(Once, classification_batch, cross_entropy, fixes=True)
    assert (report.verdict, report.facts["breaks_with"]) == ("healthy", {"find_unused_parameters": True})
    assert "`find_unused_parameters=False`" in report.summary


@pytest.mark.parametrize("step", [None, lambda model, batch: model.module.training_step(batch, 0)])
def test_a_lightning_modules_own_step_is_run_through_the_wrapper(step):
    class Lit(Base):
        automatic_optimization = True

        def training_step(self, batch, index):
            return self.block(self.stem(batch[0])).mean()

    cause = diagnose(Lit, classification_batch, step).findings[0]
    assert (cause.id, cause.names) == ("ddp-unused-params", ["head.weight", "head.bias"])


def calls_backward(model, batch):
    loss = cross_entropy(model, batch)
    loss.backward()
    return loss


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"make_model": lambda: "net"}, "must return a torch.nn.Module, not str"),
        ({"make_model": nn.ReLU}, "no parameter that requires a gradient"),
        ({"make_model": lambda: nn.LazyLinear(4)}, "lazy parameters"),
        ({"make_batch": lambda: None}, "make_batch returned None"),
        ({"step": lambda model, batch: model(batch[0])}, "a tensor of shape (8, 4)"),
        ({"step": calls_backward}, "calls backward itself"),
        ({"ddp": {"find_unused": True}}, "no keyword 'find_unused'"),
    ],
)
def test_bad_input_found_in_a_rank_is_named(change, words):
    report = diagnose(**{"make_model": Base, "make_batch": classification_batch, "step": cross_entropy, **change})
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "bad-input")
    assert words in report.findings[0].headline


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"make_model": "net"}, "make_model must be a module or a function"),
        ({"make_model": nn.Linear}, r"check calls make_model\(\)"),
        ({"make_batch": None, "step": cross_entropy}, "needs make_batch"),
        ({"step": lambda batch: 0}, r"check calls step\(model, batch\)"),
        ({"ddp": True}, "ddp must be a dict"),
        ({"ranks": 1}, "ranks must be"),
        ({"steps": 10**6}, "steps is limited"),
        ({"fixes": "no"}, "fixes must be True or False"),
    ],
)
def test_bad_arguments_are_refused_at_once(change, words):
    with pytest.raises(tk.BadInput, match=words):
        tk.check(**{"make_model": Base, "make_batch": classification_batch, **change})
