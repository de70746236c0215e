"""Every way into attention: masks, a learned bias, odd head sizes, returned weights, and by hand."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = torch.float16


class Attention(nn.Module):
    def __init__(self, head, kind):
        super().__init__()
        self.kind, self.qkv, self.out = kind, nn.Linear(256, 3 * 4 * head), nn.Linear(4 * head, 256)
        self.bias = nn.Parameter(torch.zeros(4, 500, 500)) if kind == "bias" else None

    def forward(self, x, keep):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if self.kind == "by hand":
            mixed = F.dropout((q @ k.mT / 8).masked_fill(~keep, -1e4).softmax(-1), 0.1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, keep if self.kind == "mask" else self.bias, dropout_p=0.1)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        kinds = [
            (64, "mask"),
            (50, "mask"),
            (50, "plain"),
            (80, "plain"),
            (320, "plain"),
            (32, "bias"),
            (64, "by hand"),
        ]
        self.layers = nn.ModuleList(Attention(*kind) for kind in kinds)
        self.last = nn.MultiheadAttention(256, 8, dropout=0.1, batch_first=True)

    def forward(self, x, keep):
        for layer in self.layers:
            x = layer(x, keep[:, None, None])
        return self.last(x, x, x, key_padding_mask=~keep)[0]


def make_model():
    return Net()


def make_batch():
    return torch.randn(16, 500, 256), torch.rand(16, 500) > 0.1


def step(model, batch):
    return F.mse_loss(model(*batch), batch[0])
