"""A trial sees its own changes, and the user's files see none of them."""

import ast
import os
import sys

import pytest

from tests.conftest import ROOT
from tests.inject.conftest import PYTHON, needs_kernel_rules
from trainkit.inject.sandbox import copies

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the expected paths and tools are POSIX's")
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
    "os.system with a redirection": ("os.system('echo new > train.log'); print(open('train.log').read(3))", "new"),
    "pathlib": (
        "Path('runs/last.pt').write_text('new'); Path('train.log').unlink()\n"
        "print(*os.listdir(), Path('runs/last.pt').read_text())",
        "runs new",
    ),
    "free space": ("os.makedirs('new'); print(shutil.disk_usage('new').free > 0)", "True"),
    "sqlite": (
        "import sqlite3; sqlite3.connect('a.db').execute('create table t (x)'); print(os.path.exists('a.db'))",
        "True",
    ),
}


# These name no path, or print one.
LOCAL_ONLY = (
    "touch",
    "change folder",
    "os.system",
    "pathlib",
    "sqlite",
    "start afresh",
)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_by_the_job_alone(guarded, either_protection, name):
    code, expected = CHANGES[name]
    assert guarded(START + code, trials=2, python=PYTHON).splitlines() == [expected] * 2


@pytest.mark.parametrize("folder", ["project", "outside"])
@pytest.mark.parametrize("name", [name for name in CHANGES if name not in LOCAL_ONLY])
def test_a_change_to_an_absolute_path_is_seen_by_the_job_alone(guarded, home, folder, name):
    code, expected = CHANGES[name]
    for path in ("runs", "train.log", "before", "b'", "b/"):
        code = code.replace(f"'{path}", f"'{home / folder}/{path}")
    code = code.replace('"train.log"', f'"{home / folder}/train.log"').replace("> train", f"> {home / folder}/train")
    if (name, folder) == ("os.system with a redirection", "outside"):
        code = f"os.makedirs('{home / folder}', exist_ok=True)\n{code}"
    assert guarded(START + code, python=PYTHON).strip() == expected


@pytest.mark.parametrize("name", ["runs", "runs/epoch-1", "new"])
def test_a_path_object_for_a_folder_that_the_job_made_is_removed_in_the_copy(guarded, either_protection, home, name):
    code = f"out = Path('{home}/outside/{name}'); out.mkdir(exist_ok=True); shutil.rmtree(out); print(out.exists())"
    assert guarded(START + code, python=PYTHON).strip() == "False"


@pytest.fixture
def linked(project):
    """Too much to copy: a folder with too many files, one level down, and a file that is too large."""
    (project / "data" / "train").mkdir(parents=True)
    for number in range(copies.WITHOUT_KERNEL_RULES.entries_in_one_folder + 1):
        (project / "data" / "train" / f"{number}.jpg").touch()
    with open(project / "runs" / "last.pt", "a") as file:
        file.truncate(copies.USUAL.file_bytes + 1)
    return number + 1


def test_linked_data_looks_and_changes_like_copied_data(guarded, either_protection, linked):
    code = """
print(len(list(Path('data').rglob('*.jpg'))), sum(len(names) for *_, names in os.walk('data')))
print(os.path.islink('data/train'))
open('data/train/labels.cache', 'w').write('new'); os.remove('data/train/0.jpg'); print(len(os.listdir('data/train')))
os.rename('runs/last.pt', 'runs/b.pt'); open('runs/b.pt', 'r+').write('new'); print(open('runs/b.pt').read(8))
"""
    assert guarded(START + code, python=PYTHON).splitlines() == [f"{linked} {linked}", "False", str(linked), "new runs"]
    assert guarded(START + "shutil.rmtree('data/train'); print(os.listdir('data'))", python=PYTHON).strip() == "[]"


@needs_kernel_rules
def test_the_kernel_refuses_what_is_not_redirected(guarded, home, linked):
    script = f"echo new > runs/last.pt; rm data/train/0.jpg; cd ../outside/runs; rm -r epoch-1; cd {home}; true"
    (home / "project" / "run.sh").write_text(script)
    assert guarded(("sh", "run.sh")).count("Permission denied") == 3


def test_a_write_from_python_that_cannot_be_redirected_is_refused(guarded, either_protection, home):
    code = f"import io\ntry: io.FileIO('{home}/outside/train.log', 'w')\nexcept PermissionError: print('refused')"
    assert guarded(code).strip() == "refused"


def test_a_link_that_was_there_before_leads_to_the_jobs_own_version(guarded, either_protection, project, home):
    (project / "latest").symlink_to("runs")
    (project / "best.pt").symlink_to("runs/last.pt")
    (project / "scratch").symlink_to(home / "outside")
    code = "open('latest/last.pt', 'w').write('a'); print(open('best.pt').read()); open('best.pt', 'w').write('b')"
    assert guarded(code, python=PYTHON).strip() == "a"
    assert guarded(("sh", "-c", "echo new > scratch/train.log; cat ../outside/train.log")).strip() == "new"


def test_removing_a_tree_through_the_users_link_leaves_it(guarded, either_protection, project, home, linked):
    (project / "data" / "train").rename(home / "outside" / "many")
    (project / "outputs").symlink_to(home / "outside" / "many")
    code = "shutil.rmtree('outputs/', ignore_errors=True); print(os.path.exists('outputs/0.jpg'))"
    assert guarded(START + code, python=PYTHON).strip() == "False"


def test_paths_in_an_absolute_output_folder_still_compare(guarded, home):
    code = f"""
out = Path("{home}/outside/new"); out.mkdir(); (out / "a.pt").touch()
found = [(out / "a.pt").resolve(), *out.glob("*"), *glob.glob(f"{{out}}/*"), *(entry.path for entry in os.scandir(out))]
print({{str(Path(path).relative_to(out)) for path in found}}, os.path.relpath(out / "b.pt", "{home}"))
print(Path.cwd().relative_to("{home}"))
"""
    assert guarded(START + code, python=PYTHON).split() == ["{'a.pt'}", "outside/new/b.pt", "project"]


def test_a_launcher_that_names_its_project_and_logs_among_many_files(guarded, either_protection, project):
    for number in range(copies.USUAL.entries_in_one_folder + 1):
        (project / "runs" / f"{number}.log").touch()
    (project / "run.sh").write_text(f"set -e; cd {project}; rm train.log; echo new > runs/new.log; ls")
    assert guarded(("sh", "run.sh")).split() == ["run.sh", "runs"]


def test_a_download_cache_is_copied_too(guarded, either_protection):
    script = 'cat "$HF_HOME"/hub/*/weights; cp -r runs "$HF_HOME/hub/"; rm -r "$HF_HOME"/hub/models*; ls "$HF_HOME/hub"'
    assert guarded(("sh", "-c", script)).strip() == "downloadedruns"


@pytest.mark.parametrize("folder", ["project", "outside"])
def test_checkpoints_are_resumed_and_saved_anew_in_each_trial(guarded, either_protection, home, folder):
    import torch

    torch.save(torch.zeros(1), home / folder / "runs" / "last.pt")
    (home / folder / "model.safetensors").write_text("old")
    code = f"""
import numpy, torch
from safetensors.torch import load_file, save_file
out = "{home / folder}"
step = torch.load(out + "/runs/last.pt") + 1
torch.save(step, out + "/runs/last.pt")
save_file(dict(step=step), out + "/model.safetensors")
numpy.save(out + "/runs/step.npy", step.numpy())
torch.jit.script(torch.nn.ReLU()).save(out + "/train.log")
torch.jit.trace(torch.nn.ReLU(), step).save(out + "/train.log")
torch.jit.load(out + "/train.log")
print(int(torch.load(out + "/runs/last.pt", mmap=True)), int(load_file(out + "/model.safetensors")["step"]))
"""
    assert guarded((sys.executable, "-Wignore", "-c", code), trials=2).splitlines() == ["1 1", "1 1"]


NATIVE_WRITERS = """
import os, sqlite3, sys
import h5py, lmdb, pyarrow, pyarrow.feather, pyarrow.parquet, tokenizers
out = sys.argv[1]
table = pyarrow.table({"x": [1, 2]})
pyarrow.parquet.write_table(table, f"{out}/train.log")
pyarrow.feather.write_feather(table, f"{out}/runs/last.pt")
with h5py.File(f"{out}/runs/epoch-1/model.bin", "w") as file:
    file["x"] = 3
with lmdb.open(f"{out}/db").begin(write=True) as change:
    change.put(b"x", b"4")
with sqlite3.connect(f"{out}/a.db") as database:
    database.execute("insert into t values (5)")
tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(f"{out}/tokenizer.json")
print(pyarrow.parquet.read_table(f"{out}/train.log").num_rows, h5py.File(f"{out}/runs/epoch-1/model.bin")["x"][()])
print(*database.execute("select count(*) from t").fetchone())
"""


@pytest.mark.parametrize("out", [".", "../outside", "{home}/outside"])
def test_native_writers_work_in_the_project_and_in_a_folder_that_is_an_argument(guarded, either_protection, home, out):
    import sqlite3

    import lmdb

    out = out.format(home=home)
    lmdb.open(f"{out}/db").close()
    sqlite3.connect(f"{out}/a.db").execute("create table t (x)")
    assert guarded((sys.executable, "-c", NATIVE_WRITERS, out), trials=2).split() == ["2", "3", "1"] * 2


def test_datasets_builds_its_cache_in_new_folders(guarded, project, home):
    (project / "rows.csv").write_text("x\n1\n2\n")
    code = f"""
import datasets
datasets.disable_progress_bars()
for cache in ("new_cache", "{home}/new/cache", None):
    rows = datasets.Dataset.from_csv("rows.csv", cache_dir=cache)
    print(*rows.map(lambda row: dict(x=row["x"] * 2))["x"])
"""
    assert guarded(code).splitlines() == ["2 4"] * 3


def test_a_shell_script_runs_as_it_is_and_keeps_the_hook(guarded, either_protection, project, home):
    (project / "run.sh").write_text(
        f"""#!/usr/bin/env bash
set -e
export PYTHONPATH=.
cp train.log runs/last.pt && mv runs/epoch-1 kept
find runs -name '*.pt' -delete; sed -i s/old/new/ train.log
python -c "import os; print(os.listdir('kept'), open('{home}/outside/train.log', 'w').write('new'))" | tee -a train.log
cat train.log; yes | head -1
"""
    )
    (project / "run.sh").chmod(0o700)
    assert guarded(("./run.sh",)).splitlines() == ["['model.bin'] 3", "new train.log['model.bin'] 3", "y"]


@pytest.mark.quick
def test_what_guards_an_old_python_keeps_to_its_syntax():
    texts = [text for file in ROOT.glob("trainkit/**/*.py") if "on Python 3.7" in (text := file.read_text("utf-8"))]
    assert len(texts) > 5
    for text in texts:
        ast.parse(text, feature_version=(3, 7))
