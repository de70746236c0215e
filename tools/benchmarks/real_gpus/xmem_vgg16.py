"""torchvision's vgg16 on 462 images of 86 x 86, float32, Adam."""

import torch
import torch.nn.functional as F
from torchvision import models

AUTOCAST = None
OPTIONS = {"optimizer": "Adam"}


def make_model():
    return models.vgg16()


def make_batch():
    return torch.randn(462, 3, 86, 86), torch.randint(0, 10, (462,))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
