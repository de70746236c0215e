"""A real job that uses torch saves what it would alone, and its failure is known without its output."""

import json
import os
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.slow

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, nothing is sent to the CPU")

SAVES = """
import os, sys, torch
from torch import nn
torch.manual_seed(0)
class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.noise, self.generator = torch.randn_like, torch.Generator().manual_seed(1)
model = Noisy().to(sys.argv[2])
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
loader = torch.utils.data.DataLoader(torch.rand(40, 4), shuffle=True, generator=model.generator)
for x in loader:
    model(x.to(sys.argv[2]) + model.noise(x)).sum().backward()
    optimizer.step()
os.mkdir(sys.argv[1])
torch.save([model, optimizer, loader, model.generator], f"{sys.argv[1]}/last.pt")
"""
UNCHANGED = """
import json, os, sys, torch, transformers
arguments = transformers.TrainingArguments("out", bf16=True, use_cpu=True)
try:
    chosen = transformers.TrainingArguments("out", bf16=True)
    chosen = [chosen.bf16, chosen.use_cpu]
except ValueError as error:
    chosen = str(error)
generator = type(torch.Generator()) is torch.Generator
environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRAINKIT_JOB")}
json.dump([arguments.bf16, chosen, generator, repr(torch.zeros).split(" at ")[0], environment, sys.path], sys.stderr)
"""
FIRST_REQUESTS = """
import os, pickle, traceback, torch, torch.distributed as dist
requests = [
    "torch.zeros(1, device='cuda')",
    "torch.ones(1).cuda()",
    "torch.nn.Linear(1, 1).cuda()",
    "torch.ones(1).type(torch.cuda.FloatTensor)",
    "torch.cuda.set_device(0)",
    "dist.init_process_group('nccl', store=dist.HashStore(), rank=0, world_size=1)",
]
for request in requests:
    if os.fork() == 0:
        try:
            exec(request)
            held = [torch.Generator("cuda"), torch.cuda.Stream(), torch.Tensor.to, torch.ones(1).pin_memory().cuda]
            assert b"trainkit" not in pickle.dumps(held) and not torch.cuda.is_available()
            assert not {"CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"} & set(os.environ)
        except Exception:
            print(request, traceback.format_exc(), flush=True)
        os._exit(0)
    os.wait()
"""


def python(folder, script, *arguments, watched=True):
    """The report, and what the job printed. Its output goes to a pipe, which trainkit cannot read."""
    (folder / "train.py").write_text(script)
    prefix = [sys.executable, "-m", "trainkit", "watch", "--json", "--"] if watched else []
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [*prefix, sys.executable, "train.py", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return json.loads(done.stdout) if watched else None, done.stderr


@needs_no_gpu
def test_a_checkpoint_has_the_same_bytes_as_alone_even_after_cuda_was_sent_to_the_cpu(tmp_path):
    python(tmp_path, SAVES, "alone", "cpu", watched=False)
    for device in ("cpu", "cuda"):
        report, printed = python(tmp_path, SAVES, device, device)
        assert (report["facts"]["exit_code"], report["facts"]["steps"]) == (0, 40), printed
        assert ("ran on the CPU" in json.dumps(report)) == (device == "cuda")
        assert (tmp_path / device / "last.pt").read_bytes() == (tmp_path / "alone" / "last.pt").read_bytes()


@needs_no_gpu
def test_trainers_precision_and_the_environment_are_as_alone(tmp_path):
    pytest.importorskip("transformers")
    alone, watched = (python(tmp_path, UNCHANGED, watched=each)[1].splitlines()[-1] for each in (False, True))
    assert json.loads(watched) == json.loads(alone)


@needs_no_gpu
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_each_way_to_ask_for_cuda_sends_the_rest_to_the_cpu(tmp_path):
    report, printed = python(tmp_path, FIRST_REQUESTS)
    assert (report["facts"]["exit_code"], printed) == (0, "")


@needs_no_gpu
def test_lightning_is_changed_only_if_it_is_told_to_use_a_gpu(tmp_path):
    pytest.importorskip("lightning")
    script = """
import lightning as L
assert L.Trainer(precision="bf16-mixed", logger=False).precision == "bf16-mixed"
assert L.Trainer(accelerator="gpu", devices=1, logger=False).strategy.root_device.type == "cpu"
"""
    report, printed = python(tmp_path, script)
    assert report["facts"]["exit_code"] == 0, printed


CAUGHT = """
import sys, torch
try:
    {}["lr"]
except Exception:
    sys.exit(1)
"""
RANK_IS_KILLED = """
import os, torch
torch.multiprocessing.start_processes(lambda _: os.kill(os.getpid(), 9), start_method="fork")
"""
RANK_CRASHES = """
from torch.distributed.run import main
main(["--standalone", "--no-python", "sh", "-c", "ulimit -c 0; kill -SEGV $$$$"])  # torchrun reads $$ as $
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize(
    ("script", "words"),
    [(CAUGHT, "KeyError: 'lr'"), (RANK_IS_KILLED, "was killed, most likely"), (RANK_CRASHES, "crashed in native code")],
    ids=["sys.exit", "spawn", "torchrun"],
)
def test_a_failure_that_is_only_printed_is_known_from_the_journal(tmp_path, script, words):
    report, _ = python(tmp_path, script)
    assert words in report["findings"][0]["headline"], report["findings"]
