"""ResNet-50, 16 images, autocast and AdamW. Measured on a T4."""

import torch
import torch.nn.functional as F
from torchvision import models

AUTOCAST = torch.bfloat16
OPTIONS = {"optimizer": "AdamW", "steps": 2}


def make_model():
    return models.resnet50()


def make_batch():
    return torch.randn(16, 3, 224, 224), torch.randint(0, 1000, (16,))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
