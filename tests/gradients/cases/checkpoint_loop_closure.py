"""Each checkpoint closes over the loop variable, so every recomputation runs the last tile."""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


class Tiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 12)
        self.tiles = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        out = 0
        for i, part in enumerate(self.stem(x).chunk(3, dim=1)):
            out = out + checkpoint(lambda t: self.tiles[i](t).tanh(), part, use_reentrant=True)  # noqa: B023
        return out


def make_model():
    return Tiled()


def make_batch():
    return torch.randn(8, 8), torch.randint(0, 4, (8,))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


DDP = {}
