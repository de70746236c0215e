"""One table of inputs goes through every verb that takes them, and the verbs have to agree."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import trainkit as tk
from tests.gpu_memory.recorded import path_of
from trainkit.logs.missing import MISSING
from trainkit.units import format_bytes

JOB = """
import collections, dataclasses, types
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
Pair = collections.namedtuple("Pair", "x y")

@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    y: torch.Tensor

class Net(nn.Linear):
    def forward(self, x, y):
        return (super().forward(x) - y).square().mean()

def make_model():
    return Net(8, 8)

def make_batch():
    x, y = torch.randn(2, 6, 8)
    return {batch}

def step(model, batch):
    {step}
"""
# What `watch` takes in place of three functions.
AS_A_LOADER = """
model, loss_of = make_model(), step

def make_loader():
    batch = make_batch()
    return batch if isinstance(batch, DataLoader) else [batch] * 20

def step(batch):
    loss_of(model, batch).backward()
"""
AS_A_SCRIPT = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(make_model().cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(40):
    step(model, [tensor.cuda() for tensor in make_batch()]).backward()
    optimizer.step(); optimizer.zero_grad()
"""
PLAIN = "return model(*batch)"
SOUND = {
    "namedtuple": ("Pair(x, y)", "return model(batch.x, batch.y)"),
    "dict": ("{'x': x, 'y': y}", "return model(**batch)"),
    "dataclass": ("Sample(x, y)", "return model(batch.x, batch.y)"),
    "nested": ("types.SimpleNamespace(inputs=[{'x': x}], y=y)", "return model(batch.inputs[0]['x'], batch.y)"),
    "loader": ("DataLoader(TensorDataset(*torch.randn(2, 120, 8)), 6)", PLAIN),
    "moves to cuda": ("x, y", "return model(*[tensor.cuda() for tensor in batch])"),
    "makes on cuda": ("x, y", "return model(*batch) + batch[0].new_zeros(1, device='cuda').sum()"),
    "reads the loss": ("x, y", "loss = model(*batch); print(f'{loss.item():.1f}'); return loss"),
}
STEP_LINE = JOB.splitlines().index("    {step}") + 1
FORWARD_LINE = JOB.splitlines().index("    def forward(self, x, y):") + 2
CRASHES = {
    "typo": ("return model(*batch) + penalty", "user-error", STEP_LINE),
    "shapes": ("return model(batch[0][:, :7], batch[1])", "user-error", FORWARD_LINE),
    "missing file": ("return model(*batch), open('absent/labels.txt')", "file-error", STEP_LINE),
}
VERBS = {
    "check": lambda source: tk.check(source, steps=2, fixes=False, device="cpu"),
    "fit": lambda source: tk.fit(source, gpu="T4", measure=False, search=False),
    "watch": lambda source: tk.watch(source, prove=False, seconds=120),
}


def job(step=PLAIN, batch="x, y"):
    return JOB.format(batch=batch, step=step)


def through(verbs, text, path="job.py", for_watch=""):
    """Each verb's finished run."""
    runs = {}
    for verb in verbs:
        Path(path).write_text(text + (for_watch if verb == "watch" else ""), encoding="utf-8")
        runs[verb] = VERBS[verb](tk.Source.from_file(path))
        runs[verb].wait()
    return runs


def answers(runs):
    return {verb: (run.state, run.report.verdict, [f.id for f in run.report.findings]) for verb, run in runs.items()}


def assert_all_say(runs, state, verdict, *ids):
    assert answers(runs) == dict.fromkeys(runs, (state, verdict, [*ids])), [run.report for run in runs.values()]


def blamed(report):
    return {(Path(place.file).name, place.line) for place in report.findings[0].locations}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_batch_or_step_is_healthy(name):
    batch, step = SOUND[name]
    runs = through(VERBS, job(step, batch), for_watch=AS_A_LOADER)
    assert_all_say(runs, "finished", "healthy")
    assert runs["fit"].report.facts["batch_size"] == 6


@pytest.mark.parametrize("form", ["functions", "script"])
@pytest.mark.parametrize("name", CRASHES)
def test_a_crash_has_one_cause_and_one_line(name, form):
    step, cause, line = CRASHES[name]
    if form == "script":
        runs = through(VERBS, (job(step) + AS_A_SCRIPT).replace("make_", "new_"))
    else:
        runs = through(VERBS, job(step), for_watch=AS_A_LOADER)
    if cause == "file-error":  # only a log's reader knows that the job ran where its files should be
        assert {(run.report.verdict, run.report.findings[0].id) for run in runs.values()} == {("inconclusive", MISSING)}
    else:
        assert_all_say(runs, "failed", "faulty", cause)
    assert [verb for verb, run in runs.items() if ("job.py", line) not in blamed(run.report)] == []


def test_explain_finds_the_same_in_the_crashs_log():
    step, cause, line = CRASHES["missing file"]
    Path("job.py").write_text(job(step) + "step(make_model(), make_batch())")
    report = tk.explain(subprocess.run([sys.executable, "job.py"], capture_output=True).stderr)
    assert (report.findings[0].id, blamed(report)) == (cause, {("job.py", line)})


@pytest.mark.parametrize("path", ["torch/train.py", "proj/lib/model.py", "my runs/编码器 (2).py"])
def test_the_users_file_is_theirs_wherever_it_lies(path):
    step, cause, line = CRASHES["missing file"]
    (path := Path("home", path)).parent.mkdir(parents=True)
    reports = [run.report for run in through(VERBS, job(step), path, AS_A_LOADER).values()]
    frames = [(path.absolute(), line), ("/env/lib/python3.12/site-packages/torch/serialization.py", 1)]
    log = "".join(f'  File "{file}", line {line}, in load\n' for file, line in frames)
    error = "FileNotFoundError: [Errno 2] No such file or directory: 'absent/labels.txt'"
    for report in (*reports, tk.explain(f"Traceback (most recent call last):\n{log}{error}\n")):
        assert report.findings[0].id in (cause, MISSING) and (path.name, line) in blamed(report), report


LIGHTNING = """
class Net(nn.Linear):
    automatic_optimization = True

    def training_step(self, batch, index):
        return {"loss": (super().forward(batch[0]) - batch[1]).square().mean()}

    def forward(self, x):
        raise NotImplementedError

del step
"""
# For the two verbs that train three functions.
ACCEPTED = {
    "no step": job() + "del step",
    "a LightningModule": job() + LIGHTNING,
    "a step that looks inside DDP": job("return model(*batch) + 0 * model.module.bias.sum()"),
    "a step with a collective": job("torch.distributed.all_reduce(batch[1]); return model(*batch)"),
    "batches that run out": job(batch="BATCHES.pop()") + "BATCHES = [tuple(torch.randn(2, 6, 8)) for _ in 'ab']",
    "a dtype's short name": job() + "AUTOCAST = 'bf16'",
    "a loop left beside them": job() + AS_A_SCRIPT,
}
REFUSED = {
    "no batch": job(batch="None"),
    "an empty loader": job(batch="iter([])"),
    "a step that calls backward": job("loss = model(*batch); loss.backward(); return loss"),
    "a loss that is no scalar": job("return model(*batch).expand(3)"),
    "a model that is wrapped": job() + "def make_model(): return nn.DataParallel(Net(8, 8))",
    "a frozen model": job() + "def make_model(): return Net(8, 8).requires_grad_(False)",
    "no such dtype": job() + "AUTOCAST = torch.int8",
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_check_and_fit_accept_the_same_functions(name):
    assert_all_say(through(["check", "fit"], ACCEPTED[name]), "finished", "healthy")


@pytest.mark.parametrize("name", REFUSED)
def test_check_and_fit_refuse_the_same_functions(name):
    assert_all_say(through(["check", "fit"], REFUSED[name]), "failed", "inconclusive", "bad-input")


@pytest.mark.quick
@pytest.mark.parametrize("verb", [tk.check, tk.fit])
def test_check_and_fit_refuse_the_same_arguments(verb):
    with pytest.raises(tk.BadInput, match=r"calls step\(model, batch\)"):
        verb(lambda: None, lambda: None, lambda batch: None)


def test_no_verb_lets_a_loop_beside_the_functions_overwrite_a_file():
    Path("best.pt").write_text("precious")
    saves = "torch.save(make_model().state_dict(), 'best.pt')\n"
    runs = through(VERBS, job() + saves, for_watch=AS_A_LOADER + "for batch in make_loader(): step(batch)")
    assert_all_say(runs, "finished", "healthy")
    assert Path("best.pt").read_bytes() == b"precious"


def test_fit_and_replay_know_the_same_cards():
    usable = format_bytes(VERBS["fit"](tk.Source(job())).wait().facts["gpu_bytes"])
    assert f"on a GPU of {usable}," in tk.replay(path_of("streams"), gpu="T4").summary


@pytest.mark.parametrize("tool", ["check", "fit", "watch"])
def test_every_tool_shows_the_gpus_that_the_command_names(tool):
    text = """\
import os, torch
assert torch.cuda.is_available() and torch.cuda.device_count() >= 3
int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ.get("LOCAL_RANK", 0))])
model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(400):
    model(torch.randn(8, 4).cuda()).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
"""
    report = getattr(tk, tool)(replace(tk.Source(text, "train.py"), arguments=("device=0,2",))).wait()
    assert report.verdict == "healthy", report


@pytest.mark.slow
def test_every_tool_treats_an_endless_sampler_as_a_stream():
    script = """
import torch
from torch.utils.data import DataLoader, RandomSampler
data = torch.randn(100, 8)
loader = DataLoader(data, 32, sampler=RandomSampler(data, replacement=True, num_samples=10**10))
model = torch.nn.Linear(8, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in loader:
    optimizer.zero_grad()
    model(x.cuda()).square().mean().backward()
    optimizer.step()
"""
    report = tk.diagnose(tk.Source(script, "train.py")).wait()
    assert [question.answer for question in report.questions] == ["passed"] * 4, report


EVALUATES_BY_COUNT = """
import os, torch
from torch.utils.data import DataLoader, IterableDataset

class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(16)

def batches():
    for x in DataLoader(Endless(), 4):
        yield x.cuda()

@torch.no_grad()
def estimate_loss(iterations):
    model.eval()
    losses, stream = torch.zeros(iterations), batches()
    for k in range(iterations):
        losses[k] = model(next(stream)).square().mean().item()
    model.train()
    return losses.mean()

model = torch.compile(torch.nn.Sequential(torch.nn.Linear(16, 1024), torch.nn.Linear(1024, 1024)).cuda())
optimizer, stream, step = torch.optim.AdamW(model.parameters()), batches(), 0
while True:
    if step % 100_000 == 0:
        estimate_loss({iterations})
    model(next(stream)).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
    step += 1
"""


@pytest.mark.slow
def test_every_tool_gets_through_an_evaluation_that_counts_its_own_batches():
    report = tk.diagnose(tk.Source(EVALUATES_BY_COUNT.format(iterations=300), "train.py"), search=False).wait()
    assert (report.verdict, report.findings) == ("healthy", []), report
    left_out = {question.topic: question.left_out for question in report.questions}
    assert "`torch.compile`" in left_out["Host memory"]
    assert "tensors left on the CPU" not in left_out["Training loop"]  # `fit` has looked for them


def test_check_shortens_an_evaluation_that_would_take_hours():
    report = tk.check(tk.Source(EVALUATES_BY_COUNT.format(iterations=10**7), "train.py"), fixes=False).wait()
    assert report.verdict == "healthy", report
    assert "tensors left on the CPU" in report.questions[-1].left_out


BEFORE_TRAINING = """import torch
from torch import nn
model, y = nn.Linear(8, 8).cuda(), torch.randn(4, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
{lines}
for step in range(10):
    model(torch.randn(4, 8).cuda()).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
"""
WORK_ON_A_GPU = """
y + torch.ones(8, device=torch.cuda.current_device()) + y.new_ones(8, device=0) + torch.cuda.BFloat16Tensor(8)
torch.cuda.memory_stats()["allocated_bytes.all.peak"], torch.cuda.reset_max_memory_cached(), torch.cuda.seed_all()
with torch.cuda.nvtx.range("step"):
    torch.cuda.memory._record_memory_history()
torch.cuda.amp.GradScaler().state_dict()["scale"], torch.fft.fftfreq(8, device="cuda")
with torch.no_grad():
    nn.parallel.data_parallel(model, y, range(1))
torch.jit.trace(model, y)
torch.save(torch.ones(8), "y.pt")
y + torch.load("y.pt", map_location=lambda storage, _: storage.cuda(0))
y + torch.load("y.pt", map_location={"cpu": "cuda:0"})
torch.load("y.pt", map_location=lambda storage, _: storage).numpy()
"""


@pytest.mark.parametrize("verb", ["check", "fit"])
@pytest.mark.parametrize(
    ("lines", "verdict"),
    [
        (WORK_ON_A_GPU, "healthy"),
        ("torch.cuda.get_device_properties(0).L2_cache_size", "inconclusive"),
        ("nn.parallel.replicate(model, [0])", "inconclusive"),
        ("[y].cuda()", "faulty"),
    ],
    ids=["works", "asks about the GPU", "needs a GPU", "wrong anywhere"],
)
def test_code_that_works_on_a_gpu_is_never_called_faulty(verb, lines, verdict):
    run = through([verb], BEFORE_TRAINING.format(lines=lines))[verb]
    assert run.report.verdict == verdict, run.report


@pytest.mark.parametrize("verb", ["check", "fit"])
def test_usual_calls_on_a_ddp_model_are_healthy(verb):
    lines = """
import copy
torch.distributed.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(model, device_ids=[0])
average = copy.deepcopy(model).to(model.device)
model._set_static_graph()
torch.autograd.set_detect_anomaly(True)
"""
    run = through([verb], BEFORE_TRAINING.format(lines=lines))[verb]
    assert run.report.verdict == "healthy", run.report


@pytest.mark.parametrize("verb", ["check", "watch"])
@pytest.mark.skipif(torch.cuda.is_available(), reason="watch would use the GPU")
def test_code_that_requires_a_real_gpu_has_no_verdict_on_the_cpu(verb):
    assert_all_say(
        through([verb], BEFORE_TRAINING.format(lines="assert y.is_cuda")), "failed", "inconclusive", "needs-gpu"
    )


def test_a_rank_that_exits_normally_does_not_end_a_slower_one():
    Path("train.py").write_text(BEFORE_TRAINING.format(lines=""))
    Path("run.sh").write_text(f'{sys.executable} train.py\nsleep "${{RANK:-0}}"\n')
    report = tk.check(command=["bash", "run.sh"], fixes=False).wait()
    assert report.verdict == "healthy" and "end of the script" in report.questions[-1].detail, report
