"""Control: the same contrastive loss, with a backward that sums over ranks."""

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        parts = [torch.empty_like(z) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, z.contiguous())
        return torch.stack(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad[dist.get_rank()]


def make_model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 6))


def make_batch():
    x = torch.randn(8, 8)
    return x, x + 0.3 * torch.randn(8, 8)


def step(model, batch):
    a, b = F.normalize(model(torch.cat(batch)), dim=1).chunk(2)
    first = 0
    if dist.is_initialized():
        first = dist.get_rank() * len(a)
        b = Pool.apply(b).flatten(0, 1)
    return F.cross_entropy(a @ b.T / 0.2, first + torch.arange(len(a)))


DDP = {}
