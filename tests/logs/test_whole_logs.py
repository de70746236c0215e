"""Logs with several runs, several failures or unusual frames in them."""

import pytest

import trainkit as tk
from tests.logs.messages import SHAPES, TORCH, ids, new_oom, torchrun_summary, traceback

OOM = new_oom(1, 24, 23, 0.1, 0.1)
PEERS = "using torch.distributed\n"
TIMED_OUT = "RuntimeError: Timed out waiting 1800000ms for recv operation to complete"
TIME_LIMIT = "slurmstepd: error: *** JOB 81 ON n1 CANCELLED AT 2025-03-11T09:14:52 DUE TO TIME LIMIT ***\n"
SYNTAX = (
    '  File "/srv/reef/fit.py", line 72\n    with open(, "w") as f:\n              ^\nSyntaxError: invalid syntax\n'
)
NCCL = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, {}, NCCL version 2.18\n{}\nLast error:\n{}"
)


def fatal(message):
    return traceback(message).replace("in main", "in <module>")


def steps(count):
    return "".join(f"epoch 1 step {step} loss 0.41\n" for step in range(count))


def test_ranks_without_a_launcher_fail_again_in_a_later_run():
    report = tk.explain(PEERS + fatal(OOM) * 2 + steps(30) + fatal(SHAPES) * 2)
    assert (report.facts["first_exception"], report.facts["earlier_failures"]) == (SHAPES, ["cuda-oom-capacity"])


def test_a_peer_that_works_on_until_it_times_out_is_no_later_run():
    report = tk.explain(PEERS + fatal(OOM) + steps(30) + fatal(TIMED_OUT))
    assert ids(report) == ["cuda-oom-capacity", "ddp-rank-mismatch"] and "earlier_failures" not in report.facts


def test_a_script_that_does_not_compile_is_another_run():
    facts = tk.explain(PEERS + fatal(OOM) + SYNTAX).facts
    assert (facts["first_exception"], facts["line"]) == ("SyntaxError: invalid syntax", 72)
    assert facts["earlier_failures"] == ["cuda-oom-capacity"]


def test_long_training_after_a_death_is_not_reported_as_that_death():
    report = tk.explain(fatal(OOM) + steps(400))
    assert report.verdict == "inconclusive" and "an earlier run's" in report.summary


def test_a_caught_shortage_of_memory_does_not_explain_a_later_exception():
    report = tk.explain(traceback(OOM) + steps(3) + fatal(SHAPES))
    assert (ids(report), report.facts["first_exception"]) == ([], SHAPES)


def test_a_time_limit_is_blamed_on_an_exception_but_not_on_a_shells_complaint():
    assert ids(tk.explain("CommandNotFoundError: run 'conda init'.\n" + TIME_LIMIT)) == ["stopped-from-outside"]
    assert tk.explain(fatal(SHAPES) + TIME_LIMIT).facts["first_exception"] == SHAPES


def test_nccls_last_error_is_shown():
    lost = NCCL.format("remote process exited", "ncclRemoteError: A call failed.", "Connection closed by peer n7<4411>")
    report = tk.explain(traceback(lost, rank=3))
    assert not report.findings and "peer n7<4411>" in report.facts["first_exception"]
    failed = NCCL.format("unhandled system error", "ncclSystemError: System call failed.", "Could not open XML file")
    assert tk.explain(traceback(failed, rank=3)).findings[0].headline == "NCCL failed: Could not open XML file"


RICH = f"""\
╭──────────── Traceback (most recent call last) ────────────╮
│ /srv/reef/fit.py:12 in <module>                           │
│ ❱ 12 main()                                               │
│ /srv/reef/net.py:40 in forward                            │
│   39 │   y = self.w                                       │
│ ❱ 40 │   return x @ y                                     │
│ {TORCH}/nn/mod │
│ ules/linear.py:114 in forward                             │
│ ❱ 114 │   return F.linear(input)                          │
╰───────────────────────────────────────────────────────────╯
"""
COLAB = f"""\
RuntimeError                              Traceback (most recent call last)
<ipython-input-12-ab34> in <cell line: 4>()
----> 4 train()

/srv/reef/net.py in forward(self, x)
     39     y = self.w
---> 40     return x @ y

{TORCH}/nn/functional.py in linear(input)
-> 1847     return torch._C._nn.linear(input)

"""


@pytest.mark.parametrize("frames", [RICH, COLAB], ids=["rich", "colab"])
def test_the_users_line_is_found_in_a_drawn_traceback(frames):
    report = tk.explain(frames + SHAPES)
    assert (report.facts["file"], report.facts["line"]) == ("/srv/reef/net.py", 40)
    assert "line 40\n        return x @ y\n" in repr(report)


@pytest.mark.parametrize(
    ("id", "message", "frame"),
    [
        ("dtype-mismatch", "RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'", ""),
        ("dtype-mismatch", "ValueError: Must flatten tensors with uniform dtype but got torch.bfloat16", ""),
        ("device-mismatch", "RuntimeError: Expected a 'cuda' device type for generator but found 'cpu'", ""),
        ("file-error", "EOFError: Ran out of input", "serialization.py"),
        ("file-error", "FileNotFoundError: [WinError 3] The system cannot find the path specified: 'data'", ""),
        ("process-group-setup", "RuntimeError: Socket Timeout", "distributed/init_process_group.py"),
        (None, "RuntimeError: Socket Timeout", "distributed/barrier.py"),
        ("machine-limit", "BlockingIOError: [Errno 11] Resource temporarily unavailable", "popen_fork.py"),
        (None, "BlockingIOError: [Errno 11] Unable to open file (unable to lock file)", "h5.py"),
        ("host-alloc-failed", "MemoryError: std::bad_alloc", ""),
        ("cuda-oom-capacity", NCCL.format("unhandled cuda error", "", "Failed to CUDA calloc 1048576 bytes"), ""),
        ("nccl-setup", NCCL.format("unhandled system error", "", "Call to ibv_reg_mr failed"), ""),
    ],
)
def test_an_everyday_failure_is_told_by_its_words_and_its_frame(id, message, frame):
    assert ids(tk.explain(traceback(message, (f"{TORCH}/{frame}", "f", "g()"))))[:1] == ([id] if id else [])


def test_workers_that_die_of_ctrl_c_did_not_crash():
    interrupted = "Exception ignored in: <function __del__>\n" + traceback("KeyboardInterrupt: ")
    died = fatal("RuntimeError: DataLoader worker (pid(s) 41, 42) exited unexpectedly")
    assert ids(tk.explain(interrupted + died)) == ["stopped-from-outside"]


def test_the_cells_exception_is_found_behind_the_notebook_runners():
    runner = fatal("nbclient.exceptions.CellExecutionError: An error occurred while executing the following cell:\n")
    facts = tk.explain(runner + COLAB + SHAPES).facts
    assert (facts["first_exception"], facts["line"]) == (SHAPES, 40)


def test_an_exception_that_a_handler_printed_is_not_said_to_have_ended_the_job():
    assert "may have gone on" in tk.explain(traceback(SHAPES) + steps(5)).summary
    assert "came first" in tk.explain(traceback(SHAPES)).summary  # a paste that lost its first frames
    for text in (fatal(SHAPES), "Error executing job with overrides: []\n" + traceback(SHAPES), COLAB + SHAPES):
        assert "came first" in tk.explain(text + "\n" + steps(5)).summary


def test_deepspeeds_ranks_are_not_taken_for_runs():
    assert "earlier_failures" not in tk.explain("[launch.py:164:main] dist_world_size=2\n" + fatal(SHAPES) * 2).facts


def test_a_cancelled_step_ends_the_last_run_unless_a_task_failed_first():
    cancelled = "slurmstepd: error: *** STEP 82.0 ON n1 CANCELLED AT 2025-03-11T09:14:52 ***\n"
    assert ids(tk.explain(fatal(OOM) + steps(400) + cancelled)) == ["stopped-from-outside"]
    assert ids(tk.explain("srun: error: n1: task 3: Exited with exit code 1\n" + cancelled)) == []


def test_the_summary_says_when_the_output_starts_again():
    opening = "Loading the training data\n"
    assert "from line 6: a later run" in tk.explain(opening + fatal(OOM) + opening + steps(5)).summary


def test_a_traceback_without_its_end_is_said_to_be_cut_off():
    assert "cut off" in tk.explain(traceback("")).summary


@pytest.mark.parametrize(
    "later",
    [PEERS + steps(400), " 41%|██  | 41/100 [00:31<00:44,  1.32it/s]\n" * 40, "x" * 300_000 + "\n" + steps(30_000)],
    ids=["ranks", "progress bars", "in stretches that are skipped"],
)
def test_any_long_training_after_a_death_is_noticed(later):
    assert tk.explain(fatal(OOM) + later + "Recall 0.4\n" * 30_000).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("summary", "ending", "id"),
    [("", "Killed\n", "host-oom-kill"), (torchrun_summary((0, 1)), fatal(TIMED_OUT), "ddp-rank-mismatch")],
    ids=["a kill", "a timeout after the launcher had ended"],
)
def test_a_later_run_of_several_ranks_has_its_own_failure(summary, ending, id):
    report = tk.explain(PEERS + fatal(OOM) + summary + steps(400) + ending)
    assert (ids(report), report.facts["earlier_failures"]) == ([id], ["cuda-oom-capacity"])
