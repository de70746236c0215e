"""Depthwise convolutions, permuted LayerNorm and channels-last weights."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = torch.bfloat16


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x + (self.scale * self.mlp(self.depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def make_model():
    layers = [nn.Conv2d(3, 96, 4, 4), Block(96), Block(96), nn.Conv2d(96, 192, 2, 2), nn.BatchNorm2d(192), Block(192)]
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.Conv2d(192, 1, 1)).to(
        memory_format=torch.channels_last
    )


def make_batch():
    return torch.randn(32, 3, 224, 224), torch.rand(32, 1, 56, 56)


def step(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])
