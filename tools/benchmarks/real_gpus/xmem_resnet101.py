"""torchvision's resnet101 on 477 images of 86 x 86, float32, Adagrad."""

import torch
import torch.nn.functional as F
from torchvision import models

AUTOCAST = None
OPTIONS = {"optimizer": "Adagrad"}


def make_model():
    return models.resnet101()


def make_batch():
    return torch.randn(477, 3, 86, 86), torch.randint(0, 10, (477,))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
