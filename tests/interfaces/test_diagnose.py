import json
import subprocess
import sys

import pytest

import trainkit as tk
from tools.kernel import eventually
from trainkit.diagnosing import combine
from trainkit.exhibits import Note
from trainkit.report import Finding, Question, Report

SCRIPT = """
import sys, torch
from torch.utils.checkpoint import checkpoint

class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = torch.nn.Linear(1024, 8), torch.nn.Linear(8, 8)
    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=True)
        return x

model, seen = Twice().cuda(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.save(model.state_dict(), sys.argv[1])
for _ in range(6):
    for batch in torch.utils.data.DataLoader(torch.randn(3200, 1024), batch_size=64):
        optimizer.zero_grad()
        model(batch.cuda()).square().mean().backward()
        optimizer.step()
        seen.append(batch)
    torch.save(model.state_dict(), "last.pt")
"""


ANSWERS = {"healthy": "passed", "faulty": "failed", "inconclusive": "not checked"}


def report_of(verb, verdict, *ids, basis="measured"):
    findings = [Finding(each, f"{each} by {verb}", facts={f"{verb}_bytes": 1}) for each in ids]
    return Report(
        verb,
        verdict,
        f"What {verb} saw.",
        basis,
        findings,
        exhibits=[Note(f"Evidence of {verb}")],
        questions=[Question(verb, ANSWERS[verdict], f"What {verb} saw.")],
    )


def joined(*reports, **open_questions):
    return combine({report.verb: report for report in reports}, open_questions)


def test_the_most_serious_finding_comes_first_with_its_own_evidence_and_basis(tmp_path):
    report = joined(
        report_of("check", "inconclusive", "timeout"),
        report_of("watch", "faulty", "kept-graph"),
        report_of("fit", "faulty", "cuda-oom-capacity", basis="modelled"),
    )
    assert [finding.id for finding in report.findings] == ["cuda-oom-capacity", "kept-graph", "timeout"]
    assert [finding.exhibits[0].text[12:] for finding in report.findings] == ["fit", "watch", "check"]
    assert (report.verdict, report.basis, report.basis_of["watch_bytes"]) == ("faulty", "modelled", "measured")
    report.save(tmp_path / "joined.json")
    assert repr(tk.load(tmp_path / "joined.json")) == repr(report) and "What watch saw." in repr(report)


def test_a_crash_that_every_verb_meets_is_told_once():
    report = joined(*(report_of(verb, "faulty", "user-error") for verb in ("check", "fit", "watch")))
    assert [finding.headline for finding in report.findings] == ["user-error by check"]


def test_a_script_that_needs_arguments_says_which_and_is_not_said_to_misfit():
    script = "import argparse, torch\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()"
    report = tk.diagnose(tk.Source(script), gpu="T4").wait()
    (finding,) = report.findings
    assert finding.headline.endswith("arguments are required: data") and "after `--`" in finding.detail
    assert (report.verdict, report.basis) == ("inconclusive", "measured")
    assert list(report.facts) == ["check"] and repr(report).count("usage:") == 1


def test_it_is_healthy_only_when_every_verb_that_applies_has_said_so():
    two = report_of("check", "healthy"), report_of("fit", "healthy")
    assert joined(*two, report_of("watch", "healthy")).verdict == "healthy"
    assert joined(*two).verdict == "healthy"
    unsettled = [
        joined(*two, report_of("watch", "inconclusive")),
        joined(*two, watch="running"),
        joined(),
    ]
    assert {report.verdict for report in unsettled} == {"inconclusive"}


def test_a_command_gets_one_report_and_its_files_stay_as_they_were(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "best.pt").write_text("a week of training")
    command = [sys.executable, "-m", "trainkit", "diagnose", "--gpu", "T4", "--json", "--"]
    done = subprocess.run([*command, sys.executable, "train.py", "best.pt"], cwd=tmp_path, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert (done.returncode, report["summary"]) == (1, "2 of 4 checks failed.")
    first, second = report["findings"]
    assert (first["id"], second["names"][0], report["facts"]["fit"]["facts"]["fits"]) == (
        "ddp-ready-twice",
        "seen",
        True,
    )
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "best.pt"}
    assert (tmp_path / "best.pt").read_text() == "a week of training"


def test_it_fills_in_as_it_goes_and_stop_keeps_what_is_known():
    run = tk.diagnose(tk.Source(SCRIPT.replace("sys.argv[1]", "'first.pt'")), gpu="T4")
    eventually(lambda: run.partial and Question("GPU memory", "not checked", "running") in run.partial.questions, 300)
    assert run.partial.findings[0].id == "ddp-ready-twice"
    run.stop()
    assert (run.state, run.wait().verdict) == ("stopped", "faulty") and run.wait().questions[-1].detail == "stopped"


def test_three_functions_get_the_verbs_that_apply_and_the_panel_takes_the_same_job():
    source = tk.Source(
        "import torch\nmake_model = lambda: torch.nn.Linear(64, 4)\nmake_batch = lambda: torch.ones(2, 64)"
    )
    run = tk.diagnose(source, gpu="T4")
    assert [question.answer for question in run.wait().questions] == ["passed", "passed"]
    peak = run.wait().facts["fit"]["facts"]["peak_allocated_bytes"]
    assert tk.fit_panel(run, gpu="T4", search=False).wait().facts["peak_allocated_bytes"] == peak


def test_a_script_that_calls_functions_with_the_verbs_names_is_still_guarded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = "make_model = make_batch = make_loader = int\nmake_model()\n"
    (script := tmp_path / "my train.py").write_text(f"import torch\n{names}torch.save(1, 'best.pt')\n1 / 0")
    report = tk.diagnose(script.name, gpu="T4").wait()
    assert list(tmp_path.iterdir()) == [script] and report.verdict != "healthy"
    assert sum("ZeroDivisionError" in finding.headline for finding in report.findings) == 1, report


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (None, "takes one job"),
        ("missing.py", "Cannot read missing.py"),
        ("import torch\nmodel = 1", "tk.Source"),
        (3, "not a int"),
        (["no-such-program"], "no-such-program"),
    ],
)
def test_what_is_no_job_is_refused_at_once(job, words):
    with pytest.raises(tk.BadInput, match=words):
        tk.diagnose(job)
