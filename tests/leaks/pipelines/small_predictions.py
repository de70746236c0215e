import torch

EPOCHS = 3
ROWS = 256

predictions = []


def make_loader():
    return range(100)


def step(batch):
    logits = torch.ones(ROWS, 1000)
    predictions.append(logits.argmax(1))
