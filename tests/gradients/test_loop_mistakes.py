"""Each mistake in a training loop is named at its line, and the code that only looks like it is healthy."""

import textwrap

import pytest
import torch

import trainkit as tk
from trainkit.views.text import render_short

HEADER = """\
import random
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""
STEP = "optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()"


def loop(*body, before=""):
    return f"{before}\nfor step in range(12):\n    x = torch.randn(6, 4)\n" + textwrap.indent("\n".join(body), "    ")


def with_workers(init, draw, options=""):
    return f"""
class Noisy(Dataset):
    def __init__(self):
        {init}
    def __len__(self):
        return 24
    def __getitem__(self, index):
        {draw}
        return torch.full((4,), float(noise)) + index
loader = DataLoader(Noisy(), 4, num_workers=2, {options})
for epoch in range(2):
    for x in loader:
        {STEP}
"""


MISTAKES = {
    "NaN in forward": (
        "not-finite",
        "sqrt",
        loop(
            "y = model(x)",
            "z = (y - 100 * (step > 4)).abs() if step < 5 else (-y.abs()).sqrt()",
            "optimizer.zero_grad(); z.mean().backward(); optimizer.step()",
        ),
    ),
    "NaN in backward": (
        "not-finite",
        "sqrt",
        loop("y = model(x)", "z = (y * 0).sqrt()", "optimizer.zero_grad(); z.mean().backward(); optimizer.step()"),
    ),
    "a new head": (
        "optimizer-misses-params",
        "SGD(",
        loop("model.zero_grad()", STEP, before="model[3] = nn.Linear(8, 2)"),
    ),
    "no zero_grad": (
        "grads-not-cleared",
        "optimizer.step()",
        loop("model(x).square().mean().backward()", "optimizer.step()"),
    ),
    "zero_grad too late": (
        "grads-discarded",
        "zero_grad",
        loop("model(x).square().mean().backward()", "optimizer.zero_grad()", "optimizer.step()"),
    ),
    "eval at a rare step": ("trains-in-eval", "eval()", loop(STEP, "if step % 5000 == 4999:", "    model.eval()")),
    "a copied generator": (
        "workers-repeat-random",
        "self.rng.",
        with_workers("self.rng = random.Random(0)", "noise = self.rng.random()"),
    ),
    "the same seeds in each epoch": (
        "workers-repeat-random",
        "np.random.",
        with_workers("pass", "noise = np.random.rand()", "worker_init_fn=np.random.seed"),
    ),
}
LOOK_ALIKES = {
    "a linear probe": loop(
        "model.zero_grad()", STEP, before="optimizer = torch.optim.SGD(model[3].parameters(), lr=0.01)"
    ),
    "SAM": loop("model(x).square().mean().backward()", "size = sum(p.grad.norm() for p in model.parameters())", STEP),
    "an adversarial input": loop("x.requires_grad_(); model(x).sum().backward(); x = (x + x.grad).detach()", STEP),
    "clearing by hand": loop(
        "model(x).square().mean().backward(); optimizer.step()", "for p in model.parameters(): p.grad.data.zero_()"
    ),
    "eval changes nothing": loop(STEP, before="model[1] = model[2] = nn.Identity(); model.eval()"),
    "a teacher": loop(
        "optimizer.zero_grad(); (model(x) - teacher(x).detach()).square().mean().backward(); optimizer.step()",
        before="import copy; teacher = copy.deepcopy(model).eval()",
    ),
    "a mask of -inf": loop(
        "y = model(x).repeat(1, 2).masked_fill(torch.tensor([True, False]), -torch.inf).softmax(1) * model(x)",
        "optimizer.zero_grad(); y.mean().backward(); optimizer.step()",
        before="model[1] = nn.Identity()",
    ),
    "seeded for each sample": with_workers(
        "self.rng = np.random.RandomState(0)", "self.rng.seed(index); noise = self.rng.rand()"
    ),
    "a generator made in each worker": with_workers(
        "self.rng = None",
        "noise = self.rng.random()",
        "worker_init_fn=lambda _: setattr(torch.utils.data.get_worker_info().dataset, 'rng', np.random.default_rng())",
    ),
}


def checked(body):
    return tk.check(tk.Source(HEADER + body, "train.py"), device="cpu").wait()


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_at_its_line(name):
    id, code, body = MISTAKES[name]
    report = checked(body)
    assert (report.verdict, report.findings[0].id) == ("faulty", id)
    assert code in report.findings[0].locations[0].code
    assert ("Training loop", "failed") in [(question.topic, question.answer) for question in report.questions]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_healthy(name):
    report = checked(LOOK_ALIKES[name])
    assert (report.verdict, report.findings) == ("healthy", [])


def test_a_healthy_report_names_what_it_says_nothing_about(tmp_path):
    plain = render_short(checked(loop(STEP)))
    assert "Not checked: numerical errors on a GPU, such as a float16 overflow." in plain
    before = "optimizer = torch.optim.SGD(model[3].parameters(), lr=0.01); model = torch.compile(model)"
    checked(loop(STEP, before=before).replace("range(12)", "range(10**6)")).save(tmp_path / "report.json")
    shown = " ".join(render_short(tk.load(tmp_path / "report.json")).split())
    assert shown.startswith("HEALTHY") and "Not checked: later steps, and the code after the training loop;" in shown
    assert "; `torch.compile`; whether `0.weight` should be trained" in shown  # and not `_orig_mod.0.weight`


def left_out(report):
    assert report.verdict == "healthy", report
    return [part for question in report.questions for part in question.left_out]


ON_A_GPU = "numerical errors on a GPU, such as a float16 overflow"
OWN_DDP = "torch.distributed.init_process_group('gloo'); model = nn.parallel.DistributedDataParallel(model)\n"
STREAM = f"""
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 3 * gradient)
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randn(40, 4))
for x in DataLoader(Stream(), 4, num_workers=1):
    x = x.cuda()
    {STEP.replace("model(x)", "Double.apply(model(x))")}
"""
SAMPLED = f"""
data = torch.linspace(0, 1, 320).view(80, 4)
for x in DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)):
    {STEP}
"""


def test_a_limit_is_named_only_for_a_job_that_it_applies_to():
    assert left_out(checked(OWN_DDP + SAMPLED)) == [ON_A_GPU]
    assert "the end of an epoch" in left_out(checked(loop(STEP).replace("range(12)", "range(10**6)")))
    assert left_out(checked(OWN_DDP + STREAM)) == [
        ON_A_GPU,
        "tensors left on the CPU",
        "whether the ranks read different samples",
        "the formula in `Double.backward`",
        "repeated random numbers in the workers",
    ]


def test_a_model_without_its_loop_says_so_and_gives_the_tolerance():
    alone = tk.check(torch.nn.Linear(4, 2), device="cpu").wait()
    assert left_out(alone) == ["your own data, loss and training loop", ON_A_GPU, "tensors left on the CPU"]
    assert alone.questions[0].detail == "correct for 3 steps, within 0.1%"
    with_data = tk.check(torch.nn.Linear(4, 2), torch.randn(3, 4), device="cpu").wait()
    assert left_out(with_data)[0] == "your own training loop"


LONG_EPOCH = f"""
loader = DataLoader(torch.randn(400_000, 4), 4)
for epoch in range(9):
    seen = 0
    for x in loader:
        {STEP}; seen += len(x)
    for x in DataLoader(torch.randn(400_000, 4), 4):
        model(x)
"""


def test_an_error_after_a_long_epoch_and_a_long_validation_is_found():
    report = checked(LONG_EPOCH + "    {}['accuracy']")
    assert (report.verdict, report.findings[0].facts["exception"]) == ("faulty", "KeyError")


@pytest.mark.slow
def test_an_error_that_skipping_may_have_caused_is_neither_a_fault_nor_a_pass():
    report = checked(LONG_EPOCH + "    assert seen == 400_000")
    assert report.verdict == "inconclusive" and "AssertionError" in report.questions[-1].detail


def test_a_backward_pass_inside_forward_is_not_called_a_bypass_of_ddp():
    report = checked(
        """
class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.critic = model, nn.Linear(4, 1)
        self.own = torch.optim.SGD(self.critic.parameters(), lr=0.1)
    def forward(self, x):
        self.own.zero_grad(); self.critic(x).square().mean().backward(); self.own.step()
        return self.net(x) + self.critic(x)
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Inner())
"""
        + loop(STEP)
    )
    assert report.verdict == "faulty" and "never calls" not in report.findings[0].detail


def test_code_at_one_late_step_is_run_but_not_the_code_that_ends_training():
    body = [STEP, "if step == 9000:", "    break", "if step == 5000:", "    print({}['stage'])"]
    report = tk.check(tk.Source(HEADER + loop(*body).replace("range(12)", "range(10**4)"), "train.py")).wait()
    assert (report.verdict, report.findings[0].locations[0].code) == ("faulty", "print({}['stage'])")


def test_an_error_in_a_call_that_trainkit_passes_on_is_the_users():
    report = tk.check(
        tk.Source(HEADER + loop(STEP, before="DataLoader([1], persistent_workers=True)"), "train.py")
    ).wait()
    assert (report.verdict, report.findings[0].id) == ("faulty", "user-error")


def test_a_patch_edits_only_the_wrapper():
    before = """\
from torch.nn.parallel import DistributedDataParallel as DDP
def cleanup_ddp(): pass
torch.distributed.init_process_group("gloo")
model[0].unused = nn.Parameter(torch.ones(1))
model = DDP(model)"""
    script = tk.Source(HEADER + loop(STEP, before=before) + "\ncleanup_ddp()\n", "train.py")
    added = tk.check(script).wait().findings[0].fixes[0].facts["patch"].split("\n+")[2:]
    assert [line.partition("\n")[0] for line in added] == ["model = DDP(model, find_unused_parameters=True)"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_that_is_a_module_does_not_count_as_a_long_validation(workers):
    code = f"""
import torch
from torch import nn
class Samples(torch.utils.data.Dataset):
    transform = nn.Tanh()
    def __len__(self):
        return 4000
    def __getitem__(self, index):
        return self.transform(torch.ones(4))
model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(200)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(2):
    for batch in torch.utils.data.DataLoader(torch.randn(20, 4), batch_size=2):
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(Samples(), batch_size=4000, num_workers={workers}):
            model(batch)
"""
    report = tk.check(tk.Source(code, "train.py"), device="cpu", timeout=120).wait()
    assert report.verdict == "healthy", report


def test_a_container_that_is_built_for_each_step_is_not_called_a_bypass_of_ddp():
    """ODE solvers put the model into a new module at each call."""
    report = checked(loop(STEP.replace("model(x)", "nn.Sequential(model)(x)")))
    assert (report.verdict, report.findings) == ("healthy", [])
