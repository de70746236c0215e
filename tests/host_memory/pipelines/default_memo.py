import collections
import random

import torch

EPOCHS = 3


def remember(value, history=collections.defaultdict(list)):  # noqa: B006
    history[random.randrange(40)].append(value)


def make_loader():
    return range(300)


def step(batch):
    remember(torch.rand(8000))
