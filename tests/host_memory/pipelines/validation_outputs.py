import torch
from torch import nn
from torch.utils.data import DataLoader

EPOCHS = 3

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
outputs = []


def make_loader():
    return DataLoader(torch.randn(1600, 64), batch_size=32)


def step(batch):
    outputs.append(model(batch))
