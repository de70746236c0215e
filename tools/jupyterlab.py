"""Real JupyterLab, started by `trainkit lab`, in real Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
QUIET_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_LAB_OPTIONS = ["--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
CELLS = "window.jupyterapp.shell.currentWidget.content.widgets"
_HOLDS = "cell.model.type === 'code' && cell.model.sharedModel.getSource().includes(source)"


def find_chromium():
    return os.environ.get("TRAINKIT_CHROMIUM") or next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)


def _write_settings(home, dark):
    settings = {
        "apputils-extension/themes": {"theme": "JupyterLab Dark" if dark else "JupyterLab Light"},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))


@contextmanager
def server(folder, home, dark=False, program=("trainkit", "lab", *_LAB_OPTIONS)):
    """Yields the server's own record of itself: its url, token and root_dir."""
    home = Path(home)
    _write_settings(home, dark)
    places = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_CONFIG_DIR": "config",
    }
    env = os.environ | {name: str(home / place) for name, place in places.items()}
    log = home / "server.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", *program, "--no-browser", str(folder)]
        process = subprocess.Popen(command, env=env, cwd=home, stdout=output, stderr=output)
    try:
        while "is running at" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield json.loads(next(home.glob(f"runtime/*server-{process.pid}.json")).read_text())
    finally:
        process.terminate()
        process.wait(30)


@contextmanager
def browser(width=1280, height=720):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET_FLAGS)
        page = chromium.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)
        try:
            yield page
        finally:
            chromium.close()


def open_notebook(page, info, name):
    page.goto(f"{info['url']}lab/tree/{name}?token={info['token']}&reset")
    wait_until_idle(page)


def wait_until_idle(page):
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.status === 'idle' && {kernel}.connectionStatus === 'connected'")


def command(page, name):
    """Start one of JupyterLab's own commands, without waiting for it."""
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def run_all(page):
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")


def wait_for_background_work(page):
    page.wait_for_function("!document.querySelector('.tk-live, .tk-stale')")


def reload(page):
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    page.locator(".jp-CodeCell").first.wait_for()


def save(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")


def choose_in_menu(page, menu, entry):
    page.locator(".lm-MenuBar-itemLabel").get_by_text(menu, exact=True).click()
    page.locator(".lm-Menu-itemLabel").get_by_text(entry, exact=True).click()


def restart_kernel(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")


def cell(page, source):
    """The first code cell that holds `source`."""
    index = page.evaluate(f"source => {CELLS}.findIndex(cell => {_HOLDS})", source)
    assert index >= 0, f"no cell holds {source!r}"
    return page.locator(".jp-Notebook:visible .jp-Cell").nth(index)


def source_of(page, source):
    return page.evaluate(f"source => {CELLS}.find(cell => {_HOLDS}).model.sharedModel.getSource()", source)


def output(page, source):
    return cell(page, source).locator(".jp-OutputArea")


def run_cell(page, source, edit=("", "")):
    """Start the cell that holds `source`, with one stretch of it replaced."""
    script = f"""([source, [before, after]]) => {{
        const notebook = window.jupyterapp.shell.currentWidget.content;
        notebook.activeCellIndex = {CELLS}.findIndex(cell => {_HOLDS});
        notebook.deselectAll();
        const model = notebook.activeCell.model.sharedModel;
        model.setSource(model.getSource().replace(before, () => after));
        window.jupyterapp.commands.execute('notebook:run-cell');
    }}"""
    page.evaluate(script, [source, list(edit)])


def visible(place, text):
    """Leaves out the hidden copy that every widget has."""
    return place.get_by_text(text).filter(visible=True).first


def enter(box, value):
    box.fill(str(value))
    box.press("Enter")


def choose(panel, **setting):
    """Move one of a panel's controls, and return the text of the result that belongs to it."""
    ((name, value),) = setting.items()
    if isinstance(value, bool):
        panel.get_by_label(name, exact=True).set_checked(value)
    elif isinstance(value, int):
        enter(panel.locator(".widget-slider", has_text=name).locator(".widget-readout"), value)
    else:
        panel.get_by_label(re.compile(f"^{name}$", re.IGNORECASE)).select_option(label=value)
    kept = panel.locator(".tk-copy", has_text=f"{name} = {value}", has_not_text="had not ended")
    kept.wait_for(state="attached")
    return panel.locator(".tk-panel:not(.tk-stale) .tk-result").inner_text()


def shut_down_kernels(info):
    def ask(path, method):
        headers = {"Authorization": f"token {info['token']}"}
        return urlopen(Request(f"{info['url']}api/sessions{path}", headers=headers, method=method)).read()

    for session in json.loads(ask("", "GET")):
        ask(f"/{session['id']}", "DELETE")
