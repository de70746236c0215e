import builtins
import json
import re

import nbformat
import pytest
from scripts.refresh_notebooks import execute

from tests.conftest import ROOT
from trainkit import lab
from trainkit.run.source import Source

LESSONS = pytest.mark.parametrize("path", lab.lessons(), ids=lambda path: path.stem)
TO_CHANGE = re.compile(r"\S.*  # change this line.*")
OFFERED = re.compile(r"# change this line: (.*)")


def attempts(exercise, folded_answer):
    """The exercise as a learner might leave it, each time with how the result must begin."""
    (answer,) = re.findall(r"```python\n(.*)\n```", folded_answer)
    if offered := OFFERED.search(exercise):
        guesses = [f"guess = {each}" for each in re.split(", | or ", offered[1])]
        yield exercise, "YOUR TURN"
        yield TO_CHANGE.sub(next(guess for guess in guesses if guess != answer), exercise), "NOT RIGHT"
    else:
        yield exercise, "NOT RIGHT"
    if "model(views" in exercise:
        yield TO_CHANGE.sub(answer.replace("cat", "catt"), exercise), "NOT RIGHT  Something else went wrong(?s:.*)catt"
        yield TO_CHANGE.sub("a, b = model(views[0]), 0", exercise), "NOT RIGHT  The error is gone, but the loss"
    if "self.load" in exercise:
        yield TO_CHANGE.sub("return self.load(index)", exercise), "NOT RIGHT .* so is the random gain"
        yield TO_CHANGE.sub("return torch.rand(80, 128) * gain", exercise), "NOT RIGHT .* so is the cache"
    if "vectors.append" in exercise:
        yield TO_CHANGE.sub("pass", exercise), "NOT RIGHT  The step has to keep"
    yield TO_CHANGE.sub(answer, exercise), "RIGHT"


def run_as_a_learner(path, folder):
    notebook = nbformat.read(path, 4)
    cells = []
    for cell, following in zip(notebook.cells, [*notebook.cells[1:], None], strict=True):
        if "exercise" in cell.metadata.get("tags", ()):
            tried = attempts(cell.source, following.source)
            cells += [nbformat.v4.new_code_cell(source, metadata={"expected": words}) for source, words in tried]
        else:
            cells.append(cell)
    claims = f"import sys; sys.path.append({str(ROOT)!r})\nfrom tests.lessons import claims\n"
    notebook.cells = [*cells, nbformat.v4.new_code_cell(f"{claims}claims.check({path.name!r}, globals())")]
    for cell in execute(notebook, folder / path.name).cells:
        shown = "".join(output.get("data", {}).get("text/plain", "") for output in cell.get("outputs", ()))
        assert re.match(cell.metadata.get("expected", ""), shown), f"{cell.source}\n\n{shown}"
        assert "internal-error" not in shown and "bad-input" not in shown, shown


def test_all_seven_are_there():
    assert [path.name[:2] for path in lab.lessons()] == [f"0{number}" for number in range(7)]


@LESSONS
@pytest.mark.slow
def test_its_claims_hold_and_its_exercises_are_marked(path, tmp_path):
    run_as_a_learner(path, tmp_path)


@pytest.mark.portable
@pytest.mark.timeout(1200)
@LESSONS
def test_it_runs_without_fork_or_pss(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINKIT_START", "spawn")
    monkeypatch.setenv("TRAINKIT_NO_PSS", "1")
    run_as_a_learner(path, tmp_path)


@LESSONS
def test_it_is_committed_with_static_outputs_and_working_links(path):
    text = path.read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert "tk-card" in text and "widget-view" not in text and ": running;" not in text
    assert set(re.findall(r"\d\d_\w+\.ipynb", text)) <= {lesson.name for lesson in lab.lessons()}


@pytest.mark.parametrize("path", lab.lessons()[1:5], ids=lambda path: path.stem)
def test_a_lesson_has_no_assert_and_ends_with_a_cell_for_a_script(path):
    sources = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert not re.search(r"^ *assert ", "\n".join(sources), re.MULTILINE)
    magic, _, script = sources[-1].partition("\n")
    assert magic.startswith("%%trainkit")
    earlier = dict.fromkeys(set(re.findall(r"\w+", "\n".join(sources[:-1]))) - set(dir(builtins)))
    assert Source(script).inheriting(earlier).inherited == {}
