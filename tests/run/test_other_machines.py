"""GPU servers on the mock driver, and what can be simulated of Windows. None of it is a run on such a machine."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

import trainkit as tk
from tests.gradients.saved import replay
from tests.gradients.scripts import PLAIN
from tools.kernel import eventually, is_alive
from trainkit.inject.exits import Position, Waiting
from trainkit.inject.frames import Frame
from trainkit.run import host_meter as tree
from trainkit.run import interpreter, server
from trainkit.run.commands import split_words
from trainkit.units import MiB

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs the warm server")

HEAD = """
import json, os, sys, torch, torch.distributed as dist, trainkit as tk
def total():
    dist.all_reduce(count := torch.ones(1))
    return str(tk.device()), count.item()
def show(run):
    print(json.dumps(run.wait().to_dict()))
"""
# Stands in for NCCL, which does not start on the mock driver. It is imported before the group is joined.
WORKING_NCCL = """
import torch.distributed as dist
real = dist.all_reduce
dist.all_reduce = lambda tensor: None if tensor.is_cuda else real(tensor)
"""
LONG_LOOP = """
import time, torch
optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)], lr=0)
for step in range(4000):
    print(step)
    weight.sum().backward()
    optimizer.step()
    time.sleep(0.03)
"""
FILLS_THE_FOLDER = """
import os, torch
weight, steps_after = torch.ones(1, requires_grad=True), 0
while steps_after < 100:
    weight.sum().backward()
    steps_after += os.path.exists(os.environ["TRAINKIT_JOB"] + "/full")
"""


def launched(mock_cuda, body, *arguments, **options):
    return json.loads(mock_cuda("-c", HEAD + body, *arguments, **options).stdout.splitlines()[-1])


@pytest.mark.mock_cuda
def test_nccl_that_fails_to_start_gives_way_to_gloo(mock_cuda):
    report = launched(mock_cuda, "show(tk.launch(total, ranks=2))", devices=2)
    assert (report["facts"]["backend"], report["results"]) == ("gloo", [["cuda:0", 2], ["cuda:1", 2]])
    assert "NCCL failed to start" in report["exhibits"][0]["text"]


@pytest.mark.mock_cuda
def test_beside_nccl_the_group_takes_cpu_tensors(mock_cuda):
    body = WORKING_NCCL + (
        "from trainkit.run import devices\n"
        "placement = devices.join(dist.HashStore(), 0, 1, 0, 1, 'auto')\n"
        "print(json.dumps([placement.backend, total(), torch.cuda.max_memory_reserved()]))"
    )
    assert launched(mock_cuda, body) == ["nccl", ["cuda:0", 1], 0]


@pytest.mark.mock_cuda
@pytest.mark.parametrize(("left", "devices", "device"), [(100, 1, "cpu"), (400, 1, "cpu"), (100, 2, "cuda:1")])
def test_a_busy_card_is_passed_over(mock_cuda, left, devices, device):
    fill = f"torch.empty(torch.cuda.mem_get_info()[0] - ({left} << 20), dtype=torch.uint8, device='cuda')"
    report = launched(mock_cuda, f"held = {fill}\nshow(tk.launch(total))", capacity="2GiB", devices=devices)
    assert (report["verdict"], report["results"]) == ("healthy", [[device, 1]])
    assert device != "cpu" or report["environment"]["fell back to"].startswith("the CPU, since GPU 0")


@pytest.mark.mock_cuda
def test_under_torchrun_the_card_goes_by_local_rank(mock_cuda):
    report = launched(mock_cuda, "show(tk.launch(total))", devices=2, env={"LOCAL_RANK": "1"})
    assert report["results"] == [["cuda:1", 1]]


@pytest.mark.mock_cuda
def test_ranks_are_spawned_once_a_library_has_started_the_driver(mock_cuda, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "eager.py").write_text("import torch\ntorch._C._cuda_getDeviceCount()  # is_available(), under MIG")
    source = "import eager, torch\ndef make_loader(): return range(20)\ndef step(_): torch.empty(1, device='cuda')"
    body = f"sys.path.append({str(library)!r})\nshow(tk.watch(tk.Source({source!r}), epochs=2))"
    assert launched(mock_cuda, body)["verdict"] == "healthy"


@pytest.mark.mock_cuda
def test_torch_is_asked_where_nvml_is_refused(mock_cuda):
    body = """
import pynvml
def refuse():
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
pynvml.nvmlInit = refuse
from trainkit.run import gpu_meter as cuda
print(json.dumps([cuda.nvml_cards(), [[card.name, card.used_bytes] for card in cuda.cards()]]))
"""
    assert launched(mock_cuda, body) == [[], [["Mock GPU", None]]]


@pytest.mark.mock_cuda
def test_a_rank_synchronises_before_it_leaves(mock_cuda, tmp_path):
    body = "def work(path): torch.cuda.synchronize = lambda: open(path, 'w')\nshow(tk.launch(work, sys.argv[1]))"
    assert launched(mock_cuda, body, tmp_path / "synchronised")["verdict"] == "healthy"
    assert (tmp_path / "synchronised").exists()


def test_an_older_process_with_a_reused_parent_id_is_no_descendant(monkeypatch):
    sleep = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(sleep, stdin=subprocess.PIPE) as unrelated:
        time.sleep(0.1)
        with subprocess.Popen(sleep, stdin=subprocess.PIPE) as rank:
            parents = psutil._ppid_map() | {unrelated.pid: rank.pid}
            monkeypatch.setattr(tree, "_KERNEL_LISTS_CHILDREN", False)
            monkeypatch.setattr(psutil, "_ppid_map", lambda: parents)
            monkeypatch.setattr(psutil.Process, "ppid", lambda self: parents[self.pid])
            found = dict(tree.walk([os.getpid()]))
    assert rank.pid in found and unrelated.pid not in found


def test_on_windows_the_real_interpreter_starts_in_a_group_of_its_own(monkeypatch):
    windows = SimpleNamespace(platform="win32", executable="venv.exe", _base_executable="real.exe", path=[])
    monkeypatch.setattr(interpreter, "sys", windows)
    monkeypatch.setattr(interpreter.subprocess, "Popen", lambda words, **options: (words[0], options))
    program, options = interpreter.start("supervisor", env={})
    assert (program, options["env"], options["creationflags"]) == ("real.exe", {"__PYVENV_LAUNCHER__": "venv.exe"}, 512)


def test_on_windows_a_path_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr("trainkit.run.commands.sys", SimpleNamespace(platform="win32"))
    assert split_words(r'python C:\work\train.py "D:\my data"') == ["python", r"C:\work\train.py", r"D:\my data"]


def test_code_for_a_mac_meets_its_model_on_the_cpu():
    def step(model, batch):
        return model.to("mps")(batch.to("mps") + torch.ones(4, device=torch.device("mps"))).sum()

    report = tk.check(lambda: torch.nn.Linear(4, 4), lambda: torch.randn(2, 4), step, device="cpu").wait()
    assert report.verdict == "healthy", report


def test_under_nccl_a_rank_that_hangs_in_item_is_a_rank_mismatch():
    def hang(trial):
        for log, code, doing in zip(
            trial.logs, ("loss.item()", "dist.barrier()"), ("", "is in `barrier`"), strict=True
        ):
            log.done, log.steps = False, log.steps[:3]
            log.waiting = Waiting([Frame("train.py", len(code), "train", code, True)], doing, False, Position(3))
        trial.stalled = not trial.plan.is_reference

    cause = replay("as it is", hang, fixes=False).findings[0]
    assert (cause.id, cause.locations[0].code) == ("ddp-rank-mismatch", "loss.item()")
    assert cause.headline.endswith("rank 0 waits for a result from the GPU, while rank 1 is in `barrier`")


@linux_only
def test_a_large_result_costs_about_its_size():
    script = """
import resource, numpy, torch, trainkit as tk
tk.launch(lambda: torch.ones(1)).wait()
before = resource.getrusage(0).ru_maxrss
(tensor, array), = tk.launch(lambda: (torch.arange(25 << 20)[2:], numpy.ones(25 << 20))).wait().results
assert tensor[0] == 2 and tensor[-1] == (25 << 20) - 1 and array[-1] == 1
tensor[0] = array[0] = 0
print((resource.getrusage(0).ru_maxrss - before) << 10)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 440 * MiB


def with_a_child(folder):
    def work():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (folder / "ids").write_text(f"{os.getppid()} {child.pid}")
        child.wait()

    run = tk.launch(work)
    eventually(lambda: (folder / "ids").exists() and (folder / "ids").read_text(), 100)
    return run, *(psutil.Process(int(pid)) for pid in (folder / "ids").read_text().split())


@linux_only
def test_a_killed_supervisor_leaves_no_child_of_a_rank(tmp_path):
    run, supervisor, child = with_a_child(tmp_path)
    eventually(lambda: run.session.shown.ranks[0].pid)
    supervisor.kill()
    assert run.wait().verdict == "inconclusive" and not is_alive(child)


@linux_only
def test_a_stopped_supervisor_still_stops_its_run(tmp_path):
    run, supervisor, child = with_a_child(tmp_path)
    supervisor.suspend()
    eventually(lambda: supervisor.status() == psutil.STATUS_STOPPED)
    run.stop()
    assert run.state == "stopped" and not is_alive(child)


@linux_only
@pytest.mark.parametrize("name", ["SIGSTOP", "SIGKILL"])
def test_a_launch_outlives_a_server_that_was_stopped_or_has_just_been_killed(name):
    assert tk.launch(int).wait().results == [0]
    server._servers[os.getpid()].process.send_signal(getattr(signal, name))
    time.sleep(0.1 if name == "SIGSTOP" else 0)
    assert tk.launch(int).wait(200).results == [0]


@linux_only
def test_a_jobs_own_sigusr2_handler_is_left_alone(tmp_path):
    def work():
        signal.signal(signal.SIGUSR2, lambda *_: (tmp_path / "fired").touch())
        tk.progress(1)
        time.sleep(600)

    run = tk.launch(work)
    eventually(lambda: run.session.shown and run.session.shown.ranks[0].step, 100)
    run.stop()
    assert run.session.shown.ranks[0].stack[-1].code == "time.sleep(600)" and not (tmp_path / "fired").exists()


@linux_only
def test_too_few_descriptors_are_named():
    script = (
        "import resource, trainkit as tk\nresource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))\n"
        "report = tk.launch(int, ranks=60).wait()\nprint(report.verdict, report.findings[0].id)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "inconclusive fd-exhausted\n"


def test_a_full_temporary_folder_is_named():
    def drive(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    report = tk.Run(drive, verb="watch", warm=False).wait()
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "machine-limit")
    assert "TMPDIR" in report.findings[0].headline


@pytest.fixture
def with_little_room():
    """Runs the command with a TMPDIR of 16 KiB. Its path is short, since a long one is passed over for /tmp."""
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16k none "$TMPDIR" && exec "$@"', "sh"]
    with tempfile.TemporaryDirectory(dir="/tmp") as small:
        env = os.environ | {"TMPDIR": small}
        if not shutil.which("unshare") or subprocess.run([*mounted, "true"], env=env).returncode:
            pytest.skip("needs a mount namespace")
        command = [*mounted, sys.executable, "-m", "trainkit"]
        yield lambda *words: json.loads(subprocess.run([*command, *words], env=env, stdout=subprocess.PIPE).stdout)


@linux_only
@pytest.mark.parametrize(("verb", "text"), [("check", PLAIN), ("watch", LONG_LOOP)], ids=["check", "watch"])
def test_a_temporary_folder_that_fills_midway_is_named(with_little_room, tmp_path, verb, text):
    (tmp_path / "train.py").write_text(text)
    report = with_little_room(verb, "--json", tmp_path / "train.py")
    assert (report["verdict"], [finding["id"] for finding in report["findings"]]) == ("inconclusive", ["machine-limit"])


@linux_only
def test_a_real_job_outlives_a_full_temporary_folder_and_is_not_called_healthy(with_little_room, tmp_path):
    (tmp_path / "train.py").write_text(FILLS_THE_FOLDER)
    report = with_little_room("watch", "--json", "--", sys.executable, tmp_path / "train.py")
    assert (report["verdict"], report["findings"], report["facts"]["exit_code"]) == ("inconclusive", [], 0)
    assert "`TMPDIR`" in json.dumps(report["exhibits"])


@linux_only
def test_standard_output_on_a_full_disk_is_named():
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "trainkit", "watch", "--", sys.executable, "-c", "exit(7)"]
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 7 and "No space left" in done.stderr and "Traceback" not in done.stderr


@linux_only
@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_a_refused_thread_is_named_whichever_it_is(allowed, tmp_path):
    # Root is exempt from `ulimit -u`, so the threads of trainkit are counted here.
    script = f"""
import os, sys, threading
from trainkit.cli import main
start = threading.Thread.start
def counted(thread):
    if len(os.listdir()) >= {allowed}:
        threading.stack_size(1 << 47)
    open(f"{{os.getpid()}}-{{id(thread)}}", "w").close()
    start(thread)
threading.Thread.start = counted
main(["check", "--json", "--", sys.executable, "-c", "pass"])
"""
    report = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert (report["verdict"], report["findings"][0]["id"]) == ("inconclusive", "machine-limit")
