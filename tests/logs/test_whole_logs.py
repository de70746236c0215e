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


def test_output_that_a_buffer_may_have_held_leaves_the_failure_in_view():
    hydra = "Error executing job with overrides: []\n" + traceback(OOM)
    assert tk.explain(hydra + steps(40)).verdict == "faulty"
    report = tk.explain(hydra + steps(400))
    assert (ids(report), report.verdict) == (["cuda-oom-capacity"], "inconclusive")


def test_an_exception_that_was_caught_does_not_explain_a_signal():
    caught = traceback("ValueError: the dashboard does not answer")
    assert ids(tk.explain(caught + TIME_LIMIT)) == ["stopped-from-outside"]
    assert ids(tk.explain(caught + steps(5) + "Killed\n")) == ["host-oom-kill"]


def test_an_exception_that_was_printed_and_raised_again_ended_the_job():
    assert "The first exception" in tk.explain(traceback(SHAPES) + fatal(SHAPES)).summary


def test_an_older_ipythons_cell_is_the_users():
    facts = tk.explain("Input In [3], in <cell line: 1>()\n----> 2 y = x @ w\n\n" + SHAPES).facts
    assert (facts["file"], facts["line"]) == ("Input In [3]", 2)


def test_slurms_closing_count_of_kills_may_be_an_earlier_runs():
    count = "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=81.batch.\n"
    killed = steps(3) + "Killed\n"
    assert tk.explain(killed + fatal(SHAPES) + count).facts["first_exception"] == SHAPES
    assert tk.explain(fatal(SHAPES) + steps(400) + killed + count).findings[0].facts["confirmed"]
    assert ids(tk.explain(fatal("RuntimeError: the decoder's process has gone") + count)) == ["host-oom-kill"]


def test_old_torch_quotes_a_workers_traceback_as_the_message():
    worker = traceback("KeyError: 7", (f"{TORCH}/utils/data/dataloader.py", "_worker_loop", "samples = collate_fn("))
    assert ids(tk.explain(fatal("KeyError: " + worker))) == ["dataset-error"]


def test_a_prompt_without_a_terminal_is_the_failure_itself():
    assert "The first exception" in tk.explain(fatal("EOFError: EOF when reading a line")).summary


def test_the_optimizers_frame_picks_the_fix_where_the_message_has_no_figures():
    frame = (f"{TORCH}/optim/adamw.py", "_init_group", 'state["exp_avg"] = torch.zeros_like(')
    report = tk.explain(traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU", frame))
    assert report.findings[0].fixes[0].id == "smaller-optimizer"


def test_the_users_line_is_found_above_a_replicas_traceback():
    frame = f'  File "{TORCH}/nn/parallel/parallel_apply.py", line 85, in _worker\n    output = module(x)\n'
    caught = "RuntimeError: Caught RuntimeError in replica 0 on device 0.\nOriginal Traceback (most recent call last):"
    facts = tk.explain(fatal(caught) + frame + SHAPES).facts
    assert (facts["first_exception"], facts["file"]) == (SHAPES, "/srv/reef/fit.py")


def test_a_trackers_closing_summary_is_no_training():
    summary = "".join(f"wandb:   head{number}/loss 0.41\n" for number in range(40))
    assert tk.explain(fatal(OOM) + summary).verdict == "faulty"


def test_a_banner_that_comes_out_of_the_launchers_buffer_is_no_later_run():
    launcher = fatal("subprocess.CalledProcessError: Command '['python']' returned non-zero exit status 1.")
    banner = f"{'*' * 41}\nSetting OMP_NUM_THREADS environment variable for each process to be 1\n{'*' * 41}\n"
    log = PEERS + fatal(OOM) + launcher + banner + "Killing subprocess 41\nKilling subprocess 42\n"
    assert (ids(tk.explain(log)), tk.explain(log).verdict) == (["cuda-oom-capacity"], "faulty")


def test_the_import_that_failed_in_a_ray_worker_is_shown():
    actor = traceback("RuntimeError: The actor with name Trainer failed to import on the worker. This may be because")
    missing = "ModuleNotFoundError: No module named 'flash_attn'"
    assert tk.explain(f"{actor}\n{traceback(missing)}").facts["first_exception"] == missing


def test_what_mp_spawn_reports_leads_over_threads_that_died_as_the_rank_ended():
    start = "Traceback (most recent call last):\n"
    thread = f'Exception in thread Thread-1:\n{start}  File "/env/threading.py", line 9, in _bootstrap_inner\n'
    spawn = fatal("torch.multiprocessing.spawn.ProcessRaisedException: ")
    rank = f"\n-- Process 0 terminated with the following error:\n{start}"
    rank += f'  File "{TORCH}/multiprocessing/spawn.py", line 69, in _wrap\n    fn(i, *args)\n'
    report = tk.explain(f"{thread}    self.run()\nOSError: handle is closed\n{spawn}{rank}{SHAPES}\n")
    assert report.facts["first_exception"] == SHAPES and "The first exception" in report.summary


@pytest.mark.parametrize("flag", ["--local-rank=0", "--local_rank=0"])
def test_a_script_that_refuses_the_launchers_flag_is_told_so(flag):
    refusal = f"usage: train.py [-h]\ntrain.py: error: unrecognized arguments: {flag}\n"
    report = tk.explain(PEERS + refusal * 2 + torchrun_summary((0, 2)))
    assert (ids(report), report.findings[0].fixes[0].id) == (["process-group-setup"], "read-local-rank")


def test_a_taken_port_that_the_script_caught_is_why_it_has_no_group():
    caught = "INFO:root:no distributed training: The server socket has failed to listen on any local network address.\n"
    no_group = fatal("ValueError: Default process group has not been initialized, please make sure to call it.")
    assert tk.explain(caught + no_group).findings[0].fixes[0].id == "another-port"
    later_run = caught + fatal(OOM) + "nohup: ignoring input\n" + no_group
    assert tk.explain(later_run).findings[0].fixes[0].id == "init-the-group"


@pytest.mark.parametrize(
    ("input", "weight", "differ"),
    [
        ("torch.cuda.FloatTensor", "torch.FloatTensor", ["device"]),
        ("CPUBFloat16Type", "CUDABFloat16Type", ["device"]),
        ("CUDABFloat16Type", "torch.FloatTensor", ["device", "dtype"]),
        ("CUDABFloat16Type", "torch.cuda.FloatTensor", ["dtype"]),
        ("CPUBFloat16Type", "torch.FloatTensor", ["dtype"]),
    ],
)
def test_a_tensor_types_name_tells_its_device_from_its_dtype(input, weight, differ):
    message = f"RuntimeError: Input type ({input}) and weight type ({weight}) should be the same"
    assert ids(tk.explain(fatal(message))) == [f"{what}-mismatch" for what in differ]


def test_an_exception_that_was_printed_and_then_ended_hydra_was_not_survived():
    log = traceback(SHAPES) + "Error executing job with overrides: []\n" + traceback(SHAPES)
    assert "The first exception" in tk.explain(log).summary


def test_lightnings_notice_of_sigterm_counts_unless_a_rank_had_failed():
    notice = "[rank: 1] Received SIGTERM: 15\n"
    worker = fatal("RuntimeError: DataLoader worker (pid 41) is killed by signal: Terminated.")
    assert ids(tk.explain(steps(3) + notice + worker)) == ["stopped-from-outside"]
    assert tk.explain(PEERS + fatal(SHAPES) + notice + worker).facts["first_exception"] == SHAPES


def test_a_metric_called_error_is_no_exception():
    report = tk.explain(fatal(OOM) + (steps(20) + "valError: 0.12\nMean Error: 0.3\n") * 20)
    assert (ids(report), report.verdict) == (["cuda-oom-capacity"], "inconclusive")


def test_an_exception_with_no_frames_was_outlived_if_training_follows():
    quoted = "net.py:7: JitWarning:\nFalling back to the slow path, because of\n    TypingError: no such overload\n\n"
    assert "the job recovered" in tk.explain(quoted + steps(20)).summary


def test_a_line_of_code_that_a_warning_echoed_starts_no_run_inside_a_traceback():
    code = "    table = h5py.File(self.path)\n"
    frames = fatal(SHAPES).replace(SHAPES, f'  File "/srv/reef/data.py", line 8, in load\n{code}{SHAPES}')
    facts = tk.explain("data.py:8: FutureWarning: pass a mode\n" + code + frames).facts
    assert (facts["file"], "earlier_failures" in facts) == ("/srv/reef/data.py", False)


def test_an_exception_in_a_thread_is_not_said_to_have_ended_the_job():
    frame = '  File "/usr/lib/python3.10/threading.py", line 1016, in _bootstrap_inner\n    self.run()\n'
    text = f"Exception in thread Thread-1:\nTraceback (most recent call last):\n{frame}OSError: handle is closed\n"
    assert "ended a thread" in tk.explain(text).summary
    assert tk.explain(text + fatal(SHAPES)).facts["first_exception"] == SHAPES


def test_both_ends_of_a_chain_are_shown_and_either_may_give_the_hint():
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    last = "OSError: Incorrect path_or_model_id: '/models/reef'."
    report = tk.explain(traceback("binascii.Error: bad padding") + link + fatal(last))
    assert report.facts["first_exception"] == "binascii.Error: bad padding"
    assert repr(report).count(last) == 1 and "that name on the Hub" in " ".join(repr(report).split())


@pytest.mark.parametrize("file", ["h5py/h5o.pyx", "/tmp/torchinductor_reef/q2/cq2kernel.py"])
def test_generated_code_is_not_the_users(file):
    assert tk.explain(traceback("KeyError: 'depth'", (file, "call", "f()"))).facts["file"] == "/srv/reef/fit.py"


@pytest.mark.parametrize(
    "line", ["wandb: Waiting for the run to finish", "2025-03-11 09:14:52,120 - det - INFO - Start"]
)
def test_a_loggers_next_line_is_no_part_of_the_message(line):
    message = "NameError: the name scale_factor is not defined"
    assert tk.explain(fatal(message) + line).facts["first_exception"] == message


def test_code_that_a_debugger_lists_is_no_ctrl_c():
    listing = "(Pdb) l\n 41  ->\t    stop_on = KeyboardInterrupt\n 42  \t    run()\n"
    assert ids(tk.explain(steps(30) + listing)) == []


def test_the_shells_notice_of_sigterm_outranks_what_the_orphans_raise():
    report = tk.explain(PEERS + steps(3) + "Terminated\n" + traceback("KeyboardInterrupt"))
    assert "SIGTERM" in report.findings[0].headline
    for other in ("Terminated early: no improvement", "job.sh: line 9: 812 Terminated     nvidia-smi -l 5"):
        assert ids(tk.explain(steps(3) + other)) == []


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("job.sh: line 14: torchrun: command not found", "environment"),
        ("Loss is nan, stopping training", "learning rate"),
        ("fit.py: error: unrecognized arguments: 21", "command-line arguments"),
    ],
)
def test_a_job_that_ends_without_an_exception_shows_its_last_words(line, hint):
    report = tk.explain(line + "\n" + torchrun_summary((0, 1)))
    assert line.endswith(report.facts["first_exception"]) and hint in " ".join(repr(report).split())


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
    assert "line 40: `return x @ y`" in repr(report)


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
        ("file-error", 'FileNotFoundError: config "reef.yaml" does not exist', ""),
        (None, "FileNotFoundError: Could not find module 'image.dll' (or one of its dependencies)", ""),
        ("stopped-from-outside", "RuntimeError: DataLoader worker (pid 41) is killed by signal: Hangup.", ""),
        ("cuda-kernel-fault", "RuntimeError: the provided PTX was compiled with an unsupported toolchain.", ""),
        ("device-mismatch", "RuntimeError: all tensors must be on devices[0]", ""),
        ("process-group-setup", "AssertionError: Invalid device id", ""),
        ("dataset-error", "RuntimeError: Found 0 files in subfolders of: data", ""),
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
    assert "may have continued" in tk.explain(traceback(SHAPES) + steps(5)).summary
    assert "The first exception" in tk.explain(traceback(SHAPES)).summary  # a paste that lost its first frames
    for text in (fatal(SHAPES), "Error executing job with overrides: []\n" + traceback(SHAPES), COLAB + SHAPES):
        assert "The first exception" in tk.explain(text + "\n" + steps(5)).summary


@pytest.mark.parametrize("message", [OOM, SHAPES])
def test_a_traceback_that_is_printed_twice_is_one_failure(message):
    once, twice = (tk.explain(steps(3) + fatal(message) * copies) for copies in (1, 2))
    assert (ids(twice), twice.facts) == (ids(once), once.facts)
    assert len(tk.explain(fatal("KeyError: 'x'") + fatal(message)).facts["earlier_failures"]) == 1


def test_ctrl_c_is_no_fault_but_a_failure_before_it_is():
    report = tk.explain(steps(3) + fatal("KeyboardInterrupt"))
    assert (ids(report), report.verdict) == (["stopped-from-outside"], "inconclusive")
    report = tk.explain(PEERS + fatal(OOM) + fatal("KeyboardInterrupt"))
    assert (ids(report)[0], report.verdict) == ("cuda-oom-capacity", "faulty")


def test_deepspeeds_ranks_are_not_taken_for_runs():
    assert "earlier_failures" not in tk.explain("[launch.py:164:main] dist_world_size=2\n" + fatal(SHAPES) * 2).facts


def test_a_cancelled_step_ends_the_last_run_unless_a_task_failed_first():
    cancelled = "slurmstepd: error: *** STEP 82.0 ON n1 CANCELLED AT 2025-03-11T09:14:52 ***\n"
    assert ids(tk.explain(fatal(OOM) + steps(400) + cancelled)) == ["stopped-from-outside"]
    assert ids(tk.explain("srun: error: n1: task 3: Exited with exit code 1\n" + cancelled)) == []


def test_a_traceback_without_its_end_is_said_to_be_cut_off():
    assert "cut off" in tk.explain(traceback("")).summary


@pytest.mark.parametrize(
    "later",
    [PEERS + steps(400), " 41%|██  | 41/100 [00:31<00:44,  1.32it/s]\n" * 400, "x" * 300_000 + "\n" + steps(30_000)],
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
