import builtins
import json
import re

import nbformat
import pytest

from tests.conftest import ROOT
from tools.refresh_notebooks import execute
from trainkit import lab
from trainkit.run.source import Source

LESSONS = pytest.mark.parametrize("path", lab.lessons(), ids=lambda path: path.stem)
TO_CHANGE = re.compile(r"\S.*  # change this line.*")
OFFERED = re.compile(r"# change this line: (.*)")


# For each exercise, answers besides the lesson's own, and how the result must begin.
OTHER_ANSWERS = {
    "contrast": {
        "a, b = model(torch.catt(views, dim=1)).chunk(2)": "NOT RIGHT  Something else went wrong.*catt",
        "a, b = model(views[0]), 0": "NOT RIGHT  The error is gone, but the loss",
        "a, b = model(torch.cat(views)).chunk(2)": "NOT RIGHT  The step calls the model once, but with 2 frames",
        "a, b = map(model, views)": "NOT RIGHT  The step calls the model 2 times",
        "b, a = model(torch.hstack(views)).split(4)": "RIGHT",
    },
    "warm_up": {
        "lengths = [40] + curriculum": r"RIGHT  It reserves 1\.09\d times",
        "lengths = [41] + curriculum": r"NOT RIGHT  It reserves 1\.12\d times.*41 frames",
        "lengths = [30] + curriculum": "NOT RIGHT .*Longer clips do not fit",
        "lengths = [500] + curriculum": "NOT RIGHT  It runs out of memory at step 1",
        "lengths = curriculum[::-1]": "NOT RIGHT  Keep all the steps",
        "lengths = 36": "NOT RIGHT  `lengths` must be a list",
        "lengths = [[36], curriculum]": "NOT RIGHT  `lengths` must be a list",
    },
    "bounded_cache": {
        "return self.load(index)": "NOT RIGHT .*The gain must stay random",
        "return torch.rand(80, 128) * gain": "NOT RIGHT .*It holds 0",
        "return self.load(0) * gain": "NOT RIGHT .*It holds 1",
        "return self.load(index).mul_(gain)": "NOT RIGHT  Reading a sample changes its cached",
        "return self.load(index) + gain": "NOT RIGHT .*is not its spectrogram multiplied",
        "return self.load(str(index)).clone().mul_(gain)": "RIGHT",
    },
    "kept_vectors": {
        "pass": "NOT RIGHT  The step must store",
        "vectors.append(hidden[:, 1].clone())": "NOT RIGHT  The step must store",
        "vectors[:] = [hidden[:, 0].clone()]": "NOT RIGHT  The step must store",
        "vectors.append(hidden[:, 0].numpy())": "NOT RIGHT  What you store is a view",
        "vectors.extend(hidden[:, 0].contiguous())": "RIGHT",
    },
}


def attempts(exercise, folded_answer):
    """The exercise as a learner might leave it, each time with how the result must begin."""
    (answer,) = re.findall(r"```python\n(.*)\n```", folded_answer)
    others = OTHER_ANSWERS.get(re.search(r"exercises\.(\w+)", exercise)[1], {})
    if offered := OFFERED.search(exercise):
        others = {f"guess = {each}": "NOT RIGHT" for each in re.split(", | or ", offered[1])}
    yield exercise, "YOUR TURN" if offered else "NOT RIGHT"
    for line, expected in (others | {answer: "RIGHT"}).items():
        yield TO_CHANGE.sub(line, exercise), expected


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
        expected = cell.metadata.get("expected", "").replace("  ", " ")
        assert re.match(expected, " ".join(shown.split())), f"{cell.source}\n\n{shown}"
        assert "error" not in [output.output_type for output in cell.get("outputs", ())], cell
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


def test_lesson_3_ends_with_the_answer_to_its_own_question():
    (output,) = nbformat.read(lab.lessons()[3], 4).cells[-1].outputs
    assert "Why nvidia-smi shows more than your log" in output.data["text/html"].partition("<details")[0]


@pytest.mark.parametrize("path", lab.lessons()[1:5], ids=lambda path: path.stem)
def test_a_lesson_has_no_assert_and_ends_with_a_cell_for_a_script(path):
    sources = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert not re.search(r"^ *assert ", "\n".join(sources), re.MULTILINE)
    magic, _, script = sources[-1].partition("\n")
    assert magic.startswith("%%trainkit")
    earlier = dict.fromkeys(set(re.findall(r"\w+", "\n".join(sources[:-1]))) - set(dir(builtins)))
    assert Source(script).inheriting(earlier).inherited == {}
