import bz2
import gzip
import io
import json
import lzma
import random
import subprocess
import sys

import pytest

import trainkit as tk
from tests.logs.messages import CASES, SHAPES, UNUSED, WATCHDOG, case, ids, traceback
from trainkit.cli import main
from trainkit.views.widgets.paste_box import paste_box

FORK = "Cannot re-initialize CUDA in forked subprocess."


def test_text_paths_bytes_and_open_files_are_read_alike():
    path = CASES / "34.log"
    text = case("34")
    for source in (
        text,
        path,
        str(path),
        [path],
        text.encode(),
        io.StringIO(text),
        io.BytesIO(text.encode()),
        text.splitlines(),
    ):
        assert ids(tk.explain(source)) == ["fd-exhausted"]


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_compressed_logs_are_read(library):
    assert ids(tk.explain(library.compress(case("34").encode()))) == ["fd-exhausted"]


def test_a_gzip_that_was_cut_short_is_read_as_far_as_it_goes():
    noise = random.Random(0).randbytes(20_000).hex()
    report = tk.explain(gzip.compress((case("34") + noise).encode())[:-5000])
    assert ids(report) == ["fd-exhausted"] and "cut short" in repr(report)


def test_an_exception_is_explained_through_its_chain():
    try:
        try:
            raise RuntimeError(FORK)
        except RuntimeError as error:
            raise LookupError("trial 4") from error
    except LookupError as error:
        assert ids(tk.explain(error)) == ids(tk.explain()) == ["cuda-fork"]


def test_no_argument_means_the_last_exception(monkeypatch):
    for name in ("last_exc", "last_value"):
        monkeypatch.delattr(sys, name, raising=False)
    with pytest.raises(tk.BadInput, match="No exception"):
        tk.explain()
    monkeypatch.setattr(sys, "last_value", RuntimeError(FORK), raising=False)
    assert ids(tk.explain()) == ["cuda-fork"]


def test_a_folder_is_read_as_one_job(tmp_path):
    for rank, text in enumerate([WATCHDOG.format(0, "ALLREDUCE"), "", traceback(f"RuntimeError: {FORK}")]):
        (tmp_path / "attempt_0" / str(rank)).mkdir(parents=True)
        (tmp_path / "attempt_0" / str(rank) / "stderr.log").write_text(text)
    (tmp_path / "last.pt").write_bytes(b"PK\x03\x04" + bytes(range(256)))
    (tmp_path / "fit.py").write_text("# RuntimeError: received 0 items of ancdata")
    report = tk.explain(tmp_path)
    assert ids(report) == ["cuda-fork", "ddp-rank-mismatch"] and report.findings[0].facts["rank"] == 2
    assert "attempt_0/2/stderr.log" in repr(report) and "1 file could not be read" in repr(report)


def test_one_ranks_unknown_error_is_not_buried_under_the_others_timeouts(tmp_path):
    (tmp_path / "rank0.log").write_text(WATCHDOG.format(0, "ALLREDUCE"))
    (tmp_path / "rank1.log").write_text(traceback(SHAPES))
    report = tk.explain(tmp_path)
    assert (ids(report), report.facts["last_exception"]) == ([], SHAPES)


def test_a_notebooks_error_output_is_read():
    error = {"output_type": "error", "ename": "CheckpointError", "evalue": "", "traceback": case("07").split("\n")}
    finding = tk.explain(json.dumps({"cells": [{"outputs": [error]}]})).findings[0]
    assert (finding.id, finding.locations[0].file) == ("checkpoint-recompute-mismatch", "Cell In[14]")


def test_a_windows_path_is_not_taken_for_escapes():
    text = traceback(UNUSED).replace("/srv/reef/fit.py", r"D:\new\runs\train.py")
    assert tk.explain(text).findings[0].locations[0].file == r"D:\new\runs\train.py"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "job.log is empty"),
        (b"\xef\xbb\xbf \r\n", "job.log is empty"),
        (random.Random(0).randbytes(4000), "job.log is a binary file"),
        (bytes(4000), "job.log is a binary file"),
        (b"\x89PNG\r\n\x1a\n", "an image"),
        (b"\x1f\x8b\x00 broken", "damaged gzip"),
        (b'{"cells": [{"outputs": []}]}', "no saved outputs"),
        (None, "job.log does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_gets_a_message_that_says_why(content, complaint, tmp_path):
    if content is not None:
        (tmp_path / "job.log").write_bytes(content)
    for source in (tmp_path / "job.log", str(tmp_path / "job.log")):
        with pytest.raises(tk.BadInput, match=complaint):
            tk.explain(source)


def test_other_unusable_input_is_refused(tmp_path):
    for source, complaint in [("", "empty"), (7, "not int"), (tmp_path, "no logs"), ("slurm-81.out", "does not exist")]:
        with pytest.raises(tk.BadInput, match=complaint):
            tk.explain(source)


def test_a_logs_text_stays_text(tmp_path):
    hostile = "<script>alert(1)</script> ``` ![x](http://example.invalid/x) \x1b]0;title\x07\x1b[2J \x9b2J \u202e"
    for text in (f"KeyError: {hostile}", f"RuntimeError: {FORK} {hostile}"):
        report = tk.explain(traceback(text, ("/srv/<img src=x>.py", "f", hostile)))
        report.save(tmp_path / "r.html")
        report.save(tmp_path / "r.md")
        page, markdown = (tmp_path / "r.html").read_text(), (tmp_path / "r.md").read_text()
        assert "&lt;script&gt;alert" in page and "<script" not in page and "<img src=x" not in page
        assert "````" in markdown  # a fence longer than the log's own
        assert not {"\x1b", "\x07", "\x9b", "\u202e"} & set(repr(report))


def test_the_command_reads_a_pipe_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "trainkit", "explain", "-", "--json", "--torch-version", "1.9"]
    done = subprocess.run(command, input=gzip.compress(case("08").encode()), capture_output=True)
    assert done.returncode == 1
    assert json.loads(done.stdout)["findings"][0]["fixes"][0]["id"] == "upgrade-torch"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "trainkit.logs.rules.ddp" in imported and not imported & {"torch", "matplotlib", "ipywidgets"}


def test_the_paste_box_explains_what_is_pasted(tmp_path):
    panel = paste_box(case("34"))
    box, clear, *_ = panel.controls
    assert ids(panel.wait(30)) == ["fd-exhausted"]
    box.value = case("35")
    assert ids(panel.wait(30)) == ["cuda-fork"]
    (tmp_path / "job.log").write_text(case("32"))
    box.value = str(tmp_path)
    assert "Press Enter" in panel.wait(30).text
    box.value += "\n"
    assert ids(panel.wait(30)) == ["shm-exhausted"]
    clear.click()
    assert "Paste a traceback" in panel.wait(30).text


def failure_in(folder):
    return traceback(UNUSED).replace("/srv/reef/", f"D:/{folder}/")


@pytest.mark.parametrize(
    ("encoding", "folder"),
    [
        ("gbk", "毕业设计/图像分类"),
        ("big5", "桌面/新增資料夾"),
        ("shift_jis", "デスクトップ/学習データ"),
        ("cp949", "바탕 화면/학습데이터"),
        ("cp1251", "Рабочий стол/обучение"),
        ("cp1252", "données/modèle"),
        ("utf-16", "実験/данные"),
        ("utf-32", "実験/данные"),
    ],
)
def test_a_folder_in_any_script_stays_as_written(encoding, folder):
    assert tk.explain(failure_in(folder).encode(encoding)).findings[0].locations[0].file == f"D:/{folder}/fit.py"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("steps", [0, 14_000], ids=["short log", "long log"])
@pytest.mark.parametrize("padding", [1, 150], ids=["short message", "long message"])
@pytest.mark.parametrize("words", ["café", "größe", "数据集为空", "données/训练", "данные"])
def test_unicode_stays_as_written_in_a_message_of_any_length(words, padding, steps, encoding):
    message = f"ValueError: {'word ' * padding}{words}{' word' * padding}"
    log = "step 1200 loss 0.4312\n" * steps + traceback(message)
    assert tk.explain(log.encode(encoding)).facts["first_exception"] == message


@pytest.mark.parametrize("shift", range(3))
def test_a_block_that_ends_inside_a_character_is_still_utf_8(shift):
    log = "x" * shift + ("进度 " + "█" * 90 + "\n") * 1500 + failure_in("данные")
    assert "/данные/" in tk.explain(log.encode()).findings[0].locations[0].file


def test_a_progress_bar_cut_inside_a_character_does_not_hide_the_failure():
    cut = " 41%|████".encode()[:-1]
    assert ids(tk.explain(cut + b"\n" + failure_in("данные").encode())) == ["ddp-unused-params"]


@pytest.mark.parametrize("operand", ["job.json", "link.json", ".", "-"])
def test_a_report_never_replaces_its_own_input(operand, tmp_path):
    (log := tmp_path / "job.json").write_text(text := json.dumps({"log": case("34")}))
    (tmp_path / "link.json").symlink_to(log)
    with log.open() as stdin:
        command = [sys.executable, "-m", "trainkit", "explain", operand, "--save", "job.json"]
        done = subprocess.run(command, cwd=tmp_path, stdin=stdin, capture_output=True, text=True)
    assert (done.returncode, done.stdout, log.read_text()) == (2, "", text) and "its own input" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="/proc refuses new files even to root")
def test_an_unwritable_target_is_refused_before_the_log_is_read(capsys):
    assert main(["explain", "absent.log", "--save", "/proc/report.json"]) == 2
    assert "no file can be made" in capsys.readouterr().err
