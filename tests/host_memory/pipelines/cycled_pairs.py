import itertools

import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 4


class Unlabelled(Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return torch.rand(3, 64, 64)


class Pairs:
    def __init__(self):
        self.unlabelled = itertools.cycle(DataLoader(Unlabelled(), batch_size=4))

    def __iter__(self):
        return zip(range(50), self.unlabelled, strict=False)


def make_loader():
    return Pairs()
