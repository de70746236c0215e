"""`tk.fit` on scripts and commands, as they are written."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import trainkit as tk
from tests.conftest import MOCK
from tests.gpu_memory.fit.jobs import left_out
from trainkit.cli import main
from trainkit.units import GiB, MiB

SCRIPTS = Path(__file__).parent / "scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
RANKS_WEIGHTS = 8 * 2048 * 2048 * 4
SMALL = """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(256, 4096), nn.ReLU(), nn.Linear(4096, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters())
def train(x):
    output = model(x.cuda())
    output.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return output
"""
LOOP = "for step in range(100_000):\n    train(torch.zeros(64, 256))\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.copytree(SCRIPTS, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(*words, launcher=(sys.executable,), **options):
    return tk.fit(command=[*launcher, *words], **{"gpu": "80GiB", "search": False} | options).wait()


def pasted(rest, start=SMALL, **options):
    return tk.fit(tk.Source(start + textwrap.dedent(rest)), **{"gpu": "T4", "search": False} | options).wait()


@pytest.mark.mock_cuda
@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, "epochs.py --batches 12 --epochs 6"),
        (1, "epochs.py --batches 12 --epochs 6 --keep"),
        (4, "ranks.py fsdp 5"),
    ],
)
def test_the_peaks_are_those_of_the_whole_script_on_the_mock_driver(mock_cuda, ranks, words):
    facts = run(*words.split(), launcher=[*TORCHRUN, f"--nproc-per-node={ranks}"]).facts
    done = mock_cuda(MOCK.with_name("record_script_peaks.py"), ranks, *words.split(), capacity="80GiB")
    truth = json.loads(done.stdout.splitlines()[-1])
    assert facts["peak_allocated_bytes"] == pytest.approx(truth["peak_allocated_bytes"], rel=0.02)
    assert facts["peak_reserved_bytes"] == pytest.approx(truth["peak_reserved_bytes"], rel=0.05)


def test_validation_is_reached_without_an_epoch_and_no_file_changes(project):
    (project / "best.pt").write_text("a week of training")
    before = sorted(project.iterdir())
    report = run("epochs.py")
    facts = report.facts
    assert (report.verdict, facts["peak_phase"], facts["batch_size"]) == ("healthy", "validation", 256)
    assert facts["steps"] < 10 and "during validation" in report.exhibits[0].text
    assert facts["settings"].items() >= {"model": "Sequential", "autocast": "float16", "optimizer": "AdamW"}.items()
    assert (project / "best.pt").read_text() == "a week of training" and sorted(project.iterdir()) == before


def test_what_validation_keeps_counts_for_the_batches_that_were_skipped():
    report = run("epochs.py", "--keep", gpu="8GiB")
    assert (report.facts["fits"], report.findings[0].id) == (False, "cuda-oom-capacity")
    assert report.facts["peak_allocated_bytes"] > 40 * 256 * MiB


@pytest.mark.parametrize("when", ["periodic", "final"])
def test_a_counter_of_the_scripts_own_leads_to_validation(when):
    facts = run("counted.py", when).facts
    assert facts["peak_phase"] == "validation" and facts["settings"]["accumulates"]
    assert facts["ledger"]["optimizer state"] > 0


def test_the_largest_batch_fits_when_the_script_is_given_it():
    largest = run("epochs.py", gpu="2GiB", search=True).facts["largest_batch"]
    assert run("epochs.py", "--batch", str(largest), gpu="2GiB").facts["fits"] is True
    assert run("epochs.py", "--batch", str(int(1.05 * largest)), gpu="2GiB").facts["fits"] is False


@pytest.mark.parametrize("batch", ["torch.zeros({}, 256)", "torch.randn({}, 256, device='cuda')"])
def test_batch_size_gives_what_editing_the_script_gives(batch):
    loop = f"for step in range(1000):\n    train({batch})"
    asked, edited = pasted(loop.format(64), batch_size=4000).facts, pasted(loop.format(4000)).facts
    assert (asked["batch_size"], asked["peak_allocated_bytes"]) == (4000, edited["peak_allocated_bytes"])


def test_batches_that_cannot_be_resized_give_no_largest_batch():
    report = pasted("data = torch.zeros(9999, 256).cuda()\nwhile True:\n    train(data[:64])", search=True)
    assert (report.facts["fits"], report.facts["largest_batch"]) == (True, None)
    assert "stayed as they were" in report.unknown["largest_batch"]


def test_a_rare_long_batch_is_found():
    loop = """
    batches = [torch.zeros(20_000 if number == 150 else 8 + number % 5, 256) for number in range(300)]
    for x in torch.utils.data.DataLoader(batches, batch_size=None):
        train(x)
    """
    assert pasted(loop).facts["peak_allocated_bytes"] > 20_000 * 4096 * 4


def test_a_loop_over_frames_is_not_cut():
    loop = """
    for step in range(1000):
        total = 0
        for frame in range(30):
            total = total + model(torch.zeros(256, 256).cuda()).mean()
        total.backward()
        optimizer.step()
    """
    assert pasted(loop).facts["ledger"]["activations"] >= 28 * 256 * 4096 * 4


def test_gradients_from_autograd_grad_and_updates_by_hand():
    loop = """
    for step in range(100_000):
        loss = model(torch.zeros(64, 256).cuda()).mean()
        for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())):
            weight.grad = gradient
        optimizer.step()
    """
    assert pasted(loop).facts["ledger"]["optimizer state"] > 0
    by_hand = """
    del optimizer
    for step in range(100_000):
        model(torch.zeros(64, 256).cuda()).mean().backward()
        for weight in model.parameters():
            weight.data -= weight.grad
        print(torch.tensor([weight.sum(), step], device="cuda"))
    """
    assert pasted(by_hand).facts["steps"] < 10


@pytest.mark.parametrize(("keeper", "ids"), [("[]", ["cuda-memory-growth"]), ("collections.deque(maxlen=40)", [])])
def test_a_leak_is_told_from_a_queue(keeper, ids):
    loop = f"""
    import collections
    kept = {keeper}
    for step in range(100_000):
        train(torch.zeros(64, 256))
        kept.append(torch.zeros(1 << 20, device="cuda"))
    """
    report = pasted(loop)
    assert [finding.id for finding in report.findings][:1] == ids
    assert report.facts["fits"] is (not ids) and report.facts["safe_reserved_bytes"] > 40 * 4 * MiB


@pytest.mark.parametrize(("how", "gradients", "state"), [("ddp", 2, 2), ("zero", 2, 0.5), ("fsdp", 0.25, 0.5)])
def test_one_rank_of_four(how, gradients, state):
    facts = run("ranks.py", how, "9999", launcher=[*TORCHRUN, "--nproc-per-node", "4"]).facts
    assert facts["settings"]["cards"] == 4
    assert facts["ledger"]["optimizer state"] == pytest.approx(state * RANKS_WEIGHTS, rel=0.01)
    assert 0 < facts["ledger"]["gradients"] <= gradients * RANKS_WEIGHTS


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_a_shell_script_gives_one_rank_of_several_nodes_and_goes_no_further(project):
    launch = f"{' '.join(TORCHRUN)} --nnodes 2 --nproc-per-node 4 --master-addr 127.0.0.1 ranks.py zero 9999"
    (project / "go.sh").write_text(f"export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n{launch}\nsleep 999\n")
    facts = run("go.sh", launcher=["sh"], timeout=300).facts
    assert (facts["settings"]["cards"], facts["settings"]["conf"]) == (8, "expandable_segments:True")
    assert facts["ledger"]["optimizer state"] == pytest.approx(RANKS_WEIGHTS / 4, rel=0.01)


def test_trainer_evaluates_and_from_pretrained_needs_no_weights(project):
    pytest.importorskip("accelerate")
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    (project / "config.json").write_text(json.dumps(config | {"num_attention_heads": 4, "vocab_size": 8000}))
    facts = run("trainer.py", ".", launcher=[*TORCHRUN, "--nproc-per-node", "2"]).facts
    assert (facts["peak_phase"], facts["batch_size"]) == ("validation", 4)
    assert facts["settings"].items() >= {"model": "LlamaForCausalLM", "ddp": True, "autocast": "bfloat16"}.items()


@pytest.mark.slow
def test_lightning_validates_on_the_cards_that_it_asks_for():
    pytest.importorskip("lightning")
    facts = run("-B", "lightning_module.py").facts  # with a flag it is not forked, so Lightning imports torch
    assert (facts["peak_phase"], facts["settings"]["cards"], facts["settings"]["model"]) == (
        "validation",
        4,
        "Autoencoder",
    )


def test_what_is_left_out_comes_right_after_the_answer():
    report = pasted("model = torch.compile(model)\n" + LOOP)
    assert left_out(report) == ["`torch.compile`", "the validation pass"]
    summary = report.summary
    assert (
        summary.startswith("Fits the T4")
        and "GiB. `torch.compile` is not modelled" in summary
        and "No validation pass" in summary
    )


VALIDATE = "with torch.no_grad():\n    model.eval()(torch.zeros(1, 256).cuda())\n"


@pytest.mark.parametrize(("batches", "parts"), [(300, []), (30_000, ["a rare batch that is larger than those seen"])])
def test_batches_of_many_shapes_are_left_out_unless_all_were_seen(batches, parts):
    loader = f"torch.utils.data.DataLoader(range({batches}), collate_fn=lambda n: torch.zeros(8 + n[0] % 5, 256))"
    assert left_out(pasted(f"for x in {loader}:\n    train(x)\n{VALIDATE}")) == parts


def test_a_script_that_was_ended_early_says_so(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    report = pasted("while True:\n    train(torch.zeros(64, 256))\n" + textwrap.indent(VALIDATE, "    "))
    assert left_out(report) == ["later stages of the script", "the job's allocator options"]


def test_deepspeed_is_trainkits_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deepspeed.py").write_text("def initialize(model): ...")
    (tmp_path / "train.py").write_text("import torch, deepspeed\ndeepspeed.initialize(torch.nn.Linear(2, 2))")
    report = tk.fit(tk.Source.from_file("train.py"), gpu="T4").wait()
    assert (report.verdict, report.findings[0].headline[:26]) == ("inconclusive", "DeepSpeed is not supported")


def test_values_that_the_model_branches_on_are_computed():
    start = SMALL.replace("nn.ReLU()", "Routed()").replace(
        "model =", "class Routed(nn.Module):\n    def forward(self, x): return x[x[:, 0] > -99]\nmodel =", 1
    )
    report = pasted(LOOP, start)
    assert (report.verdict, report.facts["method"]) == ("healthy", "cpu")


@pytest.mark.parametrize(
    ("rest", "verdict", "finding"),
    [
        ("train(torch.zeros(64, 255))", "faulty", "user-error"),
        ("trian(torch.zeros(64, 256))", "faulty", "user-error"),
        ("assert model(torch.zeros(64, 256).cuda()).data_ptr()", "inconclusive", "fit-untraceable"),
        ("import flash_attn\n" + LOOP, "inconclusive", "fit-untraceable"),
        ("print(model(torch.zeros(64, 256).cuda()))", "inconclusive", "fit-no-training"),
        ("model.cpu()\ntorch.Tensor.cuda = lambda x: x\n" + LOOP, "inconclusive", "fit-no-training"),
    ],
)
def test_without_figures_the_blame_goes_where_it_belongs(rest, verdict, finding):
    report = pasted(rest)
    assert (report.verdict, report.findings[0].id, report.facts["fits"]) == (verdict, finding, None)


def test_a_failure_after_the_steps_is_said_and_is_not_healthy():
    report = pasted(LOOP + "raise KeyError('the validation set')")
    assert report.facts["peak_allocated_bytes"] and "KeyError: 'the validation set'" in report.summary
    assert report.verdict == "faulty"


def test_the_command_takes_a_script_or_a_command(capsys):
    for words in (["epochs.py"], ["--", sys.executable, "epochs.py"]):
        assert main(["fit", "--json", "--no-search", "--gpu", "1GiB", *words]) == 1
        assert json.loads(capsys.readouterr().out)["facts"]["safe_reserved_bytes"] > GiB


def test_the_panel_takes_a_script():
    pytest.importorskip("ipywidgets")
    panel = tk.fit_panel(tk.Source(SMALL + LOOP), gpu="T4", search=False)
    assert panel.values.keys() == {"batch_size", "gpu", "conf"}
    assert panel.set(batch_size=128, gpu="RTX3060").wait().summary.startswith("Fits the RTX3060")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "takes one job"),
        ({"command": ["no-such-program"]}, "no such program"),
        ({"command": [sys.executable, "epochs.py"], "autocast": "bfloat16"}, "set autocast in the script"),
        ({"command": [sys.executable, "epochs.py"], "make_batch": 1}, "its own make_batch"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(tk.BadInput, match=message):
        tk.fit(**options)
