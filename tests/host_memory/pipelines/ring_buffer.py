import itertools

import numpy as np

EPOCHS = 3

frames = np.zeros((2000, 256, 256), np.float32)
written = itertools.count()


def make_loader():
    return range(100)


def step(batch):
    frames[next(written) % len(frames)] = batch + 1
