"""An ordinary training script for one card or several, with a switch for each failure that the verbs should name."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--backend", default="gloo")
parser.add_argument("--twice", action="store_true", help="checkpoint one block twice")
parser.add_argument("--leak", action="store_true", help="keep 1 MiB on the card at each step")
parser.add_argument("--cap", type=int, help="MiB of the card that the job may take")
parser.add_argument("--snapshot", help="where to dump the allocator's history if memory runs out")
args = parser.parse_args()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(64, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 8)

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=args.twice).tanh()
        return self.head(x)


torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
if args.cap:
    torch.cuda.set_per_process_memory_fraction((args.cap << 20) / torch.cuda.mem_get_info()[1])
if args.snapshot:
    torch.cuda.memory._record_memory_history(context="alloc", stacks="python")

torch.manual_seed(0)
data, model, sampler = TensorDataset(torch.randn(2560, 64), torch.randn(2560, 8)), Net().cuda(), None
if "RANK" in os.environ:
    dist.init_process_group(args.backend)
    model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
loader = DataLoader(data, batch_size=64, sampler=sampler, shuffle=sampler is None)
optimizer, features = torch.optim.AdamW(model.parameters()), []
try:
    for epoch in range(6):
        if sampler:
            sampler.set_epoch(epoch)
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x.cuda()), y.cuda())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if args.leak:
                features.append(torch.ones(1 << 18, device="cuda"))
except torch.cuda.OutOfMemoryError:
    if args.snapshot:
        torch.cuda.memory._dump_snapshot(args.snapshot)
    raise
