"""A very small perceptron, where cuBLAS's workspaces are most of the memory."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = None
OPTIONS = {"optimizer": lambda parameters: torch.optim.Adam(parameters, foreach=False), "steps": 5}


def make_model():
    return nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(200, 200), nn.ReLU())))


def make_batch():
    return torch.randn(64, 200), torch.zeros(64, dtype=torch.long)


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
