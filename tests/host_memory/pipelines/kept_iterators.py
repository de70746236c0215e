import itertools

import torch
from torch.utils.data import DataLoader

EPOCHS = 4


class FirstBatches:
    def __init__(self):
        self.loader = DataLoader(torch.rand(10_000, 8), batch_size=8, num_workers=1)
        self.started = []

    def __iter__(self):
        self.started.append(iter(self.loader))
        return itertools.islice(self.started[-1], 20)


def make_loader():
    return FirstBatches()
