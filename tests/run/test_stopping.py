"""Stop, Interrupt and a dead kernel leave nothing behind, and touch nothing else."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tools.kernel import BUSY, eventually, is_alive, start_kernel
from trainkit.report import Report
from trainkit.run.following import Follower
from trainkit.run.handle import Run
from trainkit.run.records import Job


def test_stop_ends_the_run_and_all_that_it_started(kernel):
    kernel.run(f"CONTEXT = 'fork'\n{BUSY}")
    kernel.run("""
import subprocess
bystander = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)"])
run = tk.launch(busy)
until(lambda: os.path.exists("busy") and run.session.shown.ranks[0].state == "running")
os.remove("busy")
family = psutil.Process(run.session.shown.ranks[0].pid).children(recursive=True)
assert run.state == "running" and len(family) == 2
try:
    run.wait(timeout=0.05)
except TimeoutError:
    assert run.state == "running"
run.stop()
assert (run.state, run.wait().verdict) == ("stopped", "inconclusive")
assert not any(process.is_running() for process in family) and bystander.poll() is None
bystander.kill(); bystander.wait()
run.stop()
""")


def test_stop_before_anything_has_started(kernel):
    kernel.run("""
run = tk.launch(time.sleep, 1000)
run.stop()
assert (run.state, run.wait().verdict) == ("stopped", "inconclusive")
""")


def test_interrupt_stops_the_run(kernel):
    kernel.run("run = tk.launch(time.sleep, 1000, ranks=2)")
    request = kernel.client.execute("run.wait()", stop_on_error=False)
    while kernel.client.get_iopub_msg(timeout=60)["msg_type"] != "display_data":
        pass  # the live view that wait() puts up
    kernel.manager.interrupt_kernel()
    reply = kernel.client.get_shell_msg(timeout=60)
    assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (request, "KeyboardInterrupt")
    kernel.run("assert run.state == 'stopped'")


def test_many_launches_leave_no_descriptors_threads_or_widgets(kernel):
    kernel.run("""
import gc, threading
from ipywidgets.widgets.widget import _instances
from trainkit.views.widgets.view import MOST_ENDED
def census():
    gc.collect()
    return psutil.Process().num_fds(), sum("trainkit" in t.name for t in threading.enumerate()), len(_instances)
def show_and_wait():
    run = tk.launch(print)
    display(run)
    run.wait()
for _ in range(MOST_ENDED):  # so many stay, for a page that was reloaded
    show_and_wait()
until(lambda: census()[1] == 0)
before = census()
for _ in range(8):
    show_and_wait()
until(lambda: all(now <= then for now, then in zip(census(), before)))
""")


@pytest.mark.parametrize(("death", "context"), [("restart", "fork"), ("kill", "spawn")])
def test_a_dead_kernel_leaves_no_process_and_no_file(tmp_path_factory, death, context):
    with start_kernel(tmp_path_factory.mktemp("k")) as kernel:
        kernel.run(f"import trainkit as tk\nCONTEXT = {context!r}\n{BUSY}\nrun = tk.launch(busy)")
        eventually((kernel.folder / "busy").exists, 120)
        family = kernel.descendants()
        mapped = {m.path for p in family for m in p.memory_maps() if m.path.startswith("/dev/shm/")}
        assert len(family) >= 5
        if death == "restart":
            kernel.manager.restart_kernel()
        else:
            # A child that the kernel forked keeps every pipe open, so no end of file announces its death.
            kernel.run("import os, time\nif not (pid := os.fork()): time.sleep(1000)")
            straggler = int(kernel.run("print(pid)"))
            os.kill(kernel.pid, signal.SIGKILL)
        try:
            eventually(lambda: not any(map(is_alive, family)))
        finally:
            if death == "kill":
                os.kill(straggler, signal.SIGKILL)
        assert list((kernel.folder / "tmp").iterdir()) == []
        assert not any(Path(path).exists() for path in mapped)


def test_a_script_that_exits_while_the_server_is_loading_leaves_nothing():
    script = """
import os, time, psutil, trainkit as tk
tk.launch(time.sleep, 1000)
while not (children := psutil.Process().children()):
    time.sleep(0.01)
print(children[0].pid, flush=True)
input()
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        server = psutil.Process(int(parent.stdout.readline()))
        parent.communicate(b"\n")
    eventually(lambda: not is_alive(server))


def sleep_for(_, seconds):
    time.sleep(seconds)
    return seconds


def test_stopping_one_job_does_not_stop_the_next():
    def drive(session):
        first = session.start(Job(fn=sleep_for, args=(1000,)))
        first.stop()
        first.stop()
        endings = [session.follow(first, Follower()).ending]
        second = session.start(Job(fn=sleep_for, args=(0.2,)))
        first.stop()
        endings.append(session.follow(second, Follower()).ending)
        return Report("test", "healthy", "", results=[*endings, second.record.ranks[0].result])

    assert Run(drive, verb="test").wait().results == ["stopped", "exited", 0.2]


def test_an_error_of_the_tool_ends_its_job():
    seen = []

    def fail(sample):
        seen.append(psutil.Process(sample.processes[0].pid))
        raise ValueError("a mistake in the tool")

    def drive(session):
        session.follow(session.start(Job(fn=sleep_for, args=(1000,)), on_sample=fail), Follower())

    assert Run(drive, verb="test").wait().findings[0].id == "internal-error" and not is_alive(seen[0])
