"""However a rank ends, the kernel gets a finding and carries on."""

import pytest


def test_a_traceback_shows_the_cells_lines_once_for_identical_ranks(kernel):
    kernel.run("""
def inner():
    raise ValueError(f"bad shard {dist.get_rank()}")  # the guilty line
def outer():
    inner()

run = tk.launch(outer, ranks=2)
(finding,) = run.wait().findings
assert (run.state, finding.id, finding.facts["ranks"]) == ("failed", "user-error", [0, 1])
(location,) = finding.locations
assert location.file.startswith("Cell In[") and location.line == 2 and "the guilty line" in location.code
traceback = finding.exhibits[0].text
assert "    inner()" in traceback and "runner" not in traceback, traceback
""")


def test_the_first_failure_is_not_buried_under_connection_errors(kernel):
    kernel.run("""
def job():
    if dist.get_rank() == 2:
        raise KeyError("label")
    dist.all_reduce(torch.ones(1))
(finding,) = tk.launch(job, ranks=3, device="cpu").wait().findings
assert (finding.headline, finding.facts["rank"]) == ("KeyError: 'label'", 2)
""")


def test_a_known_failure_gets_its_own_finding(kernel):
    kernel.run("""
from torch.utils.checkpoint import checkpoint
report = tk.launch(lambda: checkpoint(torch.sin, torch.ones(1), use_reentrant=True, gain=2)).wait()
assert report.findings[0].id == "checkpoint-kwarg" and "gain=2" in report.findings[0].locations[0].code, report
""")


def test_a_collective_that_a_finished_rank_skipped(kernel):
    kernel.run("""
report = tk.launch(lambda: dist.get_rank() or dist.all_reduce(torch.ones(1)), ranks=2, device="cpu").wait()
assert report.findings[0].id == "ddp-rank-mismatch" and report.results[1] == 1, report
""")


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("os._exit(7)", "status 7"),
        ("os._exit(0)", "status 0"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("sys.exit(3)", "SystemExit: 3"),
    ],
)
def test_a_rank_that_dies(kernel, ending, words):
    kernel.run(f"""
import ctypes
def job():
    if dist.get_rank() == 1:
        {ending}
    dist.barrier()
run = tk.launch(job, ranks=2, device="cpu")
finding = run.wait().findings[0]
assert (run.state, finding.facts["rank"]) == ("failed", 1) and {words!r} in finding.headline, run
assert {words!r} != "SIGSEGV" or finding.locations[0].code == {ending!r}
""")


def test_a_hang_times_out_and_says_where_each_rank_was(kernel):
    kernel.run("""
def job():
    if dist.get_rank() == 0:
        dist.barrier()
    sum(range(10**15))  # holds the GIL

tk.launch(print).wait()
report = tk.launch(job, ranks=2, timeout=3, device="cpu").wait()
assert (report.verdict, report.findings[0].id) == ("inconclusive", "timeout")
assert [place.code[:8] for place in report.findings[0].locations] == ["dist.bar", "sum(rang"], report
""")


def test_a_flood_of_native_stderr_keeps_its_end(kernel):
    kernel.run("""
def job():
    for _ in range(320):
        os.write(2, b"\\xff" + b"x" * 65535)
    os.write(2, b"the last words")
    return "done"
report = tk.launch(job).wait()
output = report.exhibits[-1]
assert report.results == ["done"] and output.text.endswith("the last words")
assert len(output.text) < 40_000 and "of 20.0 MiB" in output.title
""")


def test_two_runs_at_once_do_not_meet(kernel):
    kernel.run("""
def job(mine, theirs):
    open(f"arrived-{mine}", "w").close()
    until(lambda: os.path.exists(f"arrived-{theirs}"))
    total = torch.tensor(mine)
    dist.all_reduce(total)
    return total.item()
first, second = tk.launch(job, 1, 10, ranks=2, device="cpu"), tk.launch(job, 10, 1, ranks=2, device="cpu")
assert (first.wait().results, second.wait().results) == ([2, 2], [20, 20])
""")


def test_the_memory_limit_stops_a_runaway_and_keeps_the_curve(kernel):
    kernel.run("""
def job():
    kept = []
    while len(kept) < 500:
        kept.append(torch.ones(2**20))
        time.sleep(0.01)
report = tk.launch(job, memory_limit="400MiB").wait()
assert (report.verdict, report.findings[0].id) == ("faulty", "memory-limit"), report
curve = report.exhibits[0].lines[0].y
assert len(curve) > 2 and curve[0] < 400 * 2**20 < curve[-1] < 1000 * 2**20, curve
assert 0 < tk.launch(print).wait().facts["memory_limit_bytes"] < psutil.virtual_memory().total
""")


def test_a_killed_supervisor_or_server_does_not_hang_the_kernel(kernel):
    kernel.run("""
run = tk.launch(time.sleep, 1000)
until(lambda: run.session.shown and run.session.shown.ranks[0].state == "running")
rank = psutil.Process(run.session.shown.ranks[0].pid)
supervisor, server = rank.parents()[:2]
supervisor.kill(); server.kill()
assert run.wait().findings[0].id == "internal-error"
until(lambda: not rank.is_running() or rank.status() == "zombie")
until(lambda: not server.is_running() or (server.status() == "zombie" and server.num_threads() == 1))
""")
