"""A vision transformer on PyTorch's own encoder layers, which are built with deepcopy."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = torch.bfloat16


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 384, 16, 16)
        self.token, self.positions = nn.Parameter(torch.zeros(1, 1, 384)), nn.Parameter(torch.randn(1, 197, 384))
        layer = nn.TransformerEncoderLayer(384, 6, 1536, activation="gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(384, 1000)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.encoder(x)[:, 0])


def make_model():
    return ViT()


def make_batch():
    return {"images": torch.randn(48, 3, 224, 224), "labels": torch.randint(0, 1000, (48,))}


def step(model, batch):
    return F.cross_entropy(model(batch["images"]), batch["labels"])
