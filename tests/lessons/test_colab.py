"""Colab's versions (colab-pins.txt), on the classic notebook's page, which can show ipywidgets 7."""

from importlib.metadata import version
from pathlib import Path

import nbformat
import pytest

from tools import jupyterlab
from tools.jupyterlab import choose, visible
from trainkit import lab
from trainkit.errors import BadInput

pytestmark = pytest.mark.skipif(not version("ipywidgets").startswith("7."), reason="needs Colab's versions")

AS_ON_COLAB = "import sys, types\nsys.modules['google.colab'] = types.ModuleType('google.colab')"


def test_installing_trainkit_changed_none_of_them():
    lines = Path(__file__).with_name("colab-pins.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert {name: version(name) for name in pins} == pins


def test_lab_says_that_jupyterlab_cannot_show_these_widgets(tmp_path):
    with pytest.raises(BadInput, match="pip install -U ipywidgets"):
        lab.main([str(tmp_path)])


@pytest.fixture
def run_all(tmp_path):
    lab.copy_lessons(tmp_path / "lessons")
    with (
        jupyterlab.server(tmp_path / "lessons", tmp_path, program=("notebook", "--allow-root")) as server,
        jupyterlab.browser() as page,
    ):

        def start(name):
            notebook = nbformat.read(tmp_path / "lessons" / name, 4)
            notebook.cells.insert(0, nbformat.v4.new_code_cell(AS_ON_COLAB))
            nbformat.write(notebook, tmp_path / "lessons" / name)
            page.goto(f"{server['url']}notebooks/{name}?token={server['token']}")
            page.wait_for_function("window.Jupyter?.notebook?.kernel?.info_reply.status")
            page.wait_for_timeout(8000)  # ipywidgets 7.7.1 leaves the page's request for old widgets to time out
            page.evaluate("Jupyter.notebook.clear_all_output(); Jupyter.notebook.execute_all_cells()")
            return lambda source: page.locator(".code_cell", has_text=source).first.locator(".output")

        yield start


@pytest.mark.browser
def test_a_live_view_advances_and_stops_and_the_paste_box_answers(run_all):
    output = run_all("00_start_here.ipynb")
    output("tk.launch(leak_memory").locator(".tk-live img").wait_for()
    output("tk.launch(leak_memory").get_by_role("button", name="Stop").click()
    visible(output("tk.launch(leak_memory"), "stopped after").wait_for()
    output("paste_box").get_by_role("textbox").fill("ValueError: Unexpected keyword arguments: use_reentrant")
    visible(output("paste_box"), "checkpoint-kwarg").wait_for()


@pytest.mark.browser
def test_lesson_2_runs_its_checks_and_its_panel_answers(run_all):
    output = run_all("02_marked_ready_twice.ipynb")
    output("unsynced =").get_by_text("ddp-unsynced-grads").wait_for(timeout=300_000)
    assert "healthy" in choose(output("tk.panel"), reentrant=False)
    assert "ddp-ready-twice" in choose(output("tk.panel"), reentrant=True)
    assert not visible(output("tk.panel"), "not live").count()


@pytest.mark.browser
@pytest.mark.portable
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [lesson.name for lesson in lab.lessons()])
def test_every_lesson_runs_to_its_end(run_all, name):
    page = run_all(name)("").page
    code_cells = "Jupyter.notebook.get_cells().filter(cell => cell.cell_type === 'code')"
    page.wait_for_function(f"{code_cells}.every(cell => cell.input_prompt_number !== '*')", timeout=800_000)
    assert page.locator(".output_error").all_inner_texts() == []
    assert page.locator(".output .jupyter-widgets").count() and not page.locator(".tk-live, .tk-stale").count()
