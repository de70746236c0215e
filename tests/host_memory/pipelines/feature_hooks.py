import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 3

model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))


def make_loader():
    return DataLoader(TensorDataset(torch.randn(3200, 32)), batch_size=64)


def step(batch):
    seen = {}
    model[1].register_forward_hook(lambda module, inputs, output: seen.update(features=output.detach().clone()))
    model(batch[0]).sum().backward()
