import random

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

EPOCHS = 4


class Shuffled(IterableDataset):
    def __iter__(self):
        buffer = []
        for _ in range(500):
            buffer.append(torch.rand(random.randrange(1000, 20_000)))
            if len(buffer) > 200:
                yield buffer.pop(random.randrange(200))


def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def make_loader():
    return DataLoader(Shuffled(), batch_size=8, num_workers=2, collate_fn=pad)
