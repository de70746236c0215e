"""From a control in lessons 2 and 3 to its result on screen, in JupyterLab in Chromium."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from tools import jupyterlab
from trainkit.exhibits import Table
from trainkit.units import format_seconds
from trainkit.views.text import render_exhibit

# The first lap of each walk meets only new settings, so it finds no picture in the cache.
BOXES = ["reentrant", "find_unused_parameters", "reentrant", "head_outside_forward"] * 4
BUTTONS = ["allocate", "allocate", "free", "empty_cache"] * 3
MENUS = [(0, 1), (1, 1), (0, 2), (2, 1), (0, 0), (1, 3), (0, 1), (2, 0)]  # which menu, and which of its entries
DRAG_SECONDS = 4

USE_AND_WAIT = """async (control, entry) => {
    const area = control.closest('.jp-OutputArea'), shown = () => area.querySelector('.tk-copy').textContent;
    const before = shown(), started = performance.now();
    if (entry === null) control.click();
    else { control.selectedIndex = entry; control.dispatchEvent(new Event('change', {bubbles: true})); }
    while (shown() === before || shown().includes('had not ended')) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return (performance.now() - started) / 1000;
}"""
COUNT_FRAMES = """result => {
    window.framesShown = 0;
    new MutationObserver(() => window.framesShown++).observe(result, {childList: true, subtree: true});
}"""


def timed(name: str, uses: list[tuple[Any, int | None]]) -> list[str]:
    times = []
    for control, entry in uses:
        control.scroll_into_view_if_needed()
        time.sleep(1)
        times.append(control.evaluate(USE_AND_WAIT, entry))
    return [f"{name}, {len(times)} uses", *(format_seconds(pick(times)) for pick in (statistics.median, min, max))]


def frames_a_second(page: Any) -> float:
    scrubber = jupyterlab.output(page, "tk.scrubber")
    handle = scrubber.locator(".noUi-handle")
    handle.hover()
    track = scrubber.locator(".noUi-base").bounding_box()
    scrubber.locator(".tk-result").evaluate(COUNT_FRAMES)
    page.mouse.down()
    started = time.monotonic()
    while (share := (time.monotonic() - started) / DRAG_SECONDS) < 1:
        page.mouse.move(track["x"] + track["width"] * (1 - share), track["y"])
    frames = page.evaluate("window.framesShown")
    page.mouse.up()
    return frames / DRAG_SECONDS


def measure() -> Table:
    with (
        tempfile.TemporaryDirectory() as home,
        jupyterlab.server(Path(home) / "lessons", home) as server,
        jupyterlab.browser() as page,
    ):

        def panel_of(lesson: str) -> Any:
            jupyterlab.open_notebook(page, server, lesson)
            jupyterlab.run_all(page)
            jupyterlab.wait_for_background_work(page)
            return jupyterlab.output(page, "tk.panel")

        panel = panel_of("02_marked_ready_twice.ipynb")
        rows = [timed("Lesson 2's panel", [(panel.get_by_label(name, exact=True), None) for name in BOXES])]
        jupyterlab.save(page)
        menus = panel_of("03_allocator_cache.ipynb").get_by_role("combobox")
        rows.append(timed("Lesson 3's panel", [(menus.nth(menu), entry) for menu, entry in MENUS]))
        playground = jupyterlab.output(page, "Playground()")
        rows.append(timed("The playground", [(playground.get_by_role("button", name=name), None) for name in BUTTONS]))
        caption = f"The scrubber, dragged for {DRAG_SECONDS} s, showed {frames_a_second(page):.1f} frames a second."
    return Table("From a control to its result", ["", "Median", "Best", "Worst"], rows, "measured", caption=caption)


if __name__ == "__main__":
    print(render_exhibit(measure()))
