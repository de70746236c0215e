"""PyTorch's own encoder on clips that get longer: reserved runs away from allocated."""

import torch
from torch import nn

AUTOCAST = None
lengths = iter(range(400, 100000, 300))


def make_model():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)


def make_batch():
    return torch.randn(16, next(lengths), 512)


def step(model, batch):
    return model(batch).square().mean()
