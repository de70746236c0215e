"""ViT-L/16 with Adam, bfloat16 weights, four passes of 4 images in a step."""

import torch
import torch.nn.functional as F
from torchvision import models

AUTOCAST = None
OPTIONS = {"optimizer": "Adam", "weights": "bfloat16", "accumulate": 4}


def make_model():
    return models.vit_l_16(num_classes=10)


def make_batch():
    return torch.randn(4, 3, 224, 224), torch.randint(0, 10, (4,))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
