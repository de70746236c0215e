"""Each lesson in JupyterLab at 1280 × 720, with its controls pressed in the order that its text gives."""

import pytest
from playwright.sync_api import expect

from tools import jupyterlab
from tools.jupyterlab import choose, output, visible
from trainkit.lessons.drill_mysteries import deal

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.timeout(900)]

CUT_OFF = """[...document.querySelectorAll('.jp-CodeCell .cm-scroller')]
    .filter(editor => editor.scrollWidth > editor.clientWidth).map(editor => editor.innerText)"""


def run_lesson(page, server, number):
    (path,) = server["folder"].glob(f"0{number}_*.ipynb")
    jupyterlab.open_notebook(page, server, path.name)
    jupyterlab.run_all(page)
    jupyterlab.wait_for_background_work(page)
    assert page.locator("[data-mime-type='application/vnd.jupyter.error']").all_inner_texts() == []
    assert page.evaluate(CUT_OFF) == []


def press(place, name):
    place.get_by_role("button", name=name).click()


def assert_on_one_screen(top, bottom):
    above, below = top.bounding_box(), bottom.bounding_box()
    assert 0 < below["y"] + below["height"] - above["y"] < 580  # what JupyterLab's own bars leave of 720 px


def test_the_start_page(page, server):
    jupyterlab.open_notebook(page, server, "00_start_here.ipynb")
    jupyterlab.command(page, "notebook:run-all-cells")
    run, paste = output(page, "tk.launch(leak_memory"), output(page, "paste_box")
    run.get_by_text("rank 1: running, step").wait_for()
    expect(run.get_by_role("button", name="Stop")).to_be_in_viewport()
    expect(run.locator(".tk-live img")).to_be_in_viewport(ratio=0.7, timeout=60_000)
    press(run, "Stop")
    visible(run, "stopped after").wait_for()
    visible(output(page, "this_machine"), "Free memory").wait_for()
    for words, lesson in [("marked as ready twice", "02_marked_ready_twice"), ("Bus error", "04_dataloader_leak")]:
        paste.get_by_role("textbox").fill(words)
        paste.get_by_role("link", name=lesson).wait_for()
    page.evaluate("window.isSamePage = true")
    paste.get_by_role("link", name=lesson).click()
    page.get_by_role("heading", name="RAM grows until").wait_for()
    assert page.evaluate("window.isSamePage") and len(page.context.pages) == 1


def test_lesson_1(page, server):
    run_lesson(page, server, 1)
    assert "Unexpected keyword arguments: use_reentrant" in output(page, "old.show").inner_text()
    panel = output(page, "tk.panel")
    result = panel.locator(".tk-result")
    assert result.inner_text().startswith("ValueError: Unexpected keyword arguments: scale")
    assert not result.locator("img").count()
    assert "finished" in choose(panel, use_reentrant="False")
    assert "checkpoint-kwarg" in choose(panel, use_reentrant="left out")
    shown = choose(panel, pass_scale=False)
    assert "finished" in shown and "use_reentrant parameter should be passed" in shown
    diagnosis = output(page, "deleted =")
    assert_on_one_screen(visible(diagnosis, "faulty"), visible(diagnosis, "use_reentrant=False"))
    jupyterlab.run_cell(page, "exercises.frozen_stem", ("guess = None", 'guess = "trains"'))
    visible(output(page, "exercises.frozen_stem"), "not right").wait_for()


def test_lesson_2(page, server):
    run_lesson(page, server, 2)
    panel = output(page, "tk.panel")
    assert "ddp-ready-twice" in panel.inner_text()
    assert_on_one_screen(panel.get_by_label("reentrant", exact=True), panel.locator(".tk-result img").first)
    assert "healthy" in choose(panel, checkpoints=1)
    assert "ddp-ready-twice" in choose(panel, find_unused_parameters=True)
    assert "healthy" in choose(panel, reentrant=False)
    assert "healthy" in choose(panel, checkpoints=4)
    assert "ddp-ready-twice" in choose(panel, head_outside_forward=True)
    proof = output(page, "proof =")
    visible(proof, "Other fixes").click()
    visible(proof, "Fix (does not work)").wait_for()


def test_lesson_3(page, server):
    run_lesson(page, server, 3)
    playground = output(page, "Playground()")

    def after(words):
        playground.locator(".tk-result").get_by_text(words).first.wait_for()
        return playground.locator(".tk-result").inner_text()

    def allocate(size):
        playground.get_by_role("combobox").first.select_option(size)
        press(playground, "allocate")

    press(playground, "empty_cache")
    assert "Allocated 30.0 MiB, reserved 600 MiB" in after("empty_cache()")
    allocate("800 MiB")
    assert "Out of memory" not in after("t3 = 800 MiB")
    allocate("600 MiB")
    assert "Out of memory: tried to allocate 600 MiB" in after("t4 = 600 MiB")
    playground.get_by_label("expandable_segments").check()
    assert "failed" not in after("Allocated 1.40 GiB")
    playground.get_by_label("expandable_segments").uncheck()
    after("Out of memory")
    playground.get_by_role("combobox").last.select_option("t2")
    press(playground, "free")
    assert "t4" not in after("del t2")
    allocate("600 MiB")
    assert "Out of memory" not in after("t5 = 600 MiB")
    playground.get_by_label("expandable_segments").check()
    jupyterlab.wait_for_background_work(page)
    press(playground, "start over")
    assert "Allocated 30.0 MiB, reserved 600 MiB" in after("Allocated 30.0 MiB, reserved 600")

    panel = output(page, "tk.panel")
    assert "nvidia-smi shows 20.6 GiB" in choose(panel, order="growing")
    assert "Out of memory" not in choose(panel, gpu="12GiB")
    assert "show 8.88 GiB. PyTorch reserved 8.88 GiB" in choose(panel, order="longest first")
    scrubber = output(page, "tk.scrubber")
    for event in ("1,200", "300"):
        jupyterlab.enter(scrubber.get_by_label("event"), event)
        visible(scrubber, f"After event {event}").wait_for()
        assert_on_one_screen(scrubber.get_by_label("event"), scrubber.locator(".tk-result table").first)


def test_lesson_4(page, server):
    run_lesson(page, server, 4)
    panel = output(page, "tk.panel")
    assert "in the workers" in panel.inner_text()
    shown = choose(panel, workers=0)
    assert "in the main process" in shown and "Occlude.patches" in shown
    assert "holds 300 slices" in choose(panel, capacity="300")
    jupyterlab.run_cell(page, "class OccludeFromOneTensor", ('"one tensor"', '"run again"'))
    visible(output(page, "class OccludeFromOneTensor"), "run again: ").wait_for()


def test_lesson_5(page, server):
    run_lesson(page, server, 5)
    model, job = output(page, "class Classifier"), output(page, "--as job")
    for shown in (model, job):
        assert_on_one_screen(visible(shown, "faulty"), shown.locator("table").filter(visible=True).first)
        assert visible(shown, "Fix (tested)").count() and visible(shown, ", line 16").count()
    assert "class Classifier" in jupyterlab.cell(page, "use_reentrant=False").inner_text()
    jupyterlab.enter(model.get_by_label("shape of one sample"), "3, 224, 224")
    visible(model, "3, 224, 224] float32").wait_for()
    panel = output(page, "tk.fit_panel")
    assert "T4" in panel.inner_text() and "RTX" in choose(panel, gpu="RTX3060")
    script = jupyterlab.source_of(page, "--as job")
    fixed = script.replace("use_reentrant=True", "use_reentrant=False").replace("seen.append(batch)", "")
    jupyterlab.run_cell(page, "--as job", (script, fixed))
    visible(job, "No problem was found.").wait_for(timeout=300_000)


def test_a_drill_keeps_its_hints_and_its_progress(page, server):
    run_lesson(page, server, 6)
    drill, mystery = output(page, "tk.drill"), deal(1, 0)
    press(drill, "Next hint")
    visible(drill, "Hint 1").wait_for()
    press(drill, "It needs no fix")
    visible(drill, "Not right").wait_for()
    (server["folder"] / "drills" / "seed0_job1.py").write_text(mystery.solved_code)
    press(drill, "Check my fix")
    visible(drill, "Solved: the fault is gone").wait_for()
    assert visible(drill, "Hint 1").count()
    jupyterlab.restart_kernel(page)
    visible(drill, "Run All Cells").wait_for()
    jupyterlab.wait_until_idle(page)
    jupyterlab.run_cell(page, "tk.drill")
    drill.get_by_role("button", name="Next hint").wait_for()
    assert "Solved: drill 1" in drill.inner_text() and "Hint 1" in drill.inner_text()
