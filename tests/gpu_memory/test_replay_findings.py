import pickle

import pytest

import trainkit as tk
from tests.gpu_memory.recorded import contents, report_on
from trainkit.gpu_memory.replay.recording import own_line, site
from trainkit.inject.frames import frame_at
from trainkit.lessons.allocator import SAMPLE_SNAPSHOT
from trainkit.report.catalog import entries
from trainkit.units import GiB, MiB


def without_annotations(name):
    return {**contents(name), "external_annotations": []}


@pytest.mark.parametrize(
    "name, cause, words",
    [
        ("oom_fragmentation", "cuda-oom-fragmentation", "this request could use was 470 MiB"),
        ("oom_capacity", "cuda-oom-capacity", "together need 3.81 GiB"),
        ("oom_capacity_expandable", "cuda-oom-capacity", "together need 3.81 GiB"),
        ("oom_capped", "cuda-oom-capacity", "set_per_process_memory_fraction"),
        ("oom_caught", "cuda-oom-capacity", "caught the error and continued"),
    ],
)
def test_why_an_allocation_failed(name, cause, words):
    report = report_on(name)
    finding = report.findings[0]
    assert (report.verdict, finding.id) == ("faulty", cause)
    assert words in finding.detail
    assert finding.locations[0].file == "/project/record_snapshots.py"
    assert {fix.outcome for fix in finding.fixes} == {"untested"}
    assert (finding.fixes[0].id == "expandable-segments") == (cause == "cuda-oom-fragmentation")


def test_fragmentation_is_blamed_on_the_small_blocks_that_pin_large_segments():
    report = tk.replay(SAMPLE_SNAPSHOT)
    largest = [holder["name"] for holder in report.facts["holders"] if holder["bytes"] > GiB]
    assert report.findings[0].names and largest
    assert not set(report.findings[0].names) & set(largest)


def test_a_caught_failure_does_not_count_towards_the_card_that_is_needed():
    assert report_on("oom_caught").facts["alternatives"][0]["smallest_card_bytes"] == 2 * GiB


def test_no_option_is_credited_when_the_fragmentation_came_before_the_trace():
    snapshot = contents("oom_fragmentation")
    trace = snapshot["device_traces"][0]
    snapshot["device_traces"] = [trace[[entry["action"] for entry in trace].index("oom") - 2 :]]
    finding = report_on(snapshot).findings[0]
    assert finding.id == "cuda-oom-fragmentation"
    assert "cannot show which option" in finding.detail
    assert "Modelled" not in finding.fixes[0].detail


@pytest.mark.parametrize("gpu, fits, findings", [(4 * GiB, True, []), (GiB, False, ["cuda-oom-capacity"])])
def test_on_another_card(gpu, fits, findings):
    report = report_on("full_card", gpu=gpu)
    assert (report.facts["fits"], [finding.id for finding in report.findings]) == (fits, findings)
    assert report.basis_of["fits"] == "modelled"


@pytest.mark.parametrize("snapshot", [contents("leak"), without_annotations("leak")], ids=["annotated", "by stacks"])
def test_a_leak_is_found_with_its_line(snapshot):
    report = report_on(snapshot)
    (finding,) = report.findings
    assert (report.verdict, finding.id, finding.facts["growth_bytes_per_step"]) == (
        "faulty",
        "cuda-memory-growth",
        4 * MiB,
    )
    assert finding.names[0].endswith("in train")
    assert finding.id in entries()


def test_a_leak_with_no_stacks_is_only_suspected():
    snapshot = without_annotations("leak")
    for entry in snapshot["device_traces"][0] + [
        block for segment in snapshot["segments"] for block in segment["blocks"]
    ]:
        entry["frames"] = []
    report = report_on(snapshot)
    assert (report.verdict, report.facts["growth_bytes_per_step"]) == ("inconclusive", 4 * MiB)
    assert report.facts["holders"] is None


@pytest.mark.parametrize("name, steps", [("steady", 10), ("growing_batches", 14), ("full_card", 14), ("late_start", 8)])
def test_steady_and_growing_batches_are_no_leak(name, steps):
    for snapshot in (contents(name), without_annotations(name)):
        report = report_on(snapshot)
        assert (report.verdict, report.facts["steps"]) == ("healthy", steps)


def test_a_healthy_snapshot_says_what_it_cannot_show():
    assert report_on("steady").questions[0].left_out == ["the job after the recorded part"]
    assert report_on("late_start", gpu=8 * GiB).questions[0].left_out == [
        "the job before and after the recorded part",
        "other programs on that GPU",
    ]
    snapshot = contents("steady")
    snapshot["device_traces"] = [(trace := snapshot["device_traces"][0])[-len(trace) // 4 :]]
    assert "growth, which takes 7 steps to see" in report_on(snapshot).questions[0].left_out


def test_holders_cover_the_peak_and_name_the_users_lines():
    facts = report_on("steady").facts
    assert sum(holder["bytes"] for holder in facts["holders"]) == facts["peak_allocated_bytes"]
    assert any(holder["name"].startswith("project/record_snapshots.py:") for holder in facts["holders"])


def test_cpp_stacks_name_the_backward_function():
    assert any("Backward" in holder["name"] for holder in report_on("cpp_stacks").facts["holders"])


@pytest.mark.parametrize("python", ["/usr/lib/python3.10", "C:/Users/a/env/Lib"])
def test_the_site_skips_torch_and_python_but_not_other_libraries(python):
    files = [
        f"{python}/site-packages/torch/storage.py",
        f"{python}/copy.py",
        f"{python}/site-packages/peft/a.py",
        "a.py",
    ]
    stack = tuple(frame_at(file, 1, "f") for file in files)
    assert (site(stack), own_line(stack)) == (stack[2], stack[3])


@pytest.mark.parametrize("file", ["/a/proj/lib/model.py", "C:/proj/lib/model.py", "/home/a/torch/train.py"])
def test_a_folder_called_lib_or_torch_may_be_the_users(file):
    stack = (frame_at("/src/torch/nn/modules/linear.py", 1, "forward"), frame_at(file, 7, "forward"))
    assert site(stack) == own_line(stack) == stack[1]
    log = f'Traceback (most recent call last):\n  File "{file}", line 7, in forward\n    y = self.head(x)\n'
    assert tk.explain(log + "RuntimeError: CUDA error: out of memory").findings[0].locations[0].file == file


FIRST_STEP = """
import pickle, sys, torch
class Looping(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["mean"] = sum(p.grad * share for share in range(12))
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(20))).cuda()
torch.cuda.memory._record_memory_history(stacks="python")
model(torch.zeros(8, 1024, device="cuda")).sum().backward()
Looping(model.parameters(), {}).step()
torch.cuda.memory._dump_snapshot(sys.argv[1])
"""


@pytest.mark.mock_cuda
def test_one_step_is_seen_as_one_however_many_parameters_it_updates(mock_cuda, tmp_path):
    mock_cuda("-c", FIRST_STEP, tmp_path / "first.pickle")
    snapshot = pickle.loads((tmp_path / "first.pickle").read_bytes())
    for version in (snapshot, snapshot | {"external_annotations": []}):
        report = report_on(version)
        assert (report.verdict, report.facts["steps"]) == ("healthy", 1)
        assert "no optimizer" not in repr(report)


def test_a_trace_of_one_event_says_nothing():
    snapshot = contents("steady")
    snapshot["device_traces"] = [snapshot["device_traces"][0][-1:]]
    assert report_on(snapshot).verdict == "inconclusive"


def segment(used, unused):
    blocks = [{"size": used, "state": "active_allocated"}, {"size": unused, "state": "inactive"}]
    return {"address": 1 << 40, "total_size": used + unused, "blocks": blocks}


OOM = {"action": "oom", "size": 512 * MiB, "device_free": 100 * MiB}


@pytest.mark.parametrize("unused", [300, 1400, 2000, 6000])
def test_replay_and_explain_agree_on_why_it_ran_out(unused):
    used = 24 * 1024 - 512 - 100 - unused
    message = (
        "CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of 24.00 GiB of which 100.00 "
        f"MiB is free. Of the allocated memory {used} MiB is allocated by PyTorch, and {unused} MiB is reserved by "
        "PyTorch but unallocated."
    )
    replayed = report_on({"segments": [segment(used * MiB, unused * MiB)], "device_traces": [[OOM]]})
    assert replayed.findings[0].id == tk.explain(message).findings[0].id
    assert (replayed.findings[0].id == "cuda-oom-fragmentation") == (unused >= 2000)
