import json
import subprocess
import sys

import pytest

import trainkit as tk
from trainkit import cli, lab

KNOWN = "ValueError: Unexpected keyword arguments: use_reentrant\n"
HEALTHY = """
import ctypes, torch
libc = ctypes.CDLL(None)  # cannot be pickled
from neighbour import WIDTH
print("noise on standard output")
make_model = lambda: torch.nn.Linear(WIDTH, 2)
make_batch = lambda: torch.randn(4, WIDTH)
if __name__ == "__main__":
    raise SystemExit("the script's own loop must not run")
"""


def trainkit(*arguments, **options):
    command = [sys.executable, "-m", "trainkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_json_is_alone_on_standard_output_and_files_are_saved(tmp_path):
    (tmp_path / "job.py").write_text(HEALTHY)
    (tmp_path / "neighbour.py").write_text("WIDTH = 3")
    saves = [f"--save={tmp_path / f'report.{suffix}'}" for suffix in ("json", "md", "html")]
    done = trainkit("check", tmp_path / "job.py", "--json", "--steps", 3, *saves)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["facts"]["steps"]) == (0, "healthy", 3)
    assert tk.load(tmp_path / "report.json").to_dict() == report
    assert all("every gradient was correct" in (tmp_path / name).read_text() for name in ("report.md", "report.html"))


@pytest.mark.parametrize(("log", "status", "word"), [(KNOWN, 1, "FAULTY"), ("KeyError: 'x'", 3, "INCONCLUSIVE")])
def test_the_exit_status_follows_the_verdict(log, status, word):
    done = trainkit("explain", "-", input=log)
    assert done.returncode == status and done.stdout.startswith(word)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give a command"),
        (["chekc"], "no command 'chekc'"),
        (["check"], "takes one job"),
        (["check", "absent.py"], "Cannot read absent.py"),
        (["check", "empty.py"], "no model and no training loop"),
        (["fit", "job.py", "--gpu", "big"], "gpu must be"),
        (["fit", "job.py", "--colour"], "unrecognized arguments: --colour"),
        (["check", "job.py", "--save", "report.pdf"], "must end in"),
        (["watch"], "got none"),
        (["watch", "--", "no-such-program"], "no-such-program"),
        (["explain", "absent.log"], "absent.log"),
        (["replay", "job.py"], "job.py"),
        (["lab", "job.py"], "Cannot put the lessons"),
    ],
)
def test_bad_input_gets_a_message_and_status_2(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.py").touch()
    (tmp_path / "job.py").write_text(HEALTHY)
    assert cli.main(arguments) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and words in printed.err


@pytest.mark.parametrize("verb", ["check", "watch", "fit", "explain", "replay", "lab"])
def test_help(verb):
    done = trainkit(verb, "--help")
    assert done.returncode == 0 and done.stdout.startswith(f"usage: trainkit {verb}")


def test_lab_never_overwrites_an_edit_and_restores_a_deleted_lesson(tmp_path):
    assert lab.copy_lessons(tmp_path / "new" / "folder") == []
    first, second, *_ = sorted((tmp_path / "new" / "folder").iterdir())
    first.write_text("my notes")
    second.unlink()
    assert lab.copy_lessons(first.parent) == [first.name]
    assert first.read_text() == "my notes" and second.read_bytes() == lab.lessons()[1].read_bytes()
