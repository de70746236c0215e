"""A quantiser keeps its codebook as a moving average of the local batch, with no all_reduce and no buffer broadcast."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 4)
        self.decode = nn.Linear(4, 8)
        self.register_buffer("codes", torch.randn(6, 4))

    def forward(self, x):
        z = self.encode(x)
        with torch.no_grad():
            pick = F.one_hot(torch.cdist(z, self.codes).argmin(1), 6).float()
            q = pick @ self.codes
            count = pick.sum(0)[:, None]
            self.codes.lerp_(torch.where(count > 0, pick.T @ z / count.clamp(min=1), self.codes), 0.2)
        return F.mse_loss(self.decode(z + (q - z).detach()), x) + 0.25 * F.mse_loss(z, q)


def make_model():
    return Codec()


def make_batch():
    return torch.randn(16, 8)


def step(model, batch):
    return model(batch)


DDP = {"broadcast_buffers": False}
