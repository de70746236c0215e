"""GPT-2 small with hand-written attention, norm and GELU, float32. Measured on an A100."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, DEPTH, HEADS, BATCH, LENGTH, VOCAB = 768, 12, 12, 8, 1024, 50257
HANDMADE_LAYERS, FUSED_ATTENTION, STORED_MASK = True, False, True
AUTOCAST = None
OPTIONS = {"optimizer": "AdamW"}


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        centre, spread = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, unbiased=False)
        unit = (x - centre) / (spread + 1e-5).sqrt()
        return self.gain * unit + self.offset


def gelu(x):
    if not HANDMADE_LAYERS:
        return F.gelu(x, approximate="tanh")
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))).tanh())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [3 * WIDTH] if FUSED_ATTENTION else [WIDTH] * 3
        self.project = nn.ModuleList(nn.Linear(WIDTH, width, bias=False) for width in widths)
        self.out = nn.Linear(WIDTH, WIDTH)
        if STORED_MASK:
            self.register_buffer("future", torch.ones(LENGTH, LENGTH).triu(1))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        norm = Norm if HANDMADE_LAYERS else nn.LayerNorm
        self.norm1, self.norm2 = norm(WIDTH), norm(WIDTH)

    def attend(self, x):
        if FUSED_ATTENTION:
            q, k, v = self.project[0](x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        else:
            q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in self.project)
            scores = q @ k.mT
            future = self.future if STORED_MASK else torch.ones(LENGTH, LENGTH, device=x.device).triu(1)
            scores.masked_fill_(future.bool(), -math.inf)
            shares = (scores / 8).softmax(-1)
            shares = F.dropout(shares, 0.1)
            mixed = shares @ v
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = F.dropout(self.attend(self.norm1(x)), 0.1) + x
        return F.dropout(self.down(gelu(self.up(self.norm2(x)))), 0.1) + x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm = (Norm if HANDMADE_LAYERS else nn.LayerNorm)(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, ids):
        tokens, places = self.tokens(ids), self.places(torch.arange(LENGTH, device=ids.device))
        return self.head(self.norm(self.blocks(F.dropout(tokens + places, 0.1))))


def make_model():
    return Net()


def make_batch():
    return torch.randint(0, VOCAB, (BATCH, LENGTH)), torch.randint(0, VOCAB, (BATCH, LENGTH))


def step(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
