"""What a kernel sends to its front end for runs and panels."""

import pytest

import trainkit as tk
from tests.host_memory.conftest import curve, needs_pss, source
from tools.kernel import CellFailed, start_kernel

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with start_kernel(tmp_path_factory.mktemp("k")) as kernel:
        kernel.run("import os, time, trainkit as tk\nfrom trainkit.exhibits import Note")
        yield kernel


def displays(kernel):
    return [m["content"] for m in kernel.messages if m["msg_type"] in ("display_data", "update_display_data")]


def test_a_run_is_a_widget_and_then_static_output_in_the_same_place(kernel):
    kernel.run("""
def job():
    print("<b>hello</b>")
    tk.progress(3, 7)
    while not os.path.exists("go"):
        time.sleep(0.02)
run = tk.launch(job)
display(run)
while not (run.session.shown and run.session.shown.ranks[0].step and run.session.shown.ranks[0].output):
    time.sleep(0.02)
time.sleep(0.5); run.views[0].repaint()
open("go", "w").close()
report = run.wait()
""")
    first = displays(kernel)[0]
    last = [each for each in displays(kernel) if each["transient"] == first["transient"]][-1]
    assert WIDGET in first["data"] and WIDGET not in last["data"]
    assert "&lt;b&gt;hello" in last["data"]["text/html"] and "FINISHED" in last["data"]["text/plain"]
    updates = "".join(str(m["content"]["data"]) for m in kernel.messages if m["msg_type"] == "comm_msg")
    assert "step 3 of 7" in updates and "&lt;b&gt;hello" in updates


def test_a_panel_stops_the_run_that_a_change_has_overtaken(kernel):
    kernel.run("""
runs = []
def nap(seconds=1000):
    runs.append(tk.launch(time.sleep, seconds))
    return runs[-1]
panel = tk.panel(nap, seconds=(0, 1000))
display(panel)
while not runs:
    time.sleep(0.01)
assert panel.set(seconds=0).wait().verdict == "healthy"
assert [run.state for run in runs] == ["stopped", "finished"]
""")
    assert "seconds = 0" in displays(kernel)[-1]["data"]["text/html"]


def test_a_panel_shows_its_functions_error_and_recovers(kernel):
    with pytest.raises(CellFailed, match="ZeroDivisionError"):
        kernel.run("panel = tk.panel(lambda n=0: Note(str(6 // n)), n=(0, 3))\ndisplay(panel)\npanel.wait()")
    assert "ZeroDivisionError" in displays(kernel)[-1]["data"]["text/plain"]
    kernel.run("assert panel.set(n=2).wait().text == '3'")


def test_set_takes_a_menus_entry_however_it_is_spaced_and_names_what_it_would_take(kernel):
    kernel.run("panel = tk.panel(lambda gpu, n: Note(f'{gpu} {n}'), gpu=['16 GiB', '24 GiB'], n=(0, 3))")
    kernel.run("assert panel.set(gpu='24gib', n=1).wait().text == '24 GiB 1'")
    for arguments, words in [
        ("n=0, gpu='T5'", "one of '16 GiB', '24 GiB'"),
        ("n=9", "from 0 to 3"),
        ("n='a'", "be 'a'"),
    ]:
        with pytest.raises(CellFailed, match=words):
            kernel.run(f"panel.set({arguments})")
    kernel.run("assert panel.wait().text == '24 GiB 1'")


def send(kernel, comm_id, data):
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data}))


def next_message(kernel, matches):
    while not matches(message := kernel.client.get_iopub_msg(timeout=100)):
        pass
    return message["content"]


def test_stop_overtakes_the_cells_that_are_queued_before_it(kernel):
    kernel.client.execute("run = tk.launch(time.sleep, 1000)\nrun.wait();")
    kernel.client.execute("print('then', run.state)")
    stop = next_message(kernel, lambda m: m["msg_type"] == "comm_open" and "'Stop'" in str(m["content"]))
    next_message(kernel, lambda m: m["msg_type"] == "display_data")
    send(kernel, stop["comm_id"], {"method": "custom", "content": {"event": "click"}})
    assert next_message(kernel, lambda m: m["msg_type"] == "stream")["text"].split()[0] == "then"
    assert kernel.run("print(run.state)") == "stopped\n"


def test_on_colab_runs_and_panels_advance_with_nothing_sent_from_a_thread(tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run("""
import sys, threading, time, types, trainkit as tk
sys.modules["google.colab"] = types.ModuleType("google.colab")
session, senders = get_ipython().kernel.session, set()
def send(stream, kind, *args, send=session.send, **options):
    if (kind if isinstance(kind, str) else kind["msg_type"]).startswith(("comm", "display", "update")):
        senders.add(threading.current_thread().name)
    return send(stream, kind, *args, **options)
session.send = send
def job(steps):
    for step in range(steps):
        tk.progress(step)
        time.sleep(0.1)
    print("made", steps)
tk.launch(job, 15)
""")
        assert "running, step" in str(kernel.messages) and "made 15" in displays(kernel)[-1]["data"]["text/plain"]
        kernel.run("panel = tk.panel(lambda steps=1: tk.launch(job, steps), steps=(1, 20))\npanel")
        assert "made 1" in displays(kernel)[-1]["data"]["text/plain"]
        slider = kernel.run("print(panel.controls[0].model_id)").strip()
        send(kernel, slider, {"method": "update", "state": {"value": 12}, "buffer_paths": []})
        next_message(kernel, lambda m: m["msg_type"] == "comm_msg" and "made 12" in str(m["content"]))
        assert kernel.run("print(senders)") == "{'MainThread'}\n"


def test_a_run_saves_its_report_and_says_where_the_reports_members_are(kernel):
    kernel.run("run = tk.launch(int)\nrun.save('run.json')\nassert tk.load('run.json').results == [0]")
    with pytest.raises(CellFailed, match=r"write `run.wait\(\).facts`"):
        kernel.run("run.facts")


@needs_pss
def test_the_live_curve_and_the_reports_count_memory_alike():
    run = tk.watch(source("sentence_vectors"), prove=False)
    final = curve(run.wait())
    (live,) = run.session.history.exhibits()
    assert max(live.lines[-1].y) == pytest.approx(max(final.y), rel=0.25)
    assert [mark.label for mark in live.marks][:1] == ["end of epoch 1"]
