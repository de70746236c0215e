"""Image-text loss whose text side goes through a plain all_gather, and so loses its share of the gradient."""

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Linear(8, 16)
        self.text = nn.Linear(5, 16)
        self.project = nn.Linear(16, 6)

    def forward(self, image, text):
        return self.project(self.image(image).tanh()), self.project(self.text(text).tanh())


def make_model():
    return Towers()


def make_batch():
    return torch.randn(8, 8), torch.randn(8, 5)


def step(model, batch):
    image, text = model(*batch)
    first = 0
    if dist.is_initialized():
        parts = [torch.empty_like(text) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, text)
        first, text = dist.get_rank() * len(image), torch.cat(parts)
    return F.cross_entropy(image @ text.T, first + torch.arange(len(image)))


DDP = {"find_unused_parameters": True}
