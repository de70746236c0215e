import torch
from torch.utils.data import DataLoader

EPOCHS = 3


def make_metric():
    scores = torch.empty(0)

    def update(new):
        nonlocal scores
        scores = torch.cat([scores, new])

    return update


update = make_metric()


def make_loader():
    return DataLoader(torch.rand(100, 10_000), batch_size=None)


def step(batch):
    update(batch)
