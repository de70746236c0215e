import gc

import torch

EPOCHS = 3

gc.disable()


class Sample:
    def __init__(self):
        self.pixels = torch.rand(50_000)
        self.parent = self


def make_loader():
    return range(60)


def step(batch):
    Sample()
