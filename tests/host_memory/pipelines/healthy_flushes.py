import torch

EPOCHS = 4

pending = []


def make_loader():
    return range(100)


def step(batch):
    pending.append(torch.ones(100_000))
    if len(pending) >= 130:
        pending.clear()
