import collections
import random

import torch
from torch.utils.data import DataLoader, Dataset


class RandomPatch:
    def __init__(self, capacity=50_000):
        self.pool = collections.deque(maxlen=capacity)

    def __call__(self, image):
        top, left = random.randrange(192), random.randrange(96)
        self.pool.append(image[:, top : top + 64, left : left + 32])
        return image


class Pedestrians(Dataset):
    def __init__(self):
        self.transforms = [RandomPatch()]

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        image = torch.ones(3, 256, 128)
        for transform in self.transforms:
            image = transform(image)
        return image.mean()


def make_loader():
    return DataLoader(Pedestrians(), batch_size=2, num_workers=2, persistent_workers=True)
