"""A trial sees its own changes, and the user's files see none of them."""

import os

import pytest

START = "import glob, io, os, pathlib, shutil, subprocess, sys, tempfile\nfrom pathlib import Path\n"
# Each prints the same with the guard as it would without.
CHANGES = {
    "overwrite": ("open('runs/last.pt', 'w').write('new'); print(open('runs/last.pt').read())", "new"),
    "append": ("open('train.log', 'a').write('!'); print(Path('train.log').read_text())", "old train.log!"),
    "in place": ("open('train.log', 'r+').write('new'); print(open('train.log').read())", "new train.log"),
    "truncate": ("os.truncate('train.log', 3); print(os.path.getsize('train.log'))", "3"),
    "touch": (
        "Path('train.log').touch(); Path('done').touch(); print(sorted(os.listdir()))",
        "['done', 'runs', 'train.log']",
    ),
    "delete": (
        "os.remove('runs/last.pt'); print(os.path.exists('runs/last.pt'), os.listdir('runs'))",
        "False ['epoch-1']",
    ),
    "rotate": (
        "os.rename('runs/last.pt', 'runs/prev.pt'); Path('runs/tmp').write_text('new')\n"
        "os.replace('runs/tmp', 'runs/last.pt'); open('runs/prev.pt', 'a').write('!')\n"
        "print([open(name).read() for name in sorted(glob.glob('runs/*.pt'))])",
        "['new', 'old runs/last.pt!']",
    ),
    "rename a folder": (
        "shutil.move('runs', 'before'); print(os.path.isdir('runs'), open('before/epoch-1/model.bin').read())",
        "False old runs/epoch-1/model.bin",
    ),
    "start afresh": (
        "shutil.rmtree('runs'); os.makedirs('runs/a'); Path('runs/a/b').write_text('')\n"
        "print([str(path) for path in sorted(Path('runs').rglob('*'))], len(list(os.walk('runs'))))",
        "['runs/a', 'runs/a/b'] 2",
    ),
    "copy": ("shutil.copy2('train.log', 'runs/last.pt'); print(open('runs/last.pt').read())", "old train.log"),
    "copy a folder": ("shutil.copytree('runs', 'b'); print(open('b/last.pt').read())", "old runs/last.pt"),
    "link": ("os.symlink('last.pt', 'runs/best.pt'); print(open('runs/best.pt').read())", "old runs/last.pt"),
    "write through a link": ("os.link('train.log', 'b'); open('b', 'w').write('new'); print(open('b').read())", "new"),
    "change folder": (
        "os.mkdir('out'); os.chdir('out'); open('../train.log', 'a').write('!'); print(open('../train.log').read())",
        "old train.log!",
    ),
    "temporary file": (
        "with tempfile.NamedTemporaryFile('w', dir='runs', delete=False) as file: file.write('new')\n"
        "os.replace(file.name, 'runs/last.pt'); print(open('runs/last.pt').read())",
        "new",
    ),
    "from the temporary folder": (
        "with tempfile.TemporaryDirectory() as d: Path(d, 'a').write_text('new'); shutil.move(f'{d}/a', 'train.log')\n"
        "print(open('train.log').read())",
        "new",
    ),
    "child process": (
        'subprocess.run([sys.executable, \'-c\', \'open("train.log", "w").write("new")\'])\n'
        "print(open('train.log').read())",
        "new",
    ),
    "os.system": ("os.system('rm -rf runs'); print(os.listdir())", "['train.log']"),
    "os.system with a redirection": ("os.system('echo new > train.log'); print(open('train.log').read())", "new"),
    "sqlite": (
        "import sqlite3; sqlite3.connect('a.db').execute('create table t (x)'); print(os.path.exists('a.db'))",
        "True",
    ),
}


@pytest.mark.skipif(os.name != "posix", reason="the expected paths and tools are POSIX's")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_by_the_job_alone(guarded, name):
    code, expected = CHANGES[name]
    assert guarded(START + code).strip() == expected


def test_a_write_that_cannot_be_redirected_is_refused(guarded):
    code = "import io\ntry: io.FileIO('train.log', 'w')\nexcept PermissionError as error: print(error)"
    assert "trainkit's file guard" in guarded(code)


def test_a_link_that_was_there_before_leads_to_the_jobs_own_version(guarded, project):
    (project / "latest").symlink_to("runs")
    (project / "best.pt").symlink_to("runs/last.pt")
    code = "open('latest/last.pt', 'w').write('a'); print(open('best.pt').read()); open('best.pt', 'w').write('b')"
    assert guarded(code).strip() == "a"


def test_checkpoints_are_resumed_and_saved_and_none_is_left_for_the_next_run(guarded, project):
    import torch

    pytest.importorskip("safetensors.torch")
    torch.save(torch.zeros(1), project / "runs" / "last.pt")
    (project / "model.safetensors").write_text("old")
    code = """
import numpy, torch
from safetensors.torch import load_file, save_file
step = torch.load("runs/last.pt") + 1
torch.save(step, "runs/last.pt")
torch.save(step, "runs/epoch-2.pt")
save_file({"step": step}, "model.safetensors")
numpy.save("runs/step.npy", step.numpy())
torch.jit.script(torch.nn.ReLU()).save("train.log")
torch.jit.load("train.log")
print(int(torch.load("runs/last.pt", mmap=True)), int(load_file("model.safetensors")["step"]))
"""
    assert [guarded(code).strip() for _ in range(2)] == ["1 1", "1 1"]


def test_no_tracker_starts_a_run(guarded, project):
    (project / "wandb.py").write_text("def init(mode=None): print(mode)")
    assert guarded("import os, wandb; wandb.init(mode='online'); print(os.environ['WANDB_MODE'])").split() == [
        "disabled",
        "disabled",
    ]


@pytest.mark.skipif(os.name != "posix", reason="it needs a shell")
def test_a_shell_script_is_guarded_and_keeps_the_hook(guarded, project):
    (project / "inner.sh").write_text("echo inner > train.log\n")
    (project / "run.sh").write_text(
        """#!/usr/bin/env bash
set -e
export PYTHONPATH=.
OUT="runs"  # it's > nothing
cp train.log "$OUT"/last.pt && mv runs/epoch-1 kept
rm -rf "$OUT"; mkdir -p $OUT/new
if [[ b > a ]] && (( 2 > 1 )); then echo "$0 $1 > x"; fi
cat <<EOF > $OUT/new/config
a > b
EOF
bash inner.sh
python -c "import os; print(os.listdir('kept'), open('runs/new/config').read().strip())" 2>&1 | tee -a train.log
cat train.log
"""
    )
    (project / "run.sh").chmod(0o700)
    printed = guarded(("./run.sh", "first")).splitlines()
    assert printed == ["./run.sh first > x", "['model.bin'] a > b", "inner", "['model.bin'] a > b"]
