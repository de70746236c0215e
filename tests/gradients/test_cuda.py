"""`check` with CUDA tensors. The mock driver runs no kernels, so there only the structure of a fault can be seen."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("cases")


@pytest.mark.mock_cuda
def test_a_repeated_checkpoint_is_traced_through_the_cuda_autograd_thread(mock_cuda, tmp_path):
    # The driver copies no data either, so DDP's opening comparison of the ranks' shapes has to be skipped.
    (tmp_path / "model.py").write_text((CASES / "recurrent_frames.py").read_text() + "DDP = dict(init_sync=False)\n")
    command = ("-m", "trainkit", "check", str(tmp_path / "model.py"), "--json", "--no-fixes", "--steps=2")
    report = json.loads(mock_cuda(*command, "--device=cuda", check=False).stdout)
    cause = report["findings"][0]
    assert (report["facts"]["device"], report["facts"]["backend"]) == ("cuda", "gloo")
    assert (cause["id"], cause["facts"]["route"]) == ("ddp-ready-twice", "repeated-checkpoint")
    assert cause["locations"][0]["code"] == "features = checkpoint(self.backbone, self.stem(frame))"
