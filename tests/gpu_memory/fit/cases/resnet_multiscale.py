"""A residual network with BatchNorm and pooling, on images whose size changes."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = None

sides = iter([224, 160, 288] * 100)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def make_model():
    stem = [nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    stages = [Residual(*sizes) for sizes in [(64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 512, 2)]]
    return nn.Sequential(*stem, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def make_batch():
    side = next(sides)
    return torch.randn(32, 3, side, side), torch.randint(0, 1000, (32,))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)
