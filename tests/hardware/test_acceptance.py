"""Everything that only hardware can settle: `pytest -m gpu`. It imports neither torch nor Jupyter.

`pytest -m rehearsal` runs the same jobs on the mock driver, which tests these tests and says nothing of a GPU.
"""

import json
from pathlib import Path

import pytest

from tests.conftest import ROOT
from trainkit.units import MiB, format_bytes, plural

pytestmark = pytest.mark.parametrize(
    "machine",
    [pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("mock", marks=pytest.mark.rehearsal)],
    indirect=True,
    scope="session",
)

TESTS = ROOT / "tests"
TRAIN = Path(__file__).with_name("train.py")
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
PEAKS = ALLOCATED, RESERVED = ("peak_allocated_bytes", "peak_reserved_bytes")
TOLERANCE = {ALLOCATED: 0.02, RESERVED: 0.05}
CUBLAS_WORKSPACES = 64 * MiB  # 32 MiB for each of two threads on newer cards
CUBLASLT_WORKSPACES = 2 * MiB  # torch 2.11 takes 1 MiB for each thread, where 2.14 shares cuBLAS's

LAUNCH = """
import json, sys, time, torch, trainkit as tk
def count_ranks():
    held = torch.empty(100 << 20, dtype=torch.uint8, device=tk.device())
    counts = [torch.ones(1, device=device) for device in (tk.device(), "cpu")]
    for count in counts:
        torch.distributed.all_reduce(count)
    time.sleep(1)
    return str(held.device), *(count.item() for count in counts)
torch.ones(1, device="cuda")  # a launcher that forks the caller cannot use CUDA after this
print(json.dumps(tk.launch(count_ranks, ranks=int(sys.argv[1])).wait().to_dict()))
"""
SCRIPT_PEAKS = """
import json, runpy, sys, torch
runpy.run_path(sys.argv.pop(), run_name="__main__")
allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
print(json.dumps({"peak_allocated_bytes": allocated, "peak_reserved_bytes": reserved}))
"""
FITS = """
import json, sys, trainkit as tk
def fit(path, line="", **options):
    return tk.fit(tk.Source(open(path).read() + line, path), search=False, **options).wait().to_dict()
def convolving(path):
    modelled, benchmark = fit(path, measure=False), "torch.backends.cudnn.benchmark = True"
    limited = fit(path, benchmark, gpu=modelled["facts"]["safe_reserved_bytes"], context=0)
    return {"modelled": modelled, "off": fit(path), "on": fit(path, benchmark), "on, within the safe figure": limited}
"""


def require_cards(machine, cards):
    if cards > len(machine.description["cards"]):
        pytest.skip(f"needs {cards} cards")


def outcome(report):
    return f"{report['verdict']}: {', '.join(finding['id'] for finding in report['findings']) or 'no finding'}"


def beside(predicted, measured):
    return "; ".join(
        f"{key.split('_')[1]} {format_bytes(predicted[key])} predicted, {format_bytes(measured[key])} measured "
        f"({predicted[key] / measured[key] - 1:+.1%})"
        for key in PEAKS
    )


def assert_close(predicted, measured):
    for key in PEAKS:
        assert abs(predicted[key] - measured[key]) <= TOLERANCE[key] * measured[key] + CUBLAS_WORKSPACES, key


def measured_facts(report):
    """Only want of room is excused."""
    if report["facts"].get("method") == "shapes" and "has only" in json.dumps(report["exhibits"]):
        pytest.skip("the card has no room for this case")
    assert report["facts"].get("method") == "cuda", report
    return report["facts"]


@pytest.mark.parametrize(("ranks", "cards"), [(1, 1), (2, 1), (2, 2)], ids=["one rank", "one card", "two cards"])
def test_launch(machine, seen, ranks, cards):
    require_cards(machine, cards)
    report = machine.json(f"launch-{ranks}-on-{cards}", "-c", LAUNCH, ranks, cards=cards)
    curves = [exhibit for exhibit in report["exhibits"] if exhibit.get("title") == "GPU memory"]
    assert report["verdict"] == "healthy" and curves, report
    highs = {line["label"]: max(line["y"]) for line in curves[0]["lines"]}
    fallback = report["environment"].get("fell back to", "")
    seen(f"{plural(ranks, 'rank')} on {report['facts']['backend']}. {fallback:.60}")
    assert report["facts"]["backend"] == ("nccl" if ranks == cards and not machine.is_mock else "gloo")
    total = 0 if machine.is_mock else ranks  # the mock driver's tensors read as zeros
    assert report["results"] == [[f"cuda:{rank % cards}", total, ranks] for rank in range(ranks)]
    if ranks == 1:
        seen(", ".join(f"{label} {format_bytes(high)}" for label, high in highs.items()))
        allocated, reserved, *driver = highs.values()  # NVML may be refused, as under MIG
        assert 100 * MiB <= allocated <= reserved and all(reserved < high for high in driver)


def assert_checked(machine, report, is_healthy):
    """On the mock driver gradients are stale bytes, so comparing them proves only that the steps ran."""
    computes = not machine.is_mock or report["facts"]["device"] == "cpu"
    causes = [finding["id"] for finding in report["findings"]]
    if is_healthy:
        differ = causes == ["ddp-wrong-grads"] or "give different gradients" in report["summary"]
        assert report["verdict"] == "healthy" or (differ and not computes), report
    else:
        assert causes[0] == "ddp-ready-twice", report
        assert not computes or report["findings"][0]["fixes"][0]["outcome"] == "works", report


@pytest.mark.parametrize("fault", ["healthy", "twice"])
@pytest.mark.parametrize(("cards", "backend"), [(1, "gloo"), (2, "nccl")], ids=["one card", "two cards"])
def test_check_a_script(machine, seen, cards, backend, fault):
    require_cards(machine, cards)
    device = "cuda" if cards == 1 else "auto"  # left to choose, a script goes to the CPU unless each rank has a card
    command = [machine.python, *TWO_RANKS, TRAIN, f"--backend={backend}", *(["--twice"] if fault == "twice" else [])]
    report = machine.trainkit(f"check-{backend}-{fault}", "check", f"--device={device}", "--", *command, cards=cards)
    ran_on = report["facts"].get("backend"), report["facts"].get("device")
    seen(f"{outcome(report)}; 2 ranks, {ran_on[0]} on {ran_on[1]}")
    assert ran_on == (("gloo", "cpu") if machine.is_mock and backend == "nccl" else (backend, "cuda")), report
    assert_checked(machine, report, fault == "healthy")


@pytest.mark.parametrize("case", ["healthy_dropout_batchnorm", "recurrent_frames"])
def test_check_functions(machine, seen, case):
    report = machine.trainkit(f"check-{case}", "check", TESTS / "gradients" / "cases" / f"{case}.py")
    seen(f"{outcome(report)}; 2 ranks on {report['facts'].get('device')}")
    assert report["facts"].get("device") == "cuda", report
    assert_checked(machine, report, case.startswith("healthy"))


def test_watch_a_script(machine, seen):
    report = machine.trainkit("watch", "watch", "--", machine.python, TRAIN, "--leak")
    facts = report["facts"]
    seen(f"{outcome(report)}; {format_bytes(facts.get('bytes_per_step') or 0)} a step, of 1 MiB kept")
    assert (facts["growth"], facts["runs_out"]) == ("leak", "gpu"), report
    assert "features" in report["findings"][0]["names"]
    assert facts["bytes_per_step"] == pytest.approx(MiB, rel=0.1)


def test_fit_a_script(machine, seen):
    predicted = machine.trainkit("fit-script", "fit", "--no-search", TRAIN)["facts"]
    measured = machine.json("fit-script-peaks", "-c", SCRIPT_PEAKS, TRAIN)
    seen(beside(predicted, measured))
    for key in PEAKS:  # the card is known here, and so are its cuBLAS workspaces
        assert predicted[key] == pytest.approx(measured[key], rel=TOLERANCE[key], abs=CUBLASLT_WORKSPACES), key
    assert predicted["safe_reserved_bytes"] >= measured[RESERVED]


def test_diagnose_a_script(machine, seen):
    report = machine.trainkit("diagnose", "diagnose", TRAIN)
    seen(report["summary"].replace("`", ""))
    check, fit, watch = (report["facts"][verb] for verb in ("check", "fit", "watch"))
    assert check["verdict"] == fit["verdict"] == "healthy", report
    # Two ranks beside one card go to the CPU, whose heap may still be filling when this short script ends.
    assert watch["verdict"] != "faulty" and watch["facts"]["steps"] >= 16, report


def test_explain_and_replay_a_script_that_ran_out(machine, seen):
    died = machine.run("ran-out", TRAIN, "--leak", "--cap=200", "--snapshot=ran-out.pickle")
    assert "CUDA out of memory" in died.stderr
    explained = machine.trainkit("explain", "explain", "ran-out.log")
    replayed = machine.trainkit("replay", "replay", "ran-out.pickle")
    seen(f"explain {outcome(explained)}")
    seen(f"replay {outcome(replayed)}; match {replayed['facts']['replay_match']}")
    assert explained["findings"][0]["id"].startswith("cuda-oom")
    assert replayed["facts"]["replay_match"] == 1
    assert "cuda-memory-growth" in [finding["id"] for finding in replayed["findings"]]


def test_replay_equals_the_allocator(machine, seen):
    names = ["steady", "late_start", "growing_batches_expandable", "emptied"]
    done = machine.run("snapshots", TESTS / "gpu_memory" / "record_snapshots.py", ".", *names)
    assert done.returncode == 0, done.stderr[-3000:]
    truth = json.loads((machine.folder / "truth.json").read_text())
    facts = {name: machine.trainkit(f"replay-{name}", "replay", f"{name}.pickle.xz")["facts"] for name in names}
    seen(", ".join(f"{name} {facts[name]['replay_match']}" for name in names))
    for name in names:
        assert [facts[name][key] for key in (*PEAKS, "replay_match")] == [*(truth[name][key] for key in PEAKS), 1], name


def test_lesson_3(machine, seen):
    """The lesson's own claims are asserted where its cells run."""
    growing, pinned = machine.json("lesson-3", "-m", "tests.gpu_memory.lesson_without_jupyter").values()
    seen(f"{format_bytes(growing[ALLOCATED])} allocated became {format_bytes(growing[RESERVED])} reserved")
    assert growing["basis"] == pinned["basis"] == "measured"
    assert growing["peak_nvidia_smi_bytes"] is None or growing["peak_nvidia_smi_bytes"] > growing[RESERVED]


def test_fit_without_convolutions(machine, seen):
    names = ["mlp", "gpt_fp32", "encoder_decoder", "reentrant_fp16", "encoder_growing"]
    code = FITS + "print(json.dumps({path: fit(path) for path in sys.argv[1:]}))"
    reports = machine.json(
        "fit-dense", "-c", code, *(TESTS / "gpu_memory/fit" / "cases" / f"{name}.py" for name in names)
    )
    found = []
    for name, report in zip(names, reports.values(), strict=True):
        found.append(facts := measured_facts(report))
        seen(f"{name}: {beside(facts['predicted'], facts)}")
    for facts in found:
        assert_close(facts["predicted"], facts)


@pytest.mark.parametrize(
    "case",
    ["gpu_memory/fit/cases/resnet_multiscale", "gpu_memory/fit/cases/unet_fp16", "hardware/vgg"],
    ids=lambda case: Path(case).name,
)
def test_fit_with_convolutions(machine, seen, case):
    """cuDNN's workspaces are an allowance, so the measurement should lie between the prediction and the safe figure.

    `cudnn.benchmark` tries larger workspaces where there is room, so with it the job must run under that limit.
    """
    code = FITS + "print(json.dumps(convolving(sys.argv[1])))"
    reports = machine.json(f"fit-{Path(case).name}", "-c", code, TESTS / f"{case}.py")
    modelled = reports.pop("modelled")["facts"]  # beside a measurement, the safe figure is raised to it
    measured = {switch: measured_facts(report) for switch, report in reports.items()}
    for switch, facts in measured.items():
        seen(f"cudnn.benchmark {switch}: {beside(modelled, facts)}")
    seen(f"safe figure {format_bytes(safe := modelled['safe_reserved_bytes'])}")
    for facts in measured.values():
        assert modelled[ALLOCATED] <= (1 + TOLERANCE[ALLOCATED]) * facts[ALLOCATED]
    assert measured["off"][RESERVED] <= safe
    assert measured["on, within the safe figure"][RESERVED] <= safe
    assert measured["off"]["context_bytes"] <= (1 + TOLERANCE[RESERVED]) * modelled["context_bytes"]
