"""On CUDA, kept tensors are told from a growing cache. This is PyTorch's real allocator on the mock driver."""

import json

import pytest

SCRIPT = """
import json, torch, trainkit as tk

kept, sizes = [], iter(range(1, 10_000))

def keeps(batch):
    kept.append(torch.empty(1 << 20, device="cuda"))

def grows_its_input(batch):
    torch.empty((3 << 20) + next(sizes) * (1 << 16), device="cuda")

reports = [tk.watch(range(60), step, epochs=3).wait() for step in (keeps, grows_its_input)]
print(json.dumps([report.to_dict() for report in reports]))
"""


@pytest.mark.slow
@pytest.mark.mock_cuda
def test_kept_tensors_are_told_from_a_growing_cache(mock_cuda, tmp_path):
    (tmp_path / "watch.py").write_text(SCRIPT)
    kept, cached = json.loads(mock_cuda(tmp_path / "watch.py", capacity="2GiB").stdout)
    assert (kept["facts"]["growth"], kept["facts"]["runs_out"]) == ("leak", "gpu")
    assert kept["findings"][0]["names"] == ["kept", "keeps"] and "on the GPU" in kept["findings"][0]["headline"]
    assert kept["facts"]["bytes_per_step"] == pytest.approx(4 << 20, rel=0.01)
    assert (cached["verdict"], cached["findings"][0]["id"]) == ("healthy", "gpu-cache-growth")
    assert "GPU memory" in [exhibit.get("title") for exhibit in cached["exhibits"]]


FLAT = """
import torch
from torch import nn
model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(8)]).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(6):
    for _ in torch.utils.data.DataLoader(range(100)):
        optimizer.zero_grad()
        model(torch.zeros(4, 32, device="cuda")).sum().backward()
        optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.mock_cuda
def test_trainkits_own_allocation_history_is_not_called_a_leak(mock_cuda, cuda_python, tmp_path):
    (tmp_path / "train.py").write_text(FLAT)
    done = mock_cuda("-m", "trainkit", "watch", "--json", "--", cuda_python, tmp_path / "train.py")
    report = json.loads(done.stdout)
    assert (report["verdict"], report["findings"], report["facts"]["steps"]) == ("healthy", [], 600), report["summary"]
