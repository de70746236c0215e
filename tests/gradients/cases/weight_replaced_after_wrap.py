"""Starting weights are assigned as a new Parameter after the model has been wrapped."""

import torch
import torch.nn as nn
import torch.nn.functional as F


def make_model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def make_batch():
    return torch.randn(8, 8), torch.randint(0, 4, (8,))


def step(model, batch):
    net = getattr(model, "module", model)
    if not hasattr(net, "loaded"):
        net[0].weight = nn.Parameter(torch.linspace(-0.5, 0.5, 128).reshape(16, 8))
        net.loaded = True
    return F.cross_entropy(model(batch[0]), batch[1])


DDP = {"find_unused_parameters": True}
