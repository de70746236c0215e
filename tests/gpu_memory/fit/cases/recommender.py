"""Large embedding tables, bags, gathers and indexing."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = None


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.history = nn.Embedding(50_000, 128), nn.EmbeddingBag(20_000, 128)
        self.users = nn.Parameter(torch.randn(10_000, 128))
        self.tower = nn.Sequential(nn.Linear(256, 512), nn.BatchNorm1d(512), nn.PReLU(), nn.Linear(512, 128))

    def forward(self, users, history, items):
        query = F.normalize(self.tower(torch.cat([self.users[users], self.history(history)], 1)), dim=-1)
        return torch.einsum("bd,bnd->bn", query, self.items(items))


def make_model():
    return Recommender()


def make_batch():
    return (
        torch.randint(0, 10_000, (8192,)),
        torch.randint(0, 20_000, (8192, 30)),
        torch.randint(0, 50_000, (8192, 100)),
    )


def step(model, batch):
    scores = model(*batch)
    return (scores.logsumexp(1) - scores.gather(1, batch[2][:, :1] % 100).squeeze(1)).mean()
