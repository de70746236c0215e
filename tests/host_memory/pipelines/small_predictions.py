"""Leaves holes whatever the heap looks like. With tensors alone, that depends on where its free blocks lie."""

import numpy as np

EPOCHS = 3

predictions = []
np.ones(4_000_000)  # once so large a block has been freed, glibc serves smaller ones from its heap


def make_loader():
    return range(100)


def step(batch):
    logits = np.ones(125_000 + 16 * len(predictions))  # too large for any earlier step's hole
    scores = logits + 1
    scores.resize(256, refcheck=False)  # in place, so it stays just above the hole that the logits leave
    predictions.append(scores)
