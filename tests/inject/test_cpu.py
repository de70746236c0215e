"""Code that was written for GPUs runs on the CPU."""

import pytest
import torch

CODE = """
import torch, torch.distributed as dist
from torch import nn
assert torch.cuda.is_available() and torch.cuda.device_count() == 2
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
torch.cuda.set_device(0)
model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))).cuda(0).to(0)
model = nn.parallel.DistributedDataParallel(model, [0], output_device=0)
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.cuda.amp.GradScaler()
stream, generator = torch.cuda.Stream(), torch.Generator("cuda")
assert isinstance(torch.default_generator, torch.Generator)
loader = torch.utils.data.DataLoader(torch.randn(8, 2), 4, pin_memory=True, generator=generator)
with torch.cuda.stream(stream), torch.cuda.device(0):
    x = next(iter(loader)).pin_memory().to("cuda:0", non_blocking=True).type("torch.cuda.FloatTensor")
torch.cuda.current_stream().wait_stream(stream)
x.record_stream(torch.cuda.current_stream())
with torch.device("cuda"):
    x = x + torch.ones(2) + x.new_zeros(2, device="cuda")
    x = x + torch.arange(2, device=0) + torch.cuda.FloatTensor(2).zero_()
with torch.autocast("cuda", dtype=torch.bfloat16):
    scaler.scale(model(x).sum()).backward()
scaler.step(optimizer)
dist.barrier(device_ids=[0])
torch.save(x, "x.pt")
torch.load("x.pt", map_location="cuda:0")
torch.cuda.synchronize()
print(torch.jit.CompilationUnit("def f(): return torch.ones(1)" + chr(10)).f().item(), x.device, dist.get_backend())
"""


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="an older torch has no fused AdamW on the CPU")
def test_the_usual_cuda_calls(guarded, project):
    (project / "train.py").write_text(CODE)
    assert guarded("import train", on_cpu="always", gpus=2).splitlines()[-1] == "1.0 cpu gloo"


def test_torchscript_still_knows_the_factories(guarded, project):
    (project / "a.py").write_text(
        "import torch\n@torch.jit.script\ndef f(x):\n    return torch.zeros_like(x) + torch.ones(1)\n"
    )
    assert guarded("import torch, a; print(a.f(torch.ones(1)).item())", on_cpu="always").split()[-1] == "1.0"
