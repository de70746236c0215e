"""A wide perceptron: parameters and optimizer state dominate."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = None


def make_model():
    layers = [m for _ in range(6) for m in (nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout(0.2))]
    return nn.Sequential(*layers, nn.Linear(4096, 10))


def make_batch():
    return torch.randn(512, 4096), torch.randint(0, 10, (512,))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
