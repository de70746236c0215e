import random

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 6

model = nn.Sequential(
    nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
)
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def make_loader():
    return DataLoader(TensorDataset(torch.rand(200, 3, 64, 64), torch.randint(32, (200,))), batch_size=2, shuffle=True)


def step(batch):
    x, y = batch
    x = nn.functional.interpolate(x, size=(random.randint(48, 160), random.randint(48, 160)))
    loss = nn.functional.cross_entropy(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
