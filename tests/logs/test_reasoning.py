import pytest

import trainkit as tk
from tests.logs.messages import (
    ENGINE,
    IMPLICIT,
    NO_GRAD,
    READY_TWICE,
    RECOMPUTE,
    SHAPES,
    TORCH,
    UNFINISHED,
    UNUSED,
    WATCHDOG,
    case,
    ids,
    in_place,
    new_oom,
    old_oom,
    torchrun_summary,
    traceback,
)
from trainkit.exhibits import Lanes, Listing, Table
from trainkit.logs.rules import recognise
from trainkit.units import GiB, MiB

pytestmark = pytest.mark.quick

REPEATED, WITH_FLAG, OUTSIDE = "repeated-checkpoint", "checkpoint-with-find-unused", "used-outside-forward"
TWICE = READY_TWICE.format("trunk.0.weight")
SMI = """\
|   0  NVIDIA RTX A5000    On   | 00000000:01:00.0 Off |                  Off |
| 30%   61C    P2   201W / 230W |  19809MiB / 24564MiB |     97%      Default |
|   1  NVIDIA RTX A5000    On   | 00000000:02:00.0 Off |                  Off |
| 30%   30C    P8    12W / 230W |      3MiB / 24564MiB |      0%      Default |
"""


def root(text, **options):
    return tk.explain(text, **options).findings[0]


def fixes(finding):
    return [fix.id for fix in finding.fixes]


def exhibit(finding, kind):
    return next(shown for shown in finding.exhibits if isinstance(shown, kind))


@pytest.mark.parametrize(
    ("text", "routes"),
    [
        (traceback(TWICE, ENGINE, RECOMPUTE, ENGINE), [REPEATED, WITH_FLAG]),
        (traceback(READY_TWICE.format("q_proj.lora_B.weight"), ENGINE, RECOMPUTE), [WITH_FLAG, REPEATED]),
        ("DDP(net, find_unused_parameters=True)\n" + traceback(TWICE, RECOMPUTE), [WITH_FLAG, REPEATED]),
        (traceback(TWICE, ENGINE), [OUTSIDE]),
        (traceback(TWICE, ENGINE).replace("    step(batch)", "  ..."), [REPEATED, WITH_FLAG, OUTSIDE]),
        (traceback(TWICE), [REPEATED, WITH_FLAG, OUTSIDE]),
        (TWICE, [REPEATED, WITH_FLAG, OUTSIDE]),
    ],
    ids=["checkpoint", "adapter", "flag", "whole", "shortened", "user's frames only", "message only"],
)
def test_ready_twice_keeps_the_routes_that_the_traceback_supports(text, routes):
    finding = root(text)
    assert finding.facts["routes"] == routes
    assert ("non-reentrant" in fixes(finding)) == (routes != [OUTSIDE])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (new_oom(0.02, 15, 14.2, 0.01, 0.3), "full"),  # the unused part covers the request, but is a sliver
        (new_oom(2, 24, 14, 1, 8), "fragmentation"),
        (new_oom(10, 24, 2, 9, 12), "fragmentation"),
        (new_oom(23, 32, 9.1, 12.7, 9.4), "full"),  # much is unused, and it still would not fit
        (new_oom(1, 8, 14, 0, 0.1), "full"),  # Windows lets it spill into host memory
        (new_oom(90, 24, 1, 2, 0, own=1.5, listed=[20]), "too-big"),
        (new_oom(1, 80, 70, 0.2, 1, listed=[79.7]), "full"),  # the listed process is the job
        (new_oom(1, 80, 30, 0.2, 1, listed=[32, 47.7]), "other-process"),
        (new_oom(1, 80, 2, 0.2, 1, listed=[79.7]), "other-process"),  # too large to be taken for the job
        ("CUDA out of memory. Allocation was rejected because it would exceed per_process_memory_fraction", "capped"),
        (new_oom(1, 80, 30, 0.2, 1, own=79.7), "not-torch"),
        (new_oom(1, 24, 22, 0.2, 0.1, own=17179869184), "full"),  # WSL
        (old_oom(0.5, 4, 1.9, 0.2, 2.8), "fragmentation"),
        (old_oom(0.2, 4, 3.1, 0, 3.45), "full"),
        (old_oom(0.5, 4, 2.5, 0, 2.6), "full"),  # a small GPU's context is no other process
        (old_oom(0.05, 6, 0.7, 3.9, 0.72), "refused"),
        (old_oom(0.7, 40, 1, 0.5, 1.7), "other-process"),
    ],
)
def test_out_of_memory_is_told_apart_by_its_figures(message, cause):
    finding = root(message)
    assert finding.facts["cause"] == cause
    assert finding.id == f"cuda-oom-{cause if cause in ('fragmentation', 'other-process') else 'capacity'}"
    assert any("ALLOC_CONF" in fix.edit for fix in finding.fixes) == (cause == "fragmentation")


def test_one_huge_request_is_not_a_full_gpu():
    finding = root(old_oom(15.2, 15.8, 1.1, 13.5, 1.3))
    assert "One request" in finding.headline and fixes(finding)[0] == "split-the-tensor"
    assert "GPU is full" in root(old_oom(1, 15.8, 15, 0.1, 15.1)).headline


@pytest.mark.parametrize(
    ("message", "outside", "cause"),
    [
        (old_oom(0.5, 24, 15.5, 0.2, 15.8), "8.00 GiB", "other-process"),
        (old_oom(0.5, 8, 5, 0.2, 5.1), "2.70 GiB", "other-process"),
        (new_oom(0.5, 8, 5, 0.2, 0.1, own=7.8), "2.70 GiB", "not-torch"),
        (new_oom(0.5, 24, 15.5, 0.2, 0.3, own=20.8, listed=[3]), "8.00 GiB", "not-torch"),
        (old_oom(0.5, 4, 2.5, 0, 2.6), "1.40 GiB", "full"),  # a CUDA context and a desktop can be this large
        (old_oom(10, 24, 15, 0.5, 15.5), "8.00 GiB", "full"),  # it would not fit on an empty GPU either
    ],
)
def test_a_third_of_the_gpu_that_is_not_allocated_cached_or_free_is_the_headline(message, outside, cause):
    finding = root(message)
    assert finding.headline.startswith(f"{outside} of the ") and finding.facts["cause"] == cause
    assert {"free-the-card", "limit-other-library"} & set(fixes(finding))


def test_a_model_on_the_wrong_gpu_for_data_parallel_is_not_blamed_on_new_tensors():
    message = "module must have its parameters and buffers on device cuda:0 (device_ids[0]) but found one on cuda:1"
    finding = root(traceback(f"RuntimeError: {message}", rank=1))
    assert (finding.id, fixes(finding)) == ("device-mismatch", ["place-data-parallel"])
    assert "DataParallel" in finding.headline and "torchrun" in finding.fixes[0].summary


@pytest.mark.parametrize(
    ("frame", "fix"),
    [
        (("optim/adamw.py", "_init_group", 'state["exp_avg"] = torch.zeros_like('), "smaller-optimizer"),
        (("optim/adam.py", "step", "state['exp_avg'] = torch.zeros_like(p, memory_format=f)"), "smaller-optimizer"),
        (("optim/adam.py", "_multi_tensor_adam", "torch._foreach_sqrt(device_exp_avg_sqs)"), "smaller-optimizer"),
        (("nn/modules/module.py", "_apply", "param_applied = fn(param)"), "smaller-weights"),
        (("optim/adam.py", "step", "loss = closure()"), "need-less"),
    ],
)
def test_a_smaller_batch_is_not_advised_where_no_batch_is_in_use(frame, fix):
    file, *rest = frame
    assert fixes(root(traceback(new_oom(0.2, 24, 23, 0.1, 0.1), (f"{TORCH}/{file}", *rest)))) == [fix]


def test_the_gpu_is_drawn_from_the_message():
    gpu, request = exhibit(root(new_oom(2, 40, 4, 1, 1, own=6, listed=[33])), Lanes).lanes
    drawn = {span.kind: span.size / GiB for span in gpu.spans}
    assert drawn == {
        "tensors": 4,
        "reserved but unused": 1,
        "this process, outside PyTorch": 1,
        "other processes": 33,
        "free": 1,
    }
    assert (request.spans[0].start, request.spans[0].size) == (39 * GiB, 2 * GiB)


def test_missing_figures_are_unknown_and_no_cause_is_claimed():
    report = tk.explain(case("27"))
    assert report.findings[0].facts["total_bytes"] is None and "total_bytes" in report.unknown
    assert "does not say why" in report.findings[0].headline


def test_a_message_cut_before_the_cache_does_not_blame_another_process():
    finding = root(old_oom(2, 24, 14, 1, 22).partition("22.00")[0])
    assert (finding.id, finding.facts["cause"], finding.facts["free_bytes"]) == ("cuda-oom-capacity", None, GiB)


@pytest.mark.parametrize(
    ("own", "listed", "cause"),
    [(None, [30, 49], "other-process"), (40, [39], "other-process"), (None, [1, 78], None), (78, [1], None)],
)
def test_a_message_cut_after_its_processes_blames_only_those_that_cannot_be_the_job(own, listed, cause):
    message = new_oom(1, 80, 29, 0.5, 0.1, own=own, listed=listed).partition("Of the allocated")[0]
    assert root(message).facts["cause"] == cause


def test_figures_survive_full_width_punctuation_and_commas():
    message = old_oom(2, 24, 14, 1, 22)
    for marks in ("\uff1a\uff1b\uff08\uff09", ":,()"):
        assert root(message.translate(str.maketrans(":;()", marks))).facts == root(message).facts


def test_a_message_broken_at_its_sentences_is_quoted_whole_and_once():
    report = tk.explain(new_oom(2, 24, 14, 1, 8).replace(". ", ".\n"))
    assert "allocated by PyTorch" in exhibit(report.findings[0], Listing).text and not report.exhibits


def test_old_torch_is_offered_more_than_padding_against_fragmentation():
    assert fixes(root(old_oom(2, 24, 14, 1, 22, hint=False))) == ["steady-shapes", "upgrade-torch", "need-less"]


def test_a_name_is_read_from_a_message_that_is_cut_right_after_it():
    assert root(TWICE.partition("en marked")[0]).facts["parameter_name"] == "trunk.0.weight"


def test_a_missing_use_reentrant_that_raised_is_no_mere_warning():
    report = tk.explain(traceback("ValueError" + IMPLICIT.partition("UserWarning")[2]))
    assert "requires" in report.findings[0].headline and "no crash" not in report.summary


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("transformers/trainer.py", "ddp_find_unused_parameters=True"),
        ("accelerate/accelerator.py", "DistributedDataParallelKwargs("),
        ("lightning/pytorch/strategies/ddp.py", "DDPStrategy("),
        ("torch/nn/parallel/distributed.py", "DistributedDataParallel(model"),
    ],
)
def test_the_flag_is_set_where_the_framework_wraps_the_model(file, setting):
    assert setting in "".join(fix.edit for fix in root(traceback(UNUSED, (file, "forward", "run()"))).fixes)


def test_lightnings_own_wordings_are_read():
    finding = root("RuntimeError: It looks like your LightningModule has parameters that were not used in producing")
    assert finding.id == "ddp-unused-params" and "on_after_backward" in finding.detail
    finding = root("[rank: 3] Child process with PID 41 terminated with code -9.")
    assert (finding.id, finding.facts["rank"]) == ("host-oom-kill", 3)


def test_a_title_gives_way_to_the_message_below_it():
    (finding,) = tk.explain("# RuntimeError: CUDA out of memory.\n\n" + old_oom(2, 24, 14, 1, 22)).findings
    assert (finding.id, exhibit(finding, Listing).title) == ("cuda-oom-fragmentation", "The message at line 3")


@pytest.mark.parametrize(
    ("text", "edit"),
    [
        (new_oom(2, 24, 14, 1, 8), "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
        (new_oom(2, 24, 14, 1, 8, device="HIP"), "export PYTORCH_HIP_ALLOC_CONF=expandable_segments:True"),
        (
            r"C:\env\Lib\site-packages\torch" + "\n" + new_oom(2, 24, 14, 1, 8),
            "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128",
        ),
        (old_oom(2, 24, 14, 1, 22), "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128"),
        (old_oom(2, 24, 14, 1, 22, hint=False), ""),
    ],
)
def test_only_allocator_settings_that_this_torch_has_are_advised(text, edit):
    assert root(text).fixes[0].edit == edit


@pytest.mark.parametrize(
    "line",
    [
        "PyTorch version: 1.9.1+cu111",
        "- PyTorch version (GPU?): 1.9.1+cu111 (True)",
        "PyTorch: 1.9.1+cu111",
        ">>> torch.__version__\n'1.9.1+cu111'",
        "Name: torch\nVersion: 1.9.1+cu111",
        "torch version .................... 1.9.1+cu111",
        "gpytorch: 1.11\n[pip3] torchvision==0.10.1\n[pip3] torch==1.9.1+cu111",
        "pytorch-lightning   2.0.1\ntorch               1.9.1+cu111",
    ],
)
def test_an_environment_report_limits_the_advice(line):
    report = tk.explain(f"{traceback(TWICE, RECOMPUTE)}\nIt works on torch 2.4.\n{line}\n")
    assert report.facts["torch_version"] == "1.9.1+cu111"
    assert fixes(report.findings[0]) == ["upgrade-torch", "find-unused-off", "no-checkpoint", "static-graph"]


def test_the_version_can_be_given():
    message = traceback(in_place("FloatTensor [64]", 4, 3), rank=0)
    assert "broadcast_buffers" in root(message, torch_version="2.12").fixes[0].edit
    assert "forward_sync_buffers" in root(message, torch_version="2.13.0+cpu").fixes[0].edit
    assert fixes(root(case("01"), torch_version="1.12")) == ["bind-keywords"]
    with pytest.raises(tk.BadInput, match="torch_version"):
        tk.explain(message, torch_version=2.1)


def test_unused_parameters_are_not_answered_with_a_flag_that_cannot_help():
    assert "find-unused-on" in fixes(root(UNUSED))
    assert "find-unused-on" not in fixes(root(NO_GRAD + UNUSED))
    already_on = (
        f"{UNFINISHED}This error indicates that your module has parameters that were not used in producing loss. "
    )
    assert fixes(root(already_on + "Since `find_unused_parameters=True` is enabled, this")) == ["use-every-output"]


@pytest.mark.parametrize(
    "logged", ["max mem: 9657", "max_mem: 9657M", "data_time: 0.012, memory: 9657", "peak memory: 9,657 MB"]
)
def test_the_gap_to_nvidia_smi_is_explained(logged):
    report = tk.explain(f"iter 10 max mem: 800\niter 20 {logged}\n{SMI}")
    assert (report.verdict, ids(report)) == ("inconclusive", ["cuda-smi-gap"])
    assert report.findings[0].facts["gap_bytes"] == (19809 - 9657) * MiB


def test_the_gap_leaves_other_processes_their_share():
    rows = (
        "|    0   N/A  N/A   41      C   python      12000MiB |\n|    0   N/A  N/A   42      C   python   7800MiB |\n"
    )
    spans = exhibit(root(f"max mem: 9657\n{SMI}{rows}"), Lanes).lanes[0].spans
    assert [span.size // MiB for span in spans] == [9657, 12000 - 9657, 19809 - 12000, 24564 - 19809]
    assert ids(tk.explain(SMI)) == ids(tk.explain(f"max mem: 19700\n{SMI}")) == []


def test_each_distinct_failure_is_found_and_the_cause_comes_first():
    oom = traceback(new_oom(1, 24, 23, 0.1, 0.1), rank=3)
    report = tk.explain(IMPLICIT + WATCHDOG.format(0, "ALLREDUCE") + oom + torchrun_summary((0, -6)))
    assert ids(report) == ["cuda-oom-capacity", "ddp-rank-mismatch", "checkpoint-implicit-reentrant"]
    assert report.findings[0].facts["rank"] == 3


def test_ranks_that_say_the_same_are_one_finding():
    tracebacks = [traceback(TWICE, RECOMPUTE, rank=rank).splitlines() for rank in range(64)]
    (finding,) = tk.explain("\n".join(line for lines in zip(*tracebacks, strict=True) for line in lines)).findings
    assert finding.facts["ranks"] == list(range(64)) and finding.facts["routes"] == [REPEATED, WITH_FLAG]
    assert "ranks 0–63" in finding.detail


def test_ranks_that_report_one_collective_differently_are_said_to_differ():
    waiting = WATCHDOG.format(0, "ALLREDUCE")
    for other in (WATCHDOG.format(1, "BROADCAST"), WATCHDOG.format(1, "ALLREDUCE").replace("In=64", "In=4096")):
        finding = root(waiting + other)
        assert "differ on collective 90" in finding.headline and "never joined" not in finding.detail
        assert fixes(finding) == ["same-collectives"]
    uneven = WATCHDOG.format(0, "ALLTOALL_BASE") + WATCHDOG.format(1, "ALLTOALL_BASE").replace("In=64", "In=9")
    assert "never joined" in root(uneven).detail


def test_ranks_that_wait_in_later_and_earlier_collectives_are_compared():
    finding = root(WATCHDOG.format(0, "BROADCAST").replace("=90", "=91") + WATCHDOG.format(1, "ALLREDUCE"))
    rows = exhibit(finding, Table).rows
    assert [(row[1], "BROADCAST" in row[2]) for row in rows] == [("rank 0", True), ("rank 1", False)]


def test_only_the_jobs_very_first_collectives_point_at_the_network():
    first = WATCHDOG.format(0, "ALLGATHER").replace("=90", "=1")
    assert ids(tk.explain(first)) == ["nccl-setup"]
    assert ids(tk.explain("step 900 loss 0.41\n" + first)) == ["ddp-rank-mismatch"]  # the first of a subgroup
    assert ids(tk.explain(first + WATCHDOG.format(1, "ALLREDUCE").replace("=90", "=1"))) == ["ddp-rank-mismatch"]


def test_an_impossible_count_does_not_mean_that_the_models_differ():
    finding = root(case("garbage_parameter_count"))
    assert "impossible" in finding.headline and fixes(finding) == ["wrap-together"]


def test_lightning_is_given_its_strategys_flag_first():
    lightning = "RuntimeError: It looks like your LightningModule has parameters that were not used in producing"
    assert "DDPStrategy(" in root(lightning).fixes[0].edit
    assert fixes(root(traceback(UNUSED)))[0] == "use-or-freeze"


@pytest.mark.parametrize("name", ["编码器.0.weight", "décodeur.0.weight", "кодер.bias", "परत.weight", "权重"])
def test_names_in_other_scripts_stay_as_written(name):
    assert root(READY_TWICE.format(name)).names == [name]
    listed = f"{UNFINISHED}Parameters which did not receive grad for rank 0: {name}, b.bias"
    assert root(f"{listed}\nParameter indices which did not receive grad for rank 0: 1 2").names == [name, "b.bias"]


def test_a_killed_rank_is_named_by_its_global_number():
    assert root(torchrun_summary((11, -9))).facts["ranks"] == [11]


def test_the_evidence_and_the_users_line_are_shown():
    finding = root("step 1\nstep 2\n" + traceback(TWICE, ENGINE) + "cleaning up\n")
    quote = exhibit(finding, Listing)
    assert (quote.title, quote.text) == ("The message at line 8", TWICE)
    assert [(at.file, at.line, at.code) for at in finding.locations] == [("/srv/reef/fit.py", 12, "step(batch)")]


def test_an_unknown_exception_beside_a_known_one_is_not_hidden():
    assert SHAPES in repr(tk.explain(traceback(UNUSED) + traceback(SHAPES)))


def test_other_verbs_get_the_same_rules():
    assert recognise(traceback(TWICE))[0].names == ["trunk.0.weight"]
    assert recognise(IMPLICIT + traceback(SHAPES)) == recognise("") == []


def test_free_memory_that_the_processes_figures_contradict_is_not_believed():
    message = new_oom(8, 40, 24, 8.2, 7, own=31.8, listed=[0.4])
    assert tk.explain(message).findings[0].facts["cause"] == "fragmentation"
