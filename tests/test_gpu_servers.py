"""The verbs on a GPU server that is busy, broken or set up oddly. It is the mock driver, so no run on a GPU."""

import json

import pytest

from tests.conftest import ROOT
from tests.gradients.scripts import PLAIN

pytestmark = pytest.mark.mock_cuda

FUNCTIONS = """
import torch
def make_model(): return torch.nn.Linear(4, 4)
def make_batch(): return torch.randn(2, 4)
def step(model, batch): return model(batch.cuda() + torch.ones(4).to("mps")).sum()
"""
PLAIN_FUNCTIONS = FUNCTIONS.partition("def step")[0]
KEEPS = """
import torch
kept = []
def make_loader(): return range(60)
def step(_): kept.append(torch.ones(1 << 18, device="cuda"))
"""
REFUSE_NVML = """
import pynvml
def refuse(): raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
pynvml.nvmlInit = refuse
"""
FILL_CARD_0 = "held = torch.empty(torch.cuda.mem_get_info()[0] - (100 << 20), dtype=torch.uint8, device='cuda')"


@pytest.fixture
def reports(mock_cuda):
    def run(*calls, before="", **options):
        sources = {"script": PLAIN, "functions": FUNCTIONS, "plain_functions": PLAIN_FUNCTIONS, "keeps": KEEPS}
        lines = ["import json, torch, trainkit as tk", before]
        lines += [f"{name} = tk.Source({text!r})" for name, text in sources.items()]
        lines += [f"print(json.dumps({call}.wait().to_dict()))" for call in calls]
        return [*map(json.loads, mock_cuda("-c", "\n".join(lines), **options).stdout.splitlines())]

    return run


def fallback(report):
    assert "no fault of your code" in report["exhibits"][0]["text"]
    return report["environment"]["fell back to"]


def test_code_that_names_a_gpu_is_redirected_when_the_cpu_or_fake_tensors_are_asked_for(reports):
    real, fake = reports("tk.check(functions, device='cpu', fixes=False)", "tk.check(functions, fake=True)")
    assert (real["verdict"], real["facts"]["device"]) == ("healthy", "cpu")
    assert fake["findings"] == [] and "shows no fault" in fake["summary"]


def test_a_script_goes_to_the_cpu_where_nccl_does_not_start_unless_cuda_is_insisted_on(reports):
    auto, insisting = reports("tk.check(script)", "tk.check(script, device='cuda')", devices=2)
    assert (auto["verdict"], auto["facts"]["device"]) == ("healthy", "cpu")
    assert fallback(auto).startswith("the CPU, since NCCL failed to start")
    assert insisting["verdict"] == "inconclusive"
    assert insisting["findings"][0]["headline"] == "The job could not start on this machine's GPUs"


def test_a_driver_that_aborts_is_not_blamed_on_the_model(reports, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os, torch\ntorch.cuda.mem_get_info = lambda *_: os._exit(134)")
    (checked,) = reports("tk.check(functions, fixes=False)", env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    assert checked["verdict"] == "healthy" and "only tried the GPUs died" in fallback(checked)


def test_fit_measures_where_nvml_is_refused(reports, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REFUSE_NVML)
    (fitted,) = reports("tk.fit(plain_functions, search=False)", env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    assert (fitted["verdict"], fitted["facts"]["method"]) == ("healthy", "cuda")


def test_code_that_names_a_busy_card_goes_to_the_cpu(reports):
    checked, watched = reports("tk.check(functions, fixes=False)", "tk.watch(keeps, prove=False)", before=FILL_CARD_0)
    assert (checked["verdict"], checked["basis"]) == ("healthy", "measured")
    assert (watched["facts"]["growth"], watched["findings"][0]["names"][0]) == ("leak", "kept")
    assert fallback(checked) == fallback(watched) == "the CPU, since GPU 0 is full"


def test_a_spare_card_is_of_no_use_to_code_that_picks_its_own(reports):
    (watched,) = reports("tk.watch(keeps, prove=False)", before=FILL_CARD_0, devices=2)
    assert watched["facts"]["growth"] == "leak" and "GPU 0 is busy" in fallback(watched)


def test_two_ranks_sent_to_the_cpu_beside_one_card_are_still_watched_from_inside(reports):
    (watched,) = reports(f"tk.watch(tk.Source.from_file({str(ROOT / 'tests/hardware/train.py')!r}), prove=False)")
    assert "stood down" not in json.dumps(watched) and watched["facts"]["steps"] > 16


def test_under_cuda_malloc_async_memory_is_measured_or_the_limit_is_trainkits(reports):
    launched, watched, fitted, lesson = reports(
        "tk.launch(lambda: torch.cuda.get_allocator_backend() + str(tk.device()))",
        "tk.watch(keeps, prove=False)",
        "tk.fit(plain_functions, search=False)",
        "observe(lambda gpu: gpu.empty(9))",
        before="from trainkit.lessons.allocator import observe",
        env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    )
    assert launched["results"] == ["cudaMallocAsynccuda:0"]
    assert (watched["facts"]["growth"], watched["facts"]["runs_out"]) == ("leak", "gpu")
    assert (fitted["verdict"], fitted["basis"]) == ("healthy", "modelled")
    assert (lesson["verdict"], lesson["basis"]) == ("healthy", "measured")  # it sets the allocator's options itself
    assert "only PyTorch's native allocator" in json.dumps(fitted["exhibits"])


def test_the_allocators_backend_may_change_between_runs(reports):
    seen = reports(
        "tk.launch(backend)",
        "tk.launch(backend, env=ASYNC)",
        "(os.environ.update(ASYNC) or tk.launch(backend))",
        before="import os\nASYNC = {'PYTORCH_CUDA_ALLOC_CONF': 'backend:cudaMallocAsync'}\n"
        "def backend(): return torch.cuda.get_allocator_backend(), tk.device().type",
    )
    assert [report["results"] for report in seen] == [[["native", "cuda"]], *[[["cudaMallocAsync", "cuda"]]] * 2]
