import random

import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3


class Mixup(Dataset):
    def __init__(self):
        self.earlier = []

    def __len__(self):
        return 800

    def __getitem__(self, index):
        self.earlier.append(torch.rand(3, 64, 64))
        return (self.earlier[-1] + random.choice(self.earlier)) / 2


def make_loader():
    return DataLoader(Mixup(), batch_size=8, num_workers=2)
