import collections

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 3

model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 30 * 30, 300))
optimizer = torch.optim.Adam(model.parameters())
history = {"loss": [], "rows": []}
recent = collections.deque(maxlen=20)
last_loss = None


def make_loader():
    data = TensorDataset(torch.rand(320, 3, 32, 32), torch.randint(300, (320,)))
    return DataLoader(data, batch_size=8, shuffle=True, num_workers=2)


def step(batch):
    global last_loss
    last_loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    optimizer.zero_grad()
    last_loss.backward()
    optimizer.step()
    recent.append(last_loss.detach())
    history["loss"].append(last_loss.item())
    history["rows"].append({"step": len(history["loss"]), "smoothed": float(sum(recent))})
