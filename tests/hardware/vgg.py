"""VGG's plain 3 x 3 convolutions, where published peaks lie furthest above what is traced."""

import torch
from torch import nn


def make_model():
    layers = []
    for inputs, outputs in [(3, 64), (64, 128), (128, 256), (256, 512)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)]
        layers += [nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def make_batch():
    return torch.randn(128, 3, 86, 86), torch.randint(0, 10, (128,))


def step(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
