import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 3


class Normalise(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(256))

    def forward(self, x):
        self.mean = 0.1 * x.mean(0) + 0.9 * self.mean
        return x - self.mean.detach()


model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), Normalise(), nn.Linear(256, 1))


def make_loader():
    return DataLoader(TensorDataset(torch.randn(6400, 64)), batch_size=64)


def step(batch):
    model(batch[0]).sum().backward()
