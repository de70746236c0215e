"""Run notebooks and store their outputs: python tools/refresh_notebooks.py [NAME ...]"""

import json
import os
import re
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from trainkit import lab

ROOT = Path(__file__).resolve().parent.parent
WIDGET = "application/vnd.jupyter.widget-view+json"
# nbclient receives only what a running cell sends, so a last cell collects what is still in the background.
SETTLE = """
import gc, threading
from trainkit.run.handle import Run
from trainkit.views.widgets.panel import Panel
for thread in threading.enumerate():  # `gc.get_objects` can break a tuple that another thread is building
    if thread.name in ("trainkit-panel", "trainkit-view"):
        thread.join(240)
for found in [each for each in gc.get_objects() if issubclass(type(each), (Run, Panel))]:
    found.wait(120)
"""


def execute(notebook: nbformat.NotebookNode, path: Path) -> nbformat.NotebookNode:
    """Run it from top to bottom as if it lay at `path`, among the lessons. A cell or a panel that fails raises."""
    lab.copy_lessons(path.parent)
    notebook.cells.append(nbformat.v4.new_code_cell(SETTLE))
    resources = {"metadata": {"path": str(path.parent)}}
    client = NotebookClient(notebook, timeout=300, resources=resources, record_timing=False, store_widget_state=False)
    client.execute(env=os.environ | {"JPY_SESSION_NAME": str(path)})
    notebook.cells.pop()
    return notebook


def make_static(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Drop what needs a kernel, and shorten the paths of the machine that ran it."""
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        for output in cell.get("outputs", []):
            output.get("data", {}).pop(WIDGET, None)
        if cell.cell_type == "code":
            cell.outputs = [each for each in cell.outputs if "data" not in each or any(each.data.values())]
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    text = re.sub(r" tk-copy-[0-9a-f]{32}|<style>\.tk-kept-\d+ [^<]*</style>", "", json.dumps(notebook))
    for folder in (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(ROOT), sys.prefix):
        text = text.replace(f"{folder}/", "…/")
    return nbformat.from_dict(json.loads(re.sub(r"/tmp/ipykernel_\d+/", "…/", text)))


def main(names: list[str]) -> None:
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        if not names or any(Path(name).stem in path.stem for name in names):
            started = time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                nbformat.write(make_static(execute(nbformat.read(path, 4), Path(folder, path.name))), path)
            print(f"{path.name}: {time.perf_counter() - started:.1f} s, {path.stat().st_size // 1024} KiB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
