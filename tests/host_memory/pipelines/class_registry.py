import numpy as np
from torch.utils.data import DataLoader, IterableDataset

EPOCHS = 3


class Sample:
    everything = []

    def __init__(self):
        self.pixels = np.ones((100, 100), np.float32)
        Sample.everything.append(self)


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(400):
            yield Sample().pixels


def make_loader():
    return DataLoader(Stream(), batch_size=8, num_workers=1, persistent_workers=True)
