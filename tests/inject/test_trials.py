"""What the tools say of a job that writes files."""

import json
import sys

import pytest

import trainkit as tk
from tests.inject.conftest import LOOP, needs_kernel_rules
from trainkit.inject import user_paths
from trainkit.inject.sandbox import kernel_rules
from trainkit.run.program import Program

TRAINER = """
import tokenizers, torch
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, Trainer, TrainingArguments
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 64, (64, 8))]
args = TrainingArguments(OUT, max_steps=8, save_steps=4, report_to=[], use_cpu=True)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
Trainer(model, args, train_dataset=rows, processing_class=tokenizer).train()
tokenizer.save_pretrained(OUT)
"""


@pytest.mark.slow
@pytest.mark.parametrize("out", ["runs", "{home}/outside/runs"])
def test_a_trainer_saves_its_tokenizer_and_checkpoints(unharmed, home, out):
    report = unharmed(lambda: tk.check(tk.Source(f"OUT = {out.format(home=home)!r}{TRAINER}"), device="cpu"))
    assert report.verdict == "healthy", report


ABORT = f"""{LOOP}
import atexit, os, sys
def abort():
    os.write(2, b"terminate called without an active exception\\n")
    os.abort()
atexit.register(abort)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "ending", "found"),
    [
        ("check", "", []),
        ("watch", "", []),
        ("check", "abort()", ["process-died"]),
        ("check", "sys.exit(3)", ["process-died"]),
        ("watch", "1 / 0", ["user-error"]),
    ],
)
def test_an_abort_is_a_finding_unless_the_script_has_ended_normally(project, tool, ending, found):
    (project / "train.py").write_text(f"{ABORT}train()\n{ending}")
    job = Program(command=(sys.executable, "train.py"))
    report = getattr(tk, tool)(job).wait()
    assert [finding.id for finding in report.findings][:1] == found, report
    assert "Fixes that were tested" not in repr(report)


def test_the_report_states_the_protection_that_applied(unharmed, either_protection):
    report = unharmed(lambda: tk.check(tk.Source(f"{LOOP}train()\ntorch.save(1, 'runs/last.pt')"), device="cpu"))
    is_enforced = either_protection == "kernel"
    assert report.facts["protection"]["files"] == (kernel_rules.mechanism() if is_enforced else "copy")
    text = " ".join(str(report).split())
    assert ("write-protected" in text, "could still change" in text) == (is_enforced, not is_enforced)


@needs_kernel_rules
@pytest.mark.parametrize(
    "write",
    [
        "import h5py; h5py.File('{out}/train.log', 'w')",
        "import sqlite3; sqlite3.connect('{out}/a.db').execute('create table t (x)')",
        "import lmdb; lmdb.open('{out}/runs')",
        "import pyarrow.parquet; pyarrow.parquet.write_table(pyarrow.table(dict(x=[1])), '{out}/train.log')",
        "import h5py, os; os.makedirs('{out}/new'); h5py.File('{out}/new/a.h5', 'w')",
        "import os; os.system('d={out}; mkdir $d/new'); open('{out}/new/log', 'w')",
        "import pyarrow.csv; open('{out}/a.csv', 'w').write('x'); pyarrow.csv.read_csv('{out}/a.csv')",
    ],
    ids=["HDF5", "SQLite", "LMDB", "Parquet", "in a redirected folder", "after a shell was refused", "read back"],
)
def test_a_refused_write_is_not_the_users_error(unharmed, home, write):
    source = tk.Source(f"{LOOP}train(2)\n{write.format(out=home / 'outside')}\ntrain()")
    report = unharmed(lambda: tk.check(source, device="cpu"))
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "sandbox-refused-write"), report


@needs_kernel_rules
def test_a_shell_that_was_refused_is_not_the_users_error_for_any_tool(unharmed, project, home):
    (project / "run.sh").write_text(f"set -e\necho started > {home}/outside/train.log\n")
    report = unharmed(lambda: tk.diagnose(["sh", "run.sh"]))
    assert [finding.id for finding in report.findings] == ["sandbox-refused-write"], report
    assert {question.answer for question in report.questions} == {"not checked"}


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        ("open('{home}/new/none')", "FileNotFoundError"),
        ("import h5py; h5py.File('{home}/new_data/none.h5')", "FileNotFoundError"),
        ("raise ValueError('The column does not exist')", "ValueError"),
        ("with suppress(OSError): socket.create_connection(('127.0.0.1', {port}))\nmodel.connected", "AttributeError"),
    ],
)
def test_the_jobs_own_failure_is_not_put_down_to_the_sandbox(unharmed, home, server, failure, kind):
    start = f"{LOOP}import os, socket\nfrom contextlib import suppress\nos.makedirs('{home}/new')\ntrain(2)\n"
    source = tk.Source(start + failure.format(home=home, port=server.server_port))
    report = unharmed(lambda: tk.check(source, device="cpu"))
    verdict = "inconclusive" if kind == "FileNotFoundError" else "faulty"  # the file may be on another machine
    assert (report.verdict, report.findings[0].facts["exception"]) == (verdict, kind), report
    assert not report.findings[0].id.startswith("sandbox")


def test_the_ranks_of_a_one_process_script_do_not_collide(unharmed):
    start = "import h5py, os, shutil\nshutil.rmtree('runs'); os.mkdir('runs'); held = h5py.File('runs/a.h5', 'x')\n"
    report = unharmed(lambda: tk.check(tk.Source(f"{LOOP}{start}train()\nos.mkdir('done')"), device="cpu"))
    assert (report.verdict, report.facts["ranks"]) == ("healthy", 2), report


def test_ranks_that_join_a_group_read_what_rank_0_wrote(unharmed):
    source = f"""{LOOP}
import os, torch.distributed as dist
os.mkdir("out")
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    if dist.get_rank() == 0:
        torch.save(1, "out/start.pt")
    dist.barrier()
    torch.load("out/start.pt")
train()
"""
    report = unharmed(lambda: tk.check(tk.Source(source), device="cpu"))
    assert (report.verdict, report.facts["ranks"]) == ("healthy", 2), report


@pytest.mark.slow
@pytest.mark.parametrize("shell", [False, True])
def test_a_report_shows_the_users_own_paths(unharmed, project, shell):
    (project / "parts.py").write_text("def fail():\n    print(__file__)\n    raise ValueError(__file__)\n")
    (project / "train.py").write_text(f"{LOOP}import parts\ntrain(2)\nparts.fail()\n")
    command = ["sh", "-c", f"python {project}/train.py"] if shell else [sys.executable, "train.py"]
    report = unharmed(lambda: tk.check(command=command, device="cpu"))
    finding = report.findings[0]
    assert (finding.locations[0].file, finding.facts["message"]) == (str(project / "parts.py"),) * 2, report
    assert user_paths.STORE not in json.dumps(report.to_dict())


def test_the_first_run_of_a_loader_and_a_step_is_a_trial_too(unharmed):
    def step(batch):
        with open("train.log", "w") as file:
            file.write("new")

    assert unharmed(lambda: tk.watch(lambda: range(20), step, epochs=1)).facts["steps"] == 20


def test_a_one_process_script_reloads_what_a_library_saved(unharmed):
    source = f"""{LOOP}
from transformers import GPT2Config, GPT2Model
train(2)
GPT2Model(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)).save_pretrained("saved")
GPT2Model.from_pretrained("saved")
train()
"""
    report = unharmed(lambda: tk.check(tk.Source(source), device="cpu"))
    assert (report.verdict, report.facts["ranks"]) == ("healthy", 2), report


@pytest.mark.parametrize("effect", ["open('train.log', 'w')", "import urllib.request as r; r.urlopen('{url}', b'a')"])
def test_a_library_that_acts_as_it_is_imported_does_so_in_the_sandbox(unharmed, home, server, monkeypatch, effect):
    (library := home / "site-packages").mkdir()
    (library / "eager.py").write_text(f"try:\n    {effect.format(url=server.url)}\nexcept Exception:\n    pass")
    monkeypatch.syspath_prepend(library)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    report = unharmed(lambda: tk.watch(tk.Source("import eager\ndef make_loader(): return range(9)"), epochs=1))
    assert (report.facts["steps"], server.seen) == (9, [])


def test_another_program_writes_into_a_temporary_folder_of_the_job(unharmed):
    """The compiler that `torch.compile` starts does this."""
    script = f"""{LOOP.replace("torch.randn(4, 8)", "torch.randn(4, 8).cuda()")}
import subprocess, tempfile
with tempfile.TemporaryDirectory() as folder:
    subprocess.run(["touch", folder + "/made"], check=True)
    open(folder + "/made").close()
model.cuda()
train(40)
"""
    report = unharmed(lambda: tk.diagnose(tk.Source(script)))
    assert (report.verdict, report.findings) == ("healthy", []), report
