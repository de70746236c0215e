"""Twenty linear layers under DDP and ZeroRedundancyOptimizer on two ranks, one step of Adam without foreach."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = None
OPTIONS = {
    "optimizer": lambda parameters: torch.optim.Adam(parameters, foreach=False),
    "cards": 2,
    "shard": "optimizer",
    "steps": 1,
}


def make_model():
    return nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(20)))


def make_batch():
    return torch.randn(20, 2000), torch.randn(20, 2000)


def step(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])
