"""`check` on scripts and commands as they are, on real ranks."""

import sys
from pathlib import Path

import pytest

import trainkit as tk
from tests.gradients.scripts import BARRIER, FAULTY, HEALTHY, LOSS, OPTIMIZER, PLAIN, STEP, Variant
from tests.inject.conftest import contents
from trainkit.report import catalog
from trainkit.views.outline import is_change

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
NO_DDP = """\
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return self.body(x)
torch.manual_seed(0)
model = Net().to("cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1000):
    optimizer.zero_grad()
    model(torch.randn(2, 4, device="cuda")).square().mean().backward()
    optimizer.step()
"""


def check(text, **options):
    return tk.check(tk.Source(text, "train.py"), device="cpu", **options).wait()


def apply(edit, text):
    """As a person would: replace the lines that the edit removes, or put its new lines at the top."""
    cut = 1 if edit.startswith("--- ") else 2
    old, new = ([line[cut:] for line in edit.splitlines() if is_change(line) and line[0] == sign] for sign in "-+")
    assert "\n".join(old) in text
    return text.replace("\n".join(old), "\n".join(new), 1) if old else "\n".join([*new, text])


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_raises_no_alarm(name):
    report = check(HEALTHY[name].text)
    assert (report.verdict, report.findings) == ("healthy", []), report
    said = [report.summary, report.questions[-1].detail, *report.facts.get("notes", [])]
    assert HEALTHY[name].says in " ".join(said), report


@pytest.mark.parametrize("name", FAULTY)
@pytest.mark.slow
def test_a_faulty_script_gets_its_cause_its_line_and_only_the_fixes_that_work(name):
    case = FAULTY[name]
    report = check(case.text)
    assert report.verdict == "faulty", report
    cause = report.findings[0]
    assert cause.id == case.cause and cause.id in catalog.entries(), report
    assert case.route in (None, cause.facts.get("route")), report
    assert any(case.at in place.code for place in cause.locations), report
    assert {fix.id for fix in cause.fixes if fix.outcome == "works"} == case.works, report


def test_a_hang_gives_each_ranks_batches_and_last_collective():
    ranks = check(FAULTY["uneven loaders"].text, fixes=False).findings[0].facts["ranks"]
    assert [(rank["batches"], rank["steps"]) for rank in ranks] == [(5, 4), (4, 4)]
    assert all("all-reduce" in rank["last_collective"] for rank in ranks)


def test_a_missing_set_epoch_is_advice():
    report = check(PLAIN.replace("sampler.set_epoch(epoch)", ""))
    assert (report.verdict, [finding.id for finding in report.findings]) == ("healthy", ["ddp-set-epoch"])


def test_a_script_without_ddp_is_wrapped_and_its_edit_works():
    report = check(NO_DDP)
    assert (report.findings[0].id, report.findings[0].names[0]) == ("ddp-unused-params", "spare.weight")
    assert "wrapped in DDP by check" in report.summary
    cured = check(apply(report.findings[0].fixes[0].edit, NO_DDP))
    assert (cured.verdict, cured.facts["ddp"]["find_unused_parameters"]) == ("healthy", True), cured


def test_the_edit_to_the_users_own_call_works():
    text = FAULTY["validation on one rank, through the wrapper"].text
    assert check(apply(check(text).findings[0].fixes[0].edit, text)).verdict == "healthy"


@pytest.mark.slow
def test_the_edit_for_a_gather_works():
    text = FAULTY["a local loss over gathered features"].text
    text = apply(check(text).findings[0].fixes[0].edit, text)
    text = "import torch\n" + text.replace("dist.all_gather(parts, z)", "parts = list(GatherWithGrad.apply(z))")
    report = check(text)
    assert (report.verdict, any("scales" in note for note in report.facts["notes"])) == ("healthy", False), report


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            PLAIN.replace("torch.manual_seed(0)", "open('no-such-config.json')"),
            "`no-such-config.json` is not on this machine",
        ),
        (
            "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()",
            "could not be completed",
        ),
        ("print('hello')", "without an optimizer step"),
        (PLAIN.replace(LOSS, f"{LOSS}; assert loss.is_cuda, 'needs a CUDA tensor'"), "could not be completed"),
        (PLAIN.replace("DDP(net, device_ids=[rank])", "net"), "not compared"),
    ],
    ids=["missing file", "missing argument", "no training", "needs a GPU", "no DDP in a group"],
)
def test_what_says_nothing_of_the_model_is_no_verdict(text, words):
    report = check(text)
    assert report.verdict == "inconclusive" and words in report.summary, report


def test_a_script_whose_training_is_an_assignment_is_a_script():
    text = """
import torch
def learn():
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(9):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
    return model
trained = learn()
"""
    assert tk.check(tk.Source(text), device="cpu").wait().verdict == "healthy"


def test_three_functions_beside_a_leftover_loop_run_as_the_script():
    functions = "def make_model(): return nn.Linear(8, 4)\ndef make_batch(): return torch.randn(2, 8)\n"
    report = check(FAULTY["no sampler"].text.replace("dist.init_", functions + "dist.init_"))
    assert report.findings[0].id == "ddp-same-data", report


@pytest.mark.parametrize("how", ["forked", "torchrun in a shell script", "spawned"])
@pytest.mark.slow
def test_no_trial_changes_a_file_and_each_can_resume(how, tmp_path, monkeypatch):
    resume = "assert torch.load('last.pt') == 'three days', 'an earlier trial left its checkpoint'\ndist.barrier()\n"
    save = f"{STEP}; torch.save('a trial', 'last.pt'); open(f'log{{rank}}.txt', 'a').write('x')"
    text = Variant({OPTIMIZER: resume + OPTIMIZER, STEP: save, BARRIER: ""}).text
    command = [*TORCHRUN, "train.py"]
    if how == "spawned":
        body = "".join(f"    {line}\n" for line in text.splitlines())
        variables = "RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE='2', MASTER_ADDR='localhost', MASTER_PORT='1'"
        head = f"def main(rank):\n    import os\n    os.environ.update({variables})\n"
        text = f"{head}{body}if __name__ == '__main__':\n    __import__('torch').multiprocessing.spawn(main, nprocs=2)"
        command = [sys.executable, "train.py"]
    elif how != "forked":
        (tmp_path / "run.sh").write_text(f"export PYTHONPATH=.\n{' '.join(command)} > out.log 2>&1\nrm last.pt\n")
        command = ["bash", "run.sh"]
    (tmp_path / "train.py").write_text(text)
    __import__("torch").save("three days", tmp_path / "last.pt")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    report = tk.check(command=command, device="cpu").wait()
    assert (report.verdict, report.facts["ranks"]) == ("healthy", 2), report
    assert contents(tmp_path) == before


def test_a_python_that_would_escape_the_guard_is_ended(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"import time\ntime.sleep(60)\nopen({str(tmp_path / 'harm')!r}, 'w')")
    report = tk.check(command=[sys.executable, "-I", str(script)]).wait(50)
    assert report.verdict == "inconclusive" and "replaces `PYTHONPATH`" in report.summary


def test_a_torch_that_is_too_old_is_watched_from_outside(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.9.1'")
    (tmp_path / "train.py").write_text("import torch\nraise ValueError('Unexpected keyword arguments: use_reentrant')")
    report = tk.check(command=[sys.executable, "-B", str(tmp_path / "train.py")]).wait()
    assert (report.verdict, report.findings[0].id) == ("faulty", "checkpoint-kwarg"), report
    assert "torch 1.9.1 is too old" in report.summary


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "takes one job"),
        ({"make_model": tk.Source(PLAIN), "command": ["python"]}, "takes one job"),
        ({"make_model": tk.Source(PLAIN), "ddp": {}}, "its own ddp"),
        ({"make_model": tk.Source(PLAIN), "fake": True}, "Fake tensors need"),
        ({"command": [str(Path("no", "such", "program"))]}, "program"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, words):
    with pytest.raises(tk.BadInput, match=words):
        tk.check(**arguments)


@pytest.mark.slow
def test_under_fsdp2_a_part_that_is_not_sharded_is_not_averaged():
    shard = "net; __import__('torch.distributed.fsdp').distributed.fsdp.fully_shard(next(net.children()))"
    report = check(PLAIN.replace("DDP(net, device_ids=[rank])", shard))
    assert (report.verdict, report.findings[0].id) == ("faulty", "ddp-unsynced-grads"), report
    assert "fully_shard" in report.findings[0].detail


def test_a_script_for_one_process_does_not_see_the_ranks_that_check_gave_it(tmp_path):
    start = "import os, torch\nif os.getenv('RANK', '-1') != '-1':\n    torch.distributed.get_rank()\n"
    (tmp_path / "train.py").write_text(start + "dict(os.environ)\n" + NO_DDP)
    report = tk.check(tk.Source.from_file(tmp_path / "train.py"), device="cpu", fixes=False).wait()
    assert [finding.id for finding in report.findings] == ["ddp-unused-params"], report
