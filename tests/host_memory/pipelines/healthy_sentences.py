import random

import torch
from torch import nn

EPOCHS = 3

model = nn.Sequential(nn.Embedding(1000, 64), nn.TransformerEncoderLayer(64, 2, 256, 0.0, "gelu", batch_first=True))
optimizer = torch.optim.AdamW(model.parameters())
losses = []


def make_loader():
    return [torch.randint(1000, (8, random.randrange(8, 96))) for _ in range(50)]


def step(tokens):
    loss = model(tokens).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
