"""A whole script, pasted into a cell of real JupyterLab."""

import re

import pytest

from tests.gradients.test_frameworks import PROJECTS
from tools import jupyterlab
from tools.jupyterlab import output, visible


@pytest.mark.browser
def test_a_pasted_script_is_fixed_by_the_edit_on_screen(tmp_path):
    import nbformat

    cells = ["%load_ext trainkit", "%%trainkit check\n" + (PROJECTS / "pasted_loop.py").read_text()]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3"}
    (tmp_path / "lab").mkdir()
    nbformat.write(notebook, tmp_path / "lab" / "mine.ipynb")
    with jupyterlab.server(tmp_path / "lab", tmp_path / "home") as server, jupyterlab.browser() as page:
        jupyterlab.open_notebook(page, server, "mine.ipynb")
        jupyterlab.run_all(page)
        shown = output(page, "class Looped")
        visible(shown, "marked ready twice in one backward pass").wait_for()
        jupyterlab.wait_for_background_work(page)
        old, new = re.search(r"^- +(.+)\n+\+ +(.+)", shown.inner_text(), re.MULTILINE).groups()

        jupyterlab.run_cell(page, "class Looped", (old, new))
        shown.get_by_text("healthy", exact=True).wait_for()
