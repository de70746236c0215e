import html
import re

import pytest

from tests.alone.models import READY_TWICE
from tools.kernel import CellFailed, start_kernel

SCRIPT = """
model = torch.nn.Linear(WIDTH, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.randn(16, WIDTH), batch_size=4):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
EARLIER_CELL = """
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = torch.nn.Linear(WIDTH, 2).to(device)
loader = torch.utils.data.DataLoader(torch.randn(400, WIDTH), batch_size=4)
optimizer = None
epoch = 0

def train(model, loader):
    losses = []
    for _ in range(3):
        for batch in loader:
            loss = model(batch.to(device)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with start_kernel(tmp_path_factory.mktemp("k")) as kernel:
        kernel.run("%load_ext trainkit\nimport threading, torch\nWIDTH = 5\nunrelated = threading.Lock()")
        yield kernel


def test_a_cell_runs_only_in_ranks_with_what_it_needs_from_earlier_cells(kernel):
    kernel.run("""%%trainkit check --as run --steps 2
guard = threading.Lock()
def make_model():
    return torch.nn.Linear(WIDTH, 2)
def make_batch():
    return torch.randn(4, WIDTH + 1)
def step(model, batch):
    return model(batch).sum()
""")
    count = next(m["content"]["execution_count"] for m in kernel.messages if m["msg_type"] == "execute_input")
    kernel.run(f"""
finding = run.wait().findings[0]
assert "cannot be multiplied" in finding.headline and "guard" not in globals(), run
place = finding.locations[0]
assert (place.file, place.line, place.code) == ("Cell In[{count}]", 8, "return model(batch).sum()"), place
""")


def test_spawned_workers_get_a_cell_whose_globals_cannot_be_pickled(kernel):
    kernel.run("""%%trainkit watch --as run --epochs 1
guard = threading.Lock()
class Guarded(torch.utils.data.Dataset):
    def __len__(self):
        return 6
    def __getitem__(self, i):
        with guard:
            return torch.ones(WIDTH)
def make_loader():
    return torch.utils.data.DataLoader(Guarded(), num_workers=1, multiprocessing_context="spawn")
""")
    kernel.run("assert run.wait().facts['steps'] == 6 and not run.wait().findings, run")


def test_fit_takes_its_options(kernel):
    kernel.run(
        "%%trainkit fit --gpu 1GiB --as run\nmake_model = lambda: torch.nn.Linear(2**14, 2**14)\n"
        "make_batch = lambda: torch.randn(1, 2**14)"
    )
    kernel.run("assert run.wait().facts['fits'] is False, run")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%trainkit chek\nx = 1", "takes one of diagnose, check, watch, fit"),
        ("%%trainkit check --ranks many\nx = 1", "--ranks"),
        ("%%trainkit check\nx = 1\ndef f(:", "line 3 is not valid Python"),
        ("%%trainkit watch\nmake_loader = lambda: unrelated", "Cannot send `unrelated`"),
    ],
)
def test_a_bad_cell_gets_one_message(kernel, cell, words):
    with pytest.raises(CellFailed, match=f"^BadInput: .*{words}"):
        kernel.run(cell)


def test_a_cell_with_nothing_to_test_says_so(kernel):
    kernel.run("%%trainkit --as run\nx = 1")
    kernel.run("assert run.wait().verdict == 'inconclusive' and 'no model and no training loop' in repr(run), run")


def test_a_script_has_its_file_name_and_its_arguments_and_its_magics_are_skipped(kernel):
    kernel.run(f"""%%trainkit check --as run --steps 2 -- --out "two words"
%%time
!touch {kernel.folder}/installed
%matplotlib inline
import argparse, os
parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
assert parser.parse_args().out == "two words"
assert os.path.dirname(os.path.abspath(__file__)) == os.getcwd()
{SCRIPT}""")
    kernel.run("""
report = run.wait()
assert report.verdict == "healthy", report
report.save("report.html")
""")
    page = html.unescape(re.sub("<[^>]+>", "", (kernel.folder / "report.html").read_text(encoding="utf-8")))
    assert not (kernel.folder / "installed").exists()
    assert re.search("not run.*!touch.*%matplotlib inline", page)
    assert "takes WIDTH, torch from earlier cells" in page
    assert "   6  parser = argparse.ArgumentParser()" in page


@pytest.mark.parametrize("tool", ["check", "fit --gpu T4", "watch", pytest.param("--gpu T4", marks=pytest.mark.slow)])
def test_every_tool_takes_code_from_earlier_cells(kernel, tool):
    kernel.run(EARLIER_CELL)
    kernel.run(f"%%trainkit {tool} --as run\n{OPTIMIZER}\nlosses = train(model, loader)\nepoch += 1")
    kernel.run("""
report = run.wait()
assert report.verdict == "healthy" and "input" not in report.facts, report
assert epoch == 0 and model.weight.grad is None and "losses" not in globals()
""")
    if tool.startswith("fit"):
        kernel.run("assert report.facts['fits'] is True, report")


@pytest.mark.parametrize("tool", ["check", pytest.param("--gpu T4", marks=pytest.mark.slow)])
def test_an_optimizer_from_an_earlier_cell_is_followed_like_a_new_one(kernel, tool):
    kernel.run(EARLIER_CELL + OPTIMIZER)
    kernel.run(f"%%trainkit {tool} --as run\nlosses = train(model, loader)")
    kernel.run("assert run.wait().verdict == 'healthy' and 'input' not in run.wait().facts, run")


def test_a_missing_zero_grad_is_found_with_an_optimizer_from_an_earlier_cell(kernel):
    kernel.run(EARLIER_CELL.replace("optimizer.zero_grad()", "pass") + OPTIMIZER)
    kernel.run("%%trainkit check --as run\nlosses = train(model, loader)")
    kernel.run("assert [finding.id for finding in run.wait().findings] == ['grads-not-cleared'], run")


def test_a_refused_cell_leaves_no_earlier_result(kernel):
    kernel.run("%%trainkit check --as run\nmodel = torch.nn.Linear(WIDTH, 2)")
    kernel.run("assert run.wait().verdict == 'healthy', run")
    with pytest.raises(CellFailed, match="not valid Python"):
        kernel.run("%%trainkit check --as run\ndef f(:")
    kernel.run("assert run.wait().verdict == 'inconclusive' and 'not valid Python' in repr(run), run")
    with pytest.raises(CellFailed, match="no run to take a fix from"):
        kernel.run("%trainkit fix")


@pytest.mark.parametrize("where", ["this cell", pytest.param("an earlier cell", marks=pytest.mark.slow)])
def test_the_tested_fix_goes_into_a_new_cell_that_is_healthy(kernel, where):
    if where == "this cell":
        kernel.run(f"%%trainkit check --as run\n{READY_TWICE}")
    else:
        kernel.run(f"{READY_TWICE}\nnet = Refiner()")
        kernel.run("%%trainkit check --as run\nnet")
    kernel.run("assert run.wait().findings[0].id == 'ddp-ready-twice', run")
    (payload,) = kernel.client.execute_interactive("%trainkit fix", timeout=200)["content"]["payload"]
    assert payload["source"] == "set_next_input" and "use_reentrant=False" in payload["text"]
    kernel.run(f"%%trainkit check --as run\n{payload['text']}")
    kernel.run("assert run.wait().verdict == 'healthy', run")
