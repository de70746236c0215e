"""One rank under torchrun, as `ddp`, `zero` or `fsdp`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

how = sys.argv[1]
dist.init_process_group("nccl")
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
with torch.device("meta" if how == "fsdp" else "cpu"):
    blocks = [nn.Sequential(nn.Linear(2048, 2048, bias=False), nn.GELU()) for _ in range(8)]
model = nn.Sequential(*blocks)
if how == "fsdp":
    from torch.distributed.fsdp import fully_shard

    for part in (*blocks, model):
        fully_shard(part)
    model.to_empty(device="cuda")
else:
    model = nn.parallel.DistributedDataParallel(model.to(rank), device_ids=[rank])
if how == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
else:
    optimizer = torch.optim.AdamW(model.parameters())
for _ in range(int(sys.argv[2])):
    loss = model(torch.randn(32, 2048, device="cuda")).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())
dist.destroy_process_group()
