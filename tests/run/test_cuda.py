"""The runner's CUDA and NVML paths, on the mock driver."""

import json

import pytest

SCRIPT = """
import json, time, torch, trainkit as tk

def hold(megabytes):
    block = torch.empty(megabytes << 20, dtype=torch.uint8, device=tk.device())
    time.sleep(0.5)
    return block[:4], str(block.device)

torch.ones(1, device="cuda")  # a launcher that forks the caller cannot use CUDA after this
reports = {ranks: tk.launch(hold, 100, ranks=ranks).wait() for ranks in (1, 2)}
assert all(not report.results[0][0].is_cuda for report in reports.values()), reports
reports["cpu"] = tk.launch(lambda: str(tk.device()), device="cpu").wait()
print(json.dumps({key: report.to_dict() for key, report in reports.items()}))
"""


@pytest.mark.mock_cuda
@pytest.mark.parametrize("devices", [1, 2])
def test_on_the_mock_driver(mock_cuda, devices):
    seen = json.loads(mock_cuda("-c", SCRIPT, devices=devices, env={"MOCK_CUDA_CONTEXT": "200MiB"}).stdout)
    single, double = seen["1"], seen["2"]
    for report in (single, double):
        assert (report["facts"]["backend"], report["facts"]["device"]) == ("gloo", "cuda")  # NCCL does not start on it
    assert [device for _, device in double["results"]] == ["cuda:0", f"cuda:{devices - 1}"]
    assert (seen["cpu"]["facts"]["backend"], seen["cpu"]["results"]) == ("gloo", ["cpu"])
    curves = next(exhibit for exhibit in single["exhibits"] if exhibit["title"] == "GPU memory")
    allocated, reserved, driver = (max(line["y"]) for line in curves["lines"])
    assert 100 << 20 <= allocated <= reserved == driver - (200 << 20)
    assert single["environment"]["GPU"] == "Mock GPU"
