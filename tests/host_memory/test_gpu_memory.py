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


@pytest.mark.mock_cuda
def test_kept_tensors_are_told_from_a_growing_cache(mock_cuda, tmp_path):
    (tmp_path / "watch.py").write_text(SCRIPT)
    kept, cached = json.loads(mock_cuda(tmp_path / "watch.py", capacity="2GiB").stdout)
    assert (kept["facts"]["growth"], kept["facts"]["runs_out"]) == ("leak", "gpu")
    assert kept["findings"][0]["names"] == ["kept", "keeps"] and "on the GPU" in kept["findings"][0]["headline"]
    assert kept["facts"]["bytes_per_step"] == pytest.approx(4 << 20, rel=0.01)
    assert (cached["verdict"], cached["findings"][0]["id"]) == ("healthy", "gpu-cache-growth")
    assert "GPU memory" in [exhibit.get("title") for exhibit in cached["exhibits"]]
