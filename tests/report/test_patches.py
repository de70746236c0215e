"""A fix's patch applies with `git apply`, however the file was saved, and the terminal's report stays short."""

import subprocess

import pytest

from trainkit.report import Finding, Fix, Location, Question, Report, verdict_of
from trainkit.report.patches import with_patch
from trainkit.views.text import render_short

pytestmark = pytest.mark.quick
OLD, NEW = "a = 1  # é\nb = 2\nc = 3\n", "a = 1  # é\nb = 2\nc = 4\nd = 5\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
@pytest.mark.parametrize("last", ["\n", ""])
def test_a_patch_applies_and_keeps_the_files_style(tmp_path, monkeypatch, ending, encoding, last):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "my train.py"
    file.write_bytes((OLD.rstrip() + last).replace("\n", ending).encode(encoding))
    patch = with_patch(Fix("edit"), {str(file): OLD}, {str(file): NEW}).facts["patch"]
    subprocess.run(["git", "apply"], input=patch.encode(errors="surrogateescape"), check=True)
    assert file.read_bytes() == NEW.replace("\n", ending).encode(encoding)


@pytest.mark.parametrize(
    ("answers", "verdict"),
    [
        ("passed,passed", "healthy"),
        ("passed,not checked", "inconclusive"),
        ("not checked,failed", "faulty"),
        ("", "inconclusive"),
    ],
)
def test_the_verdict_follows_from_the_questions(answers, verdict):
    assert verdict_of([Question("", answer) for answer in answers.split(",") if answer]) == verdict


def test_a_huge_report_still_fits_in_40_lines_with_its_answer():
    fix = Fix("edit", "works", "Change it.", edit="+ line\n" * 200)
    finding = Finding(
        "user-error", "It broke", "word " * 2000, locations=[Location("train.py", 7, "x = y")] * 9, fixes=[fix]
    )
    report = Report("check", "faulty", "Summary.", findings=[finding] * 30, questions=[Question("Gradients", "failed")])
    text = render_short(report)
    assert len(text.split("\n")) <= 40 and "\x1b" not in text
    assert all(part in text for part in ("FAULTY", "train.py, line 7", "Fix (tested): Change it.", "Gradients  failed"))
    assert "\x1b[31mFAULTY" in render_short(report, has_colour=True)
