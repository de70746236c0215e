"""From a click on a control in lesson 2 to the new result on screen, in JupyterLab in Chromium."""

import statistics
import tempfile
import time
from pathlib import Path

from tests import jupyterlab
from trainkit.report.exhibits import Table
from trainkit.units import format_seconds
from trainkit.views.render.text import render_exhibit

# A walk through all eight settings of three boxes, so that the first lap finds no picture in the cache.
CLICKS = ["reentrant", "find_unused_parameters", "reentrant", "head_outside_forward"] * 4
CLICK_AND_WAIT = """async name => {
    const box = [...document.querySelectorAll('.tk-panel label')].find(label => label.innerText.trim() === name);
    const area = box.closest('.jp-OutputArea'), input = box.querySelector('input');
    const expected = `${name} = ${input.checked ? 'False' : 'True'}`, started = performance.now();
    input.click();
    while (!area.textContent.includes(expected)) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return (performance.now() - started) / 1000;
}"""


def measure() -> Table:
    with (
        tempfile.TemporaryDirectory() as home,
        jupyterlab.server(Path(home) / "lessons", home) as server,
        jupyterlab.browser() as page,
    ):
        jupyterlab.open_notebook(page, server, "02_marked_ready_twice.ipynb")
        jupyterlab.run_all(page)
        page.wait_for_selector(".tk-live", state="detached")
        page.locator(".tk-panel").first.scroll_into_view_if_needed()
        times = []
        for name in CLICKS:
            time.sleep(1)
            times.append(page.evaluate(CLICK_AND_WAIT, name))
    row = [format_seconds(pick(times)) for pick in (statistics.median, min, max)]
    return Table(f"A control in lesson 2, {len(times)} clicks", ["Median", "Best", "Worst"], [row], "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
