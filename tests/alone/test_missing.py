"""A script that stops at something that this machine lacks."""

import sys

import pytest

import trainkit as tk
from tests.alone.models import IMPORTS, READY_TWICE

SLOW = pytest.mark.slow
NET = """
class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Linear(width, 3)

    def forward(self, x):
        return self.body(x)
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(data, batch_size=2):
    model(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
DATA = "data = torch.load('data/train.pt')\n"
MODEL = "model = Net(7)\n"


def in_main(code):
    body = "".join(f"    {line}\n" for line in code.splitlines())
    return f"def main():\n{body}\nif __name__ == '__main__':\n    main()\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "network.py").write_text(IMPORTS + NET)
    return tmp_path


def script(folder, code):
    (folder / "train.py").write_text(IMPORTS + code)
    return tk.Source.from_file("train.py")


@pytest.mark.parametrize(
    ("code", "missing"),
    [
        pytest.param(NET + in_main(DATA + MODEL + LOOP), "`data/train.pt`", id="dataset, in main"),
        pytest.param("from network import Net\n" + DATA + MODEL + LOOP, "`data/train.pt`", id="own module"),
        pytest.param(
            NET + MODEL + "model.load_state_dict(torch.load('last.ckpt'))\n" + LOOP,
            "`last.ckpt`",
            id="checkpoint",
            marks=SLOW,
        ),
        pytest.param("import lab_data\n" + NET + MODEL + LOOP, "package `lab_data`", id="package", marks=SLOW),
        pytest.param("import roi_cuda\n" + NET + MODEL + LOOP, "CUDA operator `roi_cuda`", id="operator", marks=SLOW),
        pytest.param(
            "from network import Net\ndef run():\n    " + DATA + "    " + MODEL + "    model.fit(data)\nrun()",
            "`data/train.pt`",
            id="own module, in a function",
            marks=SLOW,
        ),
    ],
)
def test_the_first_line_names_what_is_missing_and_the_model_is_tested(folder, code, missing):
    report = tk.check(script(folder, code), fixes=False).wait()
    assert report.verdict == "inconclusive" and missing in repr(report).split("\n")[0], report
    assert "[2, 7]" in report.facts["input"]
    assert [question.answer for question in report.questions] == ["passed", "not checked"]


@SLOW
def test_a_width_that_comes_from_the_data_is_made_up(folder):
    code = "import network\n" + in_main(DATA + "model = network.Net(data.shape[1])\n" + LOOP)
    report = tk.check(script(folder, code), fixes=False).wait()
    assert report.verdict == "inconclusive" and report.facts["model"] == "Net(width=32)", report


@SLOW
@pytest.mark.parametrize("as_command", [False, True])
def test_a_fault_of_the_model_leads_the_report(folder, as_command):
    source = script(folder, READY_TWICE + DATA + "model = Refiner()\n" + LOOP)
    report = tk.diagnose([sys.executable, "-B", "train.py"] if as_command else source, gpu="T4", search=False).wait()
    assert report.verdict == "faulty" and "the loop was not run" in report.summary, report
    assert [finding.id for finding in report.findings][:2] == ["ddp-ready-twice", "not-on-this-machine"]
    assert report.facts["fit"]["facts"]["fits"] is True


@SLOW
def test_a_model_that_calls_a_missing_operator_gets_advice(folder):
    code = "import roi_cuda\n" + NET.replace("self.body(x)", "roi_cuda.pool(self.body(x))") + MODEL
    report = tk.check(script(folder, code)).wait()
    assert report.verdict == "inconclusive" and "`roi_cuda`" in repr(report).split("\n")[0], report
    assert "plain PyTorch version" in report.findings[0].fixes[0].summary


def test_a_file_that_cannot_be_written_is_a_fault_of_the_script(folder):
    code = NET + MODEL + "data = torch.ones(4, 7)\n" + LOOP + "open('results/loss.txt', 'w')\n"
    report = tk.check(script(folder, code), fixes=False).wait()
    assert report.verdict == "faulty" and "input" not in report.facts, report
