"""A model with no data and no loop, through the tools."""

import re

import pytest
import torch
from torch import nn

import trainkit as tk
from tests.alone.models import IMPORTS, READY_TWICE

SLOW = pytest.mark.slow


def small_class():
    class Net(nn.Module):
        def __init__(self, width=6):
            super().__init__()
            self.features, self.head = nn.Conv2d(3, width, 3), nn.Linear(width, 4)

        def forward(self, images):
            return self.head(self.features(images).mean((2, 3)))

    return Net


def lightning_class():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_class()()

        def training_step(self, batch, index):
            images, labels = batch
            loss = nn.functional.cross_entropy(self.net(images), labels)
            self.log("loss", loss)
            return loss

    return Classifier


def class_with_arguments():
    class Net(small_class()):
        def __init__(self, width):
            super().__init__(width)

    return Net


MODELS = {
    "class": small_class,
    "instance": lambda: small_class()().eval(),
    "arguments": class_with_arguments,
    "lightning": lambda: lightning_class()(),
}


@pytest.mark.parametrize(
    ("tool", "kind"),
    [
        (tk.check, "instance"),
        pytest.param(tk.check, "arguments", marks=SLOW),
        (tk.fit, "class"),
        pytest.param(tk.fit, "instance", marks=SLOW),
        *(pytest.param(tk.diagnose, kind, marks=SLOW) for kind in MODELS),
        *(pytest.param(tool, "lightning", marks=SLOW) for tool in (tk.check, tk.fit)),
    ],
)
def test_a_model_gets_a_verdict_and_the_report_names_its_input(tool, kind):
    options = {tk.check: {"fixes": False}}.get(tool, {"gpu": "T4", "search": False})
    report = tool(MODELS[kind](), **options).wait()
    assert report.verdict == "healthy", report
    assert "made up" in report.summary and "[2, 3, 64, 64] float32" in report.summary


def test_input_shape_changes_the_input_and_the_memory():
    small, large = (tk.fit(small_class(), input_shape=(3, side, side), search=False).wait() for side in (32, 512))
    assert "[2, 3, 32, 32]" in small.facts["input"] and "[2, 3, 512, 512]" in large.facts["input"]
    assert large.facts["peak_allocated_bytes"] > small.facts["peak_allocated_bytes"] + 2 * 3 * 500 * 500 * 4


def test_an_input_shape_that_the_model_refuses_is_not_its_fault():
    report = tk.check(small_class(), input_shape="5, 32, 32").wait()
    assert report.verdict == "inconclusive" and "3 channels" in report.findings[0].detail, report


@pytest.mark.parametrize("shape", ["three", "3, 0", (3, -1), ";"])
def test_an_input_shape_must_be_a_shape(shape):
    with pytest.raises(tk.BadInput, match="shape of one sample"):
        tk.check(small_class(), input_shape=shape)


def test_input_shape_does_not_go_with_a_batch():
    with pytest.raises(tk.BadInput, match="batches of its own"):
        tk.check(small_class(), torch.ones(2, 3, 8, 8), input_shape=(3, 8, 8))


def test_a_fault_of_the_model_is_found():
    report = tk.check(tk.Source(READY_TWICE), fixes=False).wait()
    assert (report.verdict, report.findings[0].id) == ("faulty", "ddp-ready-twice"), report


SPARE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, condition=None):
        return self.body(x){}
"""


@pytest.mark.parametrize(
    ("ending", "verdict"), [("", "faulty"), (" if condition is None else self.spare(condition)", "inconclusive")]
)
def test_an_unused_layer_is_a_fault_only_if_no_other_call_could_use_it(ending, verdict):
    report = tk.check(tk.Source(IMPORTS + SPARE.format(ending)), fixes=False).wait()
    assert (report.verdict, report.findings[0].id) == (verdict, "ddp-unused-params"), report


SCALES_ITS_GRADIENT = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.strength, None

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 3)

    def forward(self, x, strength):
        return Scale.apply(self.body(x), strength)
"""


@pytest.mark.parametrize("tool", [tk.fit, pytest.param(tk.diagnose, marks=SLOW)])
def test_an_error_in_backward_that_a_guess_caused_is_no_fault(tool):
    report = tool(tk.Source(IMPORTS + SCALES_ITS_GRADIENT), gpu="T4").wait()
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "user-error"), report


@pytest.mark.parametrize(
    ("demo", "is_alone"),
    [
        ("Net().training_step(batch, 0)", True),
        ("Net()(x).sum().backward()", True),
        ("optimizer = torch.optim.SGD(weights)\nNet()(x).sum().backward()", False),
        ("train_one_epoch(Net())", False),
    ],
)
def test_a_demo_is_not_a_training_loop(demo, is_alone):
    assert tk.Source(IMPORTS + SPARE.format("") + demo).is_model_alone() is is_alone


CANNOT_BE_GUESSED = """
class Net(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.body = {"plain" + "-linear": nn.Linear}[recipe](4, 4)

    def forward(self, x):
        return self.body(x)
"""
NEEDS_A_RECORD = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)

    def forward(self, record):
        return self.body(record.split(":")[0] == "a" and torch.ones(2, 4))
"""


@pytest.mark.parametrize(
    ("code", "made_up", "own"),
    [(CANNOT_BE_GUESSED, r"recipe=\w+", "recipe='plain-linear'"), (NEEDS_A_RECORD, r"torch.randn\(.*?\)", "'a:b'")],
    ids=["constructor", "input"],
)
def test_the_lines_to_add_work_with_the_users_own_values(code, made_up, own):
    (finding,) = tk.check(tk.Source(IMPORTS + code)).wait().findings
    assert finding.id == "needs-example"
    lines, changes = re.subn(made_up, own, finding.fixes[0].edit)
    assert changes == 1, lines
    report = tk.check(tk.Source(IMPORTS + code + lines), fixes=False).wait()
    assert report.verdict == "healthy", report


STORES_ITS_DEVICE = """
class Net(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.body, self.device = nn.GRU(4, 3, batch_first=True), device

    def forward(self, x):
        return self.body(x, torch.zeros(1, len(x), 3).to(self.device))[0]

Net()(torch.ones(2, 5, 4))
"""


def test_a_device_argument_follows_the_model():
    report = tk.fit(tk.Source(IMPORTS + STORES_ITS_DEVICE), gpu="T4", search=False).wait()
    assert report.verdict == "healthy", report


RETURNS_A_DISTRIBUTION = """
class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 3)

    def forward(self, x):
        return [torch.distributions.Categorical(logits=self.body(x)) for _ in range(16)]
"""


def test_a_model_that_returns_distributions_is_traced_on_shapes():
    report = tk.fit(tk.Source(IMPORTS + RETURNS_A_DISTRIBUTION), gpu="T4", search=False).wait()
    assert (report.verdict, report.facts["method"]) == ("healthy", "shapes"), report
