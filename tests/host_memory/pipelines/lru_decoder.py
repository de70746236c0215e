import functools
import random

import numpy as np
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3


class Videos(Dataset):
    def __len__(self):
        return 400

    @functools.lru_cache(maxsize=20_000)  # noqa: B019
    def decode(self, start):
        return np.full((128, 128), start, np.float32)

    def __getitem__(self, index):
        return self.decode(random.random())


def make_loader():
    return DataLoader(Videos(), batch_size=8)
