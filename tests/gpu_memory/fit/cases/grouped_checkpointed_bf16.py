"""Grouped-query attention and RMSNorm under non-reentrant checkpoints."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

AUTOCAST = torch.bfloat16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(512), nn.RMSNorm(512)
        self.q, self.kv, self.out = nn.Linear(512, 512), nn.Linear(512, 256), nn.Linear(512, 512)
        self.up, self.down = nn.Linear(512, 2 * 1408), nn.Linear(1408, 512)

    def forward(self, x):
        normed = self.norm1(x)
        q = self.q(normed).unflatten(-1, (8, 64)).transpose(1, 2)
        k, v = self.kv(normed).unflatten(-1, (2, 2, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(2000, 512), nn.Linear(512, 2000)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


def make_model():
    return Net()


def make_batch():
    return torch.randint(0, 2000, (8, 1024))


def step(model, ids):
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
