"""Widgets through reloads, saves and restarts, in real JupyterLab in Chromium."""

import json
import re
import urllib.error
import urllib.request

import pytest

from tools import jupyterlab
from tools.jupyterlab import output, visible
from tools.kernel import eventually

pytestmark = pytest.mark.browser

CELLS = [
    """
import time, trainkit as tk
def divide(by_zero=False):
    return tk.launch(lambda: 1 / (not by_zero))
tk.panel(divide, by_zero=False)""",
    "tk.paste_box()",
    """
def grow():
    import torch
    kept = []
    for step in range(9000):
        kept.append(torch.ones(2**18 if step < 200 else 2**10))
        tk.progress(step)
        time.sleep(0.05)
run = tk.launch(grow, ranks=2)
run""",
]
KEYWORD_ERROR = "ValueError: Unexpected keyword arguments: use_reentrant"


def test_the_server_keeps_its_token_and_loopback_and_opens_the_first_lesson(page, server):
    assert server["hostname"] in ("localhost", "127.0.0.1") and server["token"]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{server['url']}api/contents")
    page.goto(f"{server['url']}?token={server['token']}")
    page.get_by_role("heading", name="Start here").wait_for()


def write_and_run(page, server, name, cells):
    import nbformat

    page.set_viewport_size({"width": 1280, "height": 2200})
    path = server["folder"] / f"{name}.ipynb"
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell(cell.strip()) for cell in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    jupyterlab.open_notebook(page, server, path.name)
    jupyterlab.command(page, "notebook:run-all-cells")
    return path


def run_new_notebook(page, server, name, cells):
    return write_and_run(page, server, name, cells), *(
        output(page, source) for source in ("tk.panel", "paste_box", "def grow")
    )


def wait_for_a_growing_curve(run):
    frames = set()
    eventually(lambda: frames.add(run.locator(".tk-live img").get_attribute("src")) or len(frames) > 2)
    run.get_by_text(re.compile(r"rank 1: running, step [\d,]{2,}")).wait_for()


def test_stop_works_during_run_all_and_a_control_that_has_to_wait_says_so(page, server):
    path, panel, paste, run = run_new_notebook(page, server, "busy", [*CELLS, "run.wait();", "print('next')"])
    wait_for_a_growing_curve(run)
    visible(panel, "finished").wait_for()
    panel.get_by_role("checkbox").click()
    panel.locator(".tk-stale").get_by_text("waiting for the running cell").wait_for()

    run.get_by_role("button", name="Stop").click()
    visible(run, "stopped after").wait_for()
    visible(output(page, "print('next')"), "next").wait_for()
    visible(panel, "ZeroDivisionError").wait_for()
    jupyterlab.wait_for_background_work(page)
    jupyterlab.save(page)
    saved = json.loads(path.read_text())["cells"][2]["outputs"]
    assert set(saved[0]["data"]) == {"text/html", "image/png", "text/plain"}
    assert "stopped after" in "".join(saved[0]["data"]["text/plain"]) and "not live" not in json.dumps(saved)

    box = paste.get_by_role("textbox")
    box.evaluate("box => { box.value = 'x'.repeat(12e6); box.dispatchEvent(new Event('input', {bubbles: true})) }")
    visible(paste, "type the file's path here").wait_for()
    (log := server["folder"] / "my job.log").write_text(KEYWORD_ERROR)
    box.fill(f' "{log}" ')
    visible(paste, "checkpoint-kwarg").wait_for()

    jupyterlab.run_cell(page, "def grow")
    jupyterlab.run_cell(page, "run.wait()")
    wait_for_a_growing_curve(run)
    jupyterlab.command(page, "notebook:interrupt-kernel")
    visible(output(page, "run.wait()"), "Interrupted").wait_for()
    assert output(page, "run.wait()").inner_text().strip() == "Interrupted: the run was stopped."


def test_after_a_reload_every_widget_still_works(page, server):
    _, panel, paste, run = run_new_notebook(page, server, "reloaded", CELLS)
    paste.get_by_role("textbox").fill(KEYWORD_ERROR)
    visible(paste, "checkpoint-kwarg").wait_for()
    wait_for_a_growing_curve(run)
    jupyterlab.save(page)
    jupyterlab.reload(page)

    paste.get_by_role("textbox").fill("RuntimeError: DataLoader worker (pid 41) is killed by signal: Bus error.")
    visible(paste, "shm-exhausted").wait_for()
    panel.get_by_role("checkbox").click()
    visible(panel, "ZeroDivisionError").wait_for()
    run.get_by_role("button", name="Stop").click()
    visible(run, "stopped after").wait_for()
    for stale in ("checkpoint-kwarg", "not live", "finished in"):
        assert not visible(page, stale).count()


def test_a_restart_during_a_run_keeps_the_pictures_and_says_how_to_go_on(page, server):
    path, panel, _, run = run_new_notebook(page, server, "restarted", CELLS)
    wait_for_a_growing_curve(run)
    run.locator(".tk-copy img").wait_for(state="attached")
    visible(panel, "finished").wait_for()
    jupyterlab.restart_kernel(page)
    for is_reopened in (False, True):
        if is_reopened:
            jupyterlab.save(page)
            page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
            jupyterlab.open_notebook(page, server, path.name)
            panel.get_by_text("model not found").wait_for(state="attached")
        visible(run, "This run had not ended").wait_for()
        visible(panel, "To use the controls").wait_for()
        assert run.locator("img").filter(visible=True).count() == 1 and visible(panel, "finished").count()
        assert not any(visible(page.locator(".jp-OutputArea"), word).count() for word in ("running", "not found"))
        assert not panel.get_by_role("checkbox").count()


def test_the_notice_after_a_restart_and_a_reload_gives_an_instruction_that_works(page, server):
    setup, _, last_line = CELLS[0].rpartition("\n")
    path = write_and_run(page, server, "resumed", [setup, last_line])
    panel = output(page, "tk.panel")
    visible(panel, "finished").wait_for()
    panel.locator(".tk-copy", has_text="finished").wait_for(state="attached")
    jupyterlab.save(page)
    jupyterlab.restart_kernel(page)
    jupyterlab.reload(page)
    jupyterlab.wait_until_idle(page)
    notice = visible(panel, "To use the controls").inner_text()
    assert visible(panel, "finished").count() and "finished" in path.read_text()
    jupyterlab.choose_in_menu(page, *re.search(r"choose (\w+) ▸ ([\w ]+)", notice).groups())
    panel.get_by_role("checkbox").click()
    visible(panel, "ZeroDivisionError").wait_for()


def test_a_result_after_a_reload_is_saved_or_says_that_it_is_not(page, server):
    path, panel, _, run = run_new_notebook(page, server, "unsaved", CELLS)
    wait_for_a_growing_curve(run)
    panel.locator(".tk-copy", has_text="finished").wait_for(state="attached")
    assert panel.locator(".tk-unsaved").evaluate("notice => getComputedStyle(notice).display") == "none"
    jupyterlab.save(page)
    jupyterlab.reload(page)
    panel.get_by_role("checkbox").click()
    visible(panel, "ZeroDivisionError").wait_for()
    run.get_by_role("button", name="Stop").click()
    visible(run, "stopped after").wait_for()
    for place in (panel, run):
        visible(place, "this result will not be saved").wait_for()

    jupyterlab.run_cell(page, "tk.panel", ("1 / (not by_zero)", "1 / by_zero"))
    panel.locator(".tk-copy", has_text="ZeroDivisionError").wait_for(state="attached")
    panel.locator(".tk-unsaved").wait_for(state="hidden")
    jupyterlab.save(page)
    assert "ZeroDivisionError" in path.read_text()
