"""Stop, pressed in JupyterLab in each of the lessons' cells that starts a run."""

import re

import nbformat
import pytest

from tools import jupyterlab
from tools.jupyterlab import output, visible
from trainkit import lab

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.timeout(900)]

# Many runs end before their Stop button appears. With this, each run waits for the button.
HOLD_EVERY_RUN = """
from trainkit.run.handle import Run
def hold(run, drive, work=Run._work):
    run.session.stopping.wait()
    work(run, drive)
Run._work = hold
"""
PRESS_EVERY_STOP = """() => {
    window.stopsPressed = 0;
    setInterval(() => document.querySelectorAll('.tk-live button:enabled').forEach(button => {
        button.click();
        window.stopsPressed++;
    }), 200);
}"""
ERRORS = "[data-mime-type='application/vnd.jupyter.error'], [data-mime-type='application/vnd.jupyter.stderr']"


@pytest.mark.parametrize("path", lab.lessons(), ids=lambda path: path.stem)
def test_stop_leaves_no_traceback_and_no_verdict(page, server, path):
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(HOLD_EVERY_RUN))
    for cell in notebook.cells:
        cell.metadata["tags"] = ["raises-exception"]  # Run All then continues after an error
        cell.source = re.sub(r'None  # change this line: (".*?"|\d+).*', r"\1", cell.source)
    nbformat.write(notebook, server["folder"] / f"stopped_{path.name}")
    jupyterlab.open_notebook(page, server, f"stopped_{path.name}")
    page.evaluate(PRESS_EVERY_STOP)
    jupyterlab.run_all(page)
    jupyterlab.wait_until_idle(page)
    jupyterlab.wait_for_background_work(page)
    assert page.evaluate("window.stopsPressed")
    assert [text for text in page.locator(ERRORS).all_inner_texts() if "Traceback" in text] == []
    shown = "\n".join(page.locator(".jp-OutputArea").all_inner_texts())
    assert not [word for word in ("internal-error", "Traceback", "not right", "healthy") if word in shown], shown


def test_stop_while_lesson_2s_ranks_are_training(page, server):
    jupyterlab.open_notebook(page, server, "02_marked_ready_twice.ipynb")
    jupyterlab.run_cell(page, "%load_ext")
    for source, line in [
        ("def one_step", "model(make_clip()).sum().backward()"),
        ("def distances", "optimizer.step()"),
    ]:
        jupyterlab.run_cell(page, source, (line, "tk.progress(1); __import__('time').sleep(1000)"))
        shown = output(page, source)
        shown.get_by_text("rank 1: running, step 1").wait_for()
        shown.get_by_role("button", name="Stop").click()
        visible(shown, "stopped after").wait_for()
    assert page.locator(ERRORS).all_inner_texts() == []
