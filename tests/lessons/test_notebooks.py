import json
import re

import pytest

from trainkit.doors import lab

LESSONS = pytest.mark.parametrize("path", lab.lessons(), ids=lambda path: path.stem)


def test_all_seven_are_there():
    assert [path.name[:2] for path in lab.lessons()] == [f"0{number}" for number in range(7)]


@LESSONS
def test_it_runs_from_top_to_bottom(path, tmp_path):
    from scripts.refresh_notebooks import execute

    notebook = execute(path, tmp_path)
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "tk-card" in shown and "internal-error" not in shown


@LESSONS
def test_it_is_committed_with_static_outputs_and_working_links(path):
    text = path.read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert "tk-card" in text and "widget-view" not in text and ": running;" not in text
    assert set(re.findall(r"\d\d_\w+\.ipynb", text)) <= {lesson.name for lesson in lab.lessons()}
