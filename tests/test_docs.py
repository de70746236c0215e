import re

import pytest

from tests.conftest import ROOT
from trainkit import lab
from trainkit.report import catalog

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), *sorted(catalog.PAGES.glob("*"))]


@pytest.mark.quick
def test_every_line_of_the_findings_pages_is_read():
    lines = [line for page in catalog.PAGES.glob("*.md") for line in page.read_text("utf-8").splitlines()[1:] if line]
    assert len(lines) == sum(1 + len(entry.sections) + bool(entry.lesson) for entry in catalog.entries().values())


@pytest.mark.quick
def test_every_entry_leads_to_a_lesson_that_exists():
    assert {entry.lesson for entry in catalog.entries().values()} - {""} <= {path.stem for path in lab.lessons()}


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.quick
def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text()


def test_the_readmes_example_finds_what_it_says(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    exec(example, {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert "[ddp-ready-twice]" in printed and "FIX: WORKS" in printed
