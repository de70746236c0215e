import functools
import random

import numpy as np
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3


@functools.cache
def crop(index, seed):
    return np.full((64, 64), index + seed, np.float64)


class Crops(Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return crop(index, random.getrandbits(32))


def make_loader():
    return DataLoader(Crops(), batch_size=8, shuffle=True)
