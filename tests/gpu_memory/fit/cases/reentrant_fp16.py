"""Encoder layers under reentrant checkpoints, with the sequence first."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

AUTOCAST = torch.float16


def make_model():
    return nn.Sequential(nn.Linear(80, 512), *(nn.TransformerEncoderLayer(512, 8, 2048) for _ in range(4)))


def make_batch():
    return torch.randn(700, 16, 80)


def step(model, batch):
    x = model[0](batch)
    for layer in model[1:]:
        x = checkpoint(layer, x, use_reentrant=True)
    return x.abs().mean()
