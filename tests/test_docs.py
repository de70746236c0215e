"""The manual's links, names and examples. docs/development.md says how an example is written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from trainkit import cli, flags, lab
from trainkit.gpu_memory.gpus import GPUS
from trainkit.report import catalog
from trainkit.units import GiB, MiB

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(catalog.PAGES.glob("*"))]
# The parts of a report that are the same on every machine: verdict, ids, lines, whether the fix ran, edit, answers.
STABLE_PARTS = re.compile(
    r"^(?:HEALTHY|FAULTY|INCONCLUSIVE)\b|^\[[\w-]+\]|\w+\.py, line \d+|^Fix \([a-z ]+\)|^    [-+].*"
    r"|^  \S.*?  (?:passed|failed|not checked)\b",
    re.MULTILINE,
)
RUN_A_CELL = """
import sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_line_magic("load_ext", "trainkit")
magic, _, cell = sys.argv[1].partition("\\n")
print(shell.run_cell_magic("trainkit", magic.removeprefix("%%trainkit"), cell).wait().findings[0].id)
"""


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```(python|text|console)\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", re.sub(r"(?s)```.*?```", "", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run(words, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": str(folder / ".ipython")}
    return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.quick
def test_every_line_of_the_findings_pages_is_read():
    lines = [line for page in catalog.PAGES.glob("*.md") for line in read(page).splitlines()[1:] if line]
    assert len(lines) == sum(1 + len(entry.sections) + bool(entry.lesson) for entry in catalog.entries().values())


@pytest.mark.quick
def test_every_entry_leads_to_a_lesson_that_exists():
    assert {entry.lesson for entry in catalog.entries().values()} - {""} <= {path.stem for path in lab.lessons()}


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading_that_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


@pytest.mark.quick
def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", read(ROOT / "README.md"), re.MULTILINE)
    assert command in read(ROOT / ".ci" / "run")


@pytest.mark.quick
def test_the_options_page_has_exactly_the_flags_of_the_command(capsys):
    for tool in flags.VERBS:
        with pytest.raises(SystemExit):
            cli.main([tool, "--help"])
    in_help = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z]\b(?!-)", capsys.readouterr().out)) - {"--help"}
    rows = re.findall(r"^\| (`--.*?) \|", read(ROOT / "docs" / "options.md"), re.MULTILINE)
    assert set(re.findall(r"--[a-z-]+", " ".join(rows))) == in_help


@pytest.mark.quick
def test_the_table_of_gpus_is_the_one_that_fit_uses():
    rows = re.findall(r"^\| `([\w-]+)` \| ([\d.]+) \| ([\d.]+) \| (\d+)", read(ROOT / "docs" / "fit.md"), re.MULTILINE)
    assert rows == [
        (name, f"{gpu.memory / GiB:.2f}", ".".join(map(str, gpu.chip.capability)), str(gpu.context // MiB))
        for name, gpu in GPUS.items()
    ]


@pytest.mark.quick
def test_the_files_that_the_development_page_names_exist():
    paths = re.findall(r"`(\w+/[\w./]*)`", read(ROOT / "docs" / "development.md"))
    places = [ROOT, *(ROOT / "trainkit" / folder for folder in ("", "gpu_memory", "gradients"))]
    missing = [path for path in paths if "NAME" not in path and not any((place / path).exists() for place in places)]
    assert paths and missing == []


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[] if page.stem in ("gpu-memory", "teach-a-class") else pytest.mark.slow)
        for page in MANUAL
        if examples(page)
    ],
)
def test_the_examples_do_what_the_page_shows(page, tmp_path):
    for language, text in examples(page):
        if file := re.match(r"# (\w+\.\w+)\n", text):
            (tmp_path / file[1]).write_text(text, encoding="utf-8")
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.+)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                done = run(shlex.split(command), tmp_path)
                assert STABLE_PARTS.findall(done.stdout) == STABLE_PARTS.findall(shown), done.stdout + done.stderr
                assert done.returncode == cli.EXIT_STATUS[shown.split()[0].lower() if shown else "healthy"], done.stderr
        elif text.startswith("%%trainkit"):
            done = run([sys.executable, "-c", RUN_A_CELL, text], tmp_path)
            assert done.returncode == 0 and f"`{done.stdout.strip()}`" in read(page), done.stdout + done.stderr
        else:
            done = run([sys.executable, "-c", text], tmp_path)
            assert done.returncode == 0, done.stderr
