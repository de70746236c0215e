import random
from collections import deque

import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 4


class Occlude:
    def __init__(self, size=800):
        self.patches = deque(maxlen=size)

    def __call__(self, img):
        top, left = random.randrange(96), random.randrange(48)
        self.patches.append(img[:, top : top + 32, left : left + 16])
        top, left = random.randrange(96), random.randrange(48)
        img[:, top : top + 32, left : left + 16] = random.choice(self.patches).flip(2)
        return img


class People(Dataset):
    def __init__(self):
        self.transform = Occlude()

    def __len__(self):
        return 1600

    def __getitem__(self, i):
        img = torch.rand(3, 128, 64)
        return self.transform(img), i % 751


def make_loader():
    return DataLoader(People(), batch_size=16, shuffle=True, num_workers=2, persistent_workers=True)
