import copy
import itertools

import torch
from torch import nn
from torch.utils.data import DataLoader

EPOCHS = 4

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.Adam(model.parameters())
steps = itertools.count(1)
total, best = 0, None


def make_loader():
    return DataLoader(torch.randn(3200, 64), batch_size=32)


def step(batch):
    global total, best
    total = total + model(batch).square().mean()
    if next(steps) % 7 == 0:
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        total, best = 0, copy.deepcopy(model.state_dict())
