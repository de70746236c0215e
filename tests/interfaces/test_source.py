import pytest

import trainkit as tk
from trainkit.run.source import LARGEST_FILE

pytestmark = pytest.mark.quick

CODE = "name = 'café'\n\ndef make_model():\n    return name\n"


@pytest.mark.parametrize(
    "content",
    [
        CODE.encode(),
        CODE.encode("utf-8-sig"),
        CODE.encode("utf-16"),
        CODE.replace("\n", "\r\n").encode(),
        b"# coding: latin-1\n" + CODE.encode("latin-1"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "job.py").write_bytes(content)
    assert tk.Source.from_file(tmp_path / "job.py").text.endswith(CODE)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"x = 1\ndef f(:\n", "line 2 is not valid Python"),
        (b"\x80\x04\x95", "not UTF-8"),
        (b"a\0b", "not valid Python"),
        (b"#" * (LARGEST_FILE + 1), "over the limit"),
    ],
    ids=["syntax", "binary", "nul", "huge"],
)
def test_unusable_files_are_named(tmp_path, content, words):
    (tmp_path / "job.py").write_bytes(content)
    with pytest.raises(tk.BadInput, match=words):
        tk.Source.from_file(tmp_path / "job.py")


def test_a_cell_inherits_only_what_it_reads_and_does_not_create():
    code = "import os\nmodel = wrap(model)\nown = 1\nprint(own)\ndef step(batch):\n    global total\n    total += batch"
    earlier = dict.fromkeys(["os", "model", "wrap", "own", "batch", "total", "unrelated", "step"])
    assert set(tk.Source(code).inheriting(earlier).inherited) == {"model", "wrap", "total"}


def test_required_names():
    tk.Source("from models import make_model\nmake_batch = lambda: 1").require("make_model", "make_batch")
    with pytest.raises(tk.BadInput, match=r"must define make_batch\(\)"):
        tk.Source("def make_model():\n    make_batch = 1").require("make_model", "make_batch")
