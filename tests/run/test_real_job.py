"""A command under `watch --` behaves as it does under `time`."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import trainkit as tk
from tools.kernel import eventually, is_alive
from trainkit.run import real_job as job_output
from trainkit.run.real_job import JobOutput
from trainkit.run.records import RankRecord

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, a terminal and /proc")

WATCH = [sys.executable, "-m", "trainkit", "watch"]
# Python would not wake from one long sleep for a signal that came just before it.
SLEEPS = "\nwhile True: time.sleep(0.05)"
# It writes down each signal, and leaves when its input ends. SIGUSR2 marks the end of what a test sends.
COUNTS_SIGNALS = """
import os, select, signal, sys, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: os.write(1, signal.Signals(number).name.encode() + b"\\n"))
print(os.getpid(), os.environ["TRAINKIT_JOB"], flush=True)
while not select.select([0], [], [], 0.05)[0]:
    pass
print("printed to the end", flush=True)
"""


def default_signals():
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):  # whoever runs the tests may ignore them
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def watching(script):
    """trainkit in a process group of its own, the job's process, and trainkit's folder."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*WATCH, "--", sys.executable, "-c", script], preexec_fn=default_signals, **options) as ours:
        try:
            pid, folder = ours.stdout.readline().split()
            yield ours, psutil.Process(int(pid)), Path(folder)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(ours.pid, signal.SIGKILL)


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("exit 0", 0), ("kill -TERM $$", 143)])
def test_the_exit_status_is_the_jobs(script, status):
    done = subprocess.run([*WATCH, "--json", "--", "sh", "-c", f"echo noise; {script}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr, json.loads(done.stdout)["verb"]) == (status, "noise\n", "watch")


@pytest.mark.parametrize(("limit", "status"), [("--seconds=0.1", 3), ("--memory-limit=40MiB", 1)])
def test_the_exit_status_is_the_verdicts_if_trainkit_ended_the_job(limit, status):
    job = "import time; held = b'x' * (80 << 20)" + SLEEPS
    assert subprocess.run([*WATCH, limit, "--", sys.executable, "-c", job], capture_output=True).returncode == status


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_job_that_dies_of_a_signal_gets_a_report_and_is_not_blamed(number, status):
    with watching("import os, time; print(os.getpid(), '.', flush=True)" + SLEEPS) as (ours, _, _):
        ours.send_signal(number)
        assert ours.stdout.read().startswith("INCONCLUSIVE") and ours.wait() == status


def to_everyone(pid, number):
    for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
        process.send_signal(number)


@pytest.mark.parametrize("send", [os.kill, os.killpg, to_everyone])
def test_each_signal_reaches_the_job_once(send):
    names = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1"]
    with watching(COUNTS_SIGNALS) as (ours, _, folder):
        for name in names:
            send(ours.pid, getattr(signal, name))
        received = [ours.stdout.readline().strip() for _ in names]
        ours.send_signal(signal.SIGUSR2)
        assert sorted(received) == names and ours.stdout.readline() == "SIGUSR2\n"
        assert folder.exists()
        assert ours.communicate()[0].startswith("printed to the end") and ours.returncode == 0
    assert not folder.exists()


def test_the_job_survives_kill_9_of_trainkit_and_nothing_of_trainkits_stays():
    with watching(COUNTS_SIGNALS) as (ours, job, folder):
        helpers = set(psutil.Process(ours.pid).children()) - {job}
        ours.kill()
        eventually(lambda: not folder.exists() and not any(map(is_alive, helpers)))
        assert ours.communicate()[0] == "printed to the end\n"


def test_the_folder_is_removed_after_kill_9_of_the_whole_group():
    with watching(COUNTS_SIGNALS) as (ours, _, folder):
        os.killpg(ours.pid, signal.SIGKILL)
        eventually(lambda: not folder.exists())


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_the_job_inherits_what_it_would_alone_and_two_variables(locale):
    show = "grep -E 'Sig(Ign|Blk)|Umask|NS(pgid|sid)' /proc/self/status; ls /proc/self/fd; cat $1; env | sort"

    def seen(prefix):
        line = f"trap '' HUP; {shlex.join(prefix)} sh -c {shlex.quote(show)} sh <(echo substituted) 7</dev/null"
        env = {"PATH": os.environ["PATH"], "LANG": locale, "PYTHONPATH": str(Path(tk.__file__).parent.parent)}
        done = subprocess.run(["bash", "-c", f"{line}; true"], env=env, capture_output=True, text=True)
        return {line for line in (done.stderr or done.stdout).splitlines() if not line.startswith("_=")}

    alone, watched = seen([]), seen([*WATCH, "--json", "--"])
    assert {"substituted", "7", "63"} <= alone
    assert {line.partition("=")[0] for line in alone ^ watched} == {"PYTHONPATH", "TRAINKIT_JOB"}


def test_what_a_job_leaves_running_is_not_waited_for_and_works_without_the_folder(tmp_path):
    later = f"while [ -d $TRAINKIT_JOB ]; do sleep 0.05; done; {sys.executable} -c 'print(1)' > out 2>&1; mv out done"
    subprocess.run([*WATCH, "--", "sh", "-c", f"({later}) &"], cwd=tmp_path, stdout=subprocess.DEVNULL, check=True)
    eventually((tmp_path / "done").exists)
    assert (tmp_path / "done").read_text() == "1\n"


def test_a_script_with_no_first_line_runs_as_in_a_shell(tmp_path):
    (tmp_path / "run").write_text("exit $1")
    (tmp_path / "run").chmod(0o755)
    assert tk.watch(command=[tmp_path / "run", "5"]).wait().facts["exit_code"] == 5


def test_a_shell_that_replaces_pythonpath_runs_as_typed_and_is_watched_from_outside(capfd):
    report = tk.watch(command=["sh", "-c", "PYTHONPATH=src printenv PYTHONPATH"]).wait()
    assert capfd.readouterr().out == "src\n" and "only be watched from outside" in repr(report)


def test_output_to_a_file_gives_the_cause(tmp_path):
    with open(tmp_path / "log", "w") as log:
        job = ["sh", "-c", "echo 'failed (exitcode: -11) local_rank: 1 (pid: 7)' >&2; exit 1"]
        done = subprocess.run([*WATCH, "--json", "--", *job], stdout=subprocess.PIPE, stderr=log)
    assert "crashed in native code" in json.loads(done.stdout)["findings"][0]["headline"]


def test_the_report_says_that_output_to_a_pipe_was_not_read():
    done = subprocess.run([*WATCH, "--", "sh", "-c", "echo no data >&2; exit 2"], capture_output=True, text=True)
    assert "status 2" in done.stdout and "could not read the job's error messages" in " ".join(done.stdout.split())


@pytest.fixture
def terminal(tmp_path):
    """An interactive shell on a real terminal, in which `watch` is `trainkit watch --`."""
    pexpect = pytest.importorskip("pexpect")
    env = os.environ | {"PS1": "ready> ", "TERM": "dumb", "HISTFILE": os.devnull}
    options = {"encoding": "utf-8", "echo": False, "timeout": 120, "preexec_fn": default_signals}
    with pexpect.spawn("bash", ["--norc", "--noediting"], cwd=tmp_path, env=env, **options) as shell:
        shell.sendline(f'watch() {{ {shlex.join(WATCH)} -- {sys.executable} "$@"; }}')
        yield shell


def test_ctrl_z_stops_the_job_and_it_can_still_read_the_terminal_after_fg(terminal, tmp_path):
    script = "import os; print('pid', os.getpid(), os.isatty(1)); exit(int(open('/dev/tty').readline()))"
    terminal.sendline(shlex.join([*WATCH, "--", sys.executable, "-c", script]))
    terminal.expect(r"pid (\d+) True")
    job = psutil.Process(int(terminal.match[1]))
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    eventually(lambda: job.status() == psutil.STATUS_STOPPED)
    terminal.sendline("fg; echo status $?")
    eventually(lambda: job.status() != psutil.STATUS_STOPPED)
    terminal.sendline("7")
    terminal.expect(r"status (\d+)")
    assert terminal.match[1] == "7"


def test_ctrl_c_at_a_pdb_prompt_ends_nothing_and_a_later_error_is_reported(terminal, tmp_path):
    (tmp_path / "train.py").write_text("import os\nprint('pid', os.getpid())\nbreakpoint()\n{}['lr']\n")
    terminal.sendline("watch train.py; echo status $?")
    terminal.expect(r"pid (\d+)\s")
    job = psutil.Process(int(terminal.match[1]))
    for _ in range(5):
        terminal.expect_exact("(Pdb)")
        eventually(lambda: job.status() == psutil.STATUS_SLEEPING)
        terminal.sendintr()
        terminal.expect("--KeyboardInterrupt--")
    terminal.sendline("continue")
    terminal.expect(r"status (\d+)")
    assert terminal.match[1] == "1" and "FAULTY" in terminal.before and "--KeyboardInterrupt--" not in terminal.before


@contextmanager
def at_its_time_limit(folder, script, *arguments):
    """The limit is reached once the job has made the file `ready`."""
    (folder / "job.py").write_text(script)
    run = tk.watch(command=["sh", "-c", f"cd {folder}; {sys.executable} job.py {shlex.join(arguments)}; true"])
    eventually((folder / "ready").exists, 100)
    record = run.session.real_job.record
    record.job = replace(record.job, timeout=0.001)
    yield run
    assert "then ended" in run.wait().summary


def test_at_the_time_limit_a_job_under_a_shell_gets_the_signal_that_it_handles(tmp_path):
    script = "import time\ntry:\n open('ready', 'w')\n while True: time.sleep(0.05)\nfinally:\n open('saved', 'w')"
    with at_its_time_limit(tmp_path, "import signal; signal.signal(2, signal.default_int_handler)\n" + script):
        pass
    assert (tmp_path / "saved").exists()


def test_the_time_limit_waits_for_an_open_checkpoint_and_then_for_the_jobs_handler(tmp_path):
    script = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), open("handled", "w"), sys.exit()))
with open("last.pt", "w") as file:
    open("ready", "w")
    while not os.path.exists("go on"):
        time.sleep(0.01)
    time.sleep(0.3)
    file.write("whole")
while True:
    time.sleep(0.05)
"""
    with at_its_time_limit(tmp_path, script) as run:
        eventually(lambda: run.session.real_job.is_ending)
        (tmp_path / "go on").touch()
    assert (tmp_path / "last.pt").read_text() == "whole" and (tmp_path / "handled").exists()


def test_in_a_notebook_output_is_shown_and_stop_is_ctrl_c_and_then_kills(monkeypatch):
    monkeypatch.setattr("trainkit.run.machine.in_kernel", lambda: True)
    run = tk.watch(command=[sys.executable, "-c", COUNTS_SIGNALS + SLEEPS])
    rank = run.session.real_job.record.ranks[0]
    eventually(lambda: "printed to the end" in rank.output, 100)
    assert os.getsid(rank.pid) == rank.pid  # out of reach of the interrupt of another cell
    run.session.stop()
    eventually(lambda: rank.output.endswith("SIGINT\n"))
    run.stop()
    assert (run.state, run.report.facts["exit_code"], run.report.findings) == ("stopped", -signal.SIGKILL, [])


@pytest.mark.quick
def test_only_the_jobs_part_of_a_shared_log_is_read(tmp_path):
    with open(tmp_path / "log", "a", buffering=1) as log:
        log.write("an earlier job\n")
        output = JobOutput.inherited(log.fileno(), log.fileno())
        log.write("this job\n")
        assert output.text() == "this job\n" and output.has_errors


@pytest.mark.quick
def test_trainkits_own_log_keeps_its_first_part_and_its_end(tmp_path, monkeypatch):
    for name, size in {"FIRST_BYTES": 5, "MOST_BYTES": 50, "KEPT_OUTPUT_BYTES": 4}.items():
        monkeypatch.setattr(job_output, name, size)
    with open(tmp_path / "log", "ab", buffering=0) as log:
        log.write(b"first" + b"." * 100 + b"last")
        JobOutput.in_own_file(tmp_path / "log").update(RankRecord(0), ())
        log.write(b" and more")
    assert (tmp_path / "log").read_text() == "first\nlast and more"
