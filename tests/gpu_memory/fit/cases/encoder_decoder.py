"""nn.Transformer with padding masks, a causal mask and tied embeddings."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = None


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16000, 512)
        self.transformer = nn.Transformer(512, 8, 2, 2, batch_first=True)
        self.head = nn.Linear(512, 16000, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, source, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1], device=target.device)
        padding = source == 0
        return self.head(
            self.transformer(
                self.embed(source),
                self.embed(target),
                tgt_mask=causal,
                tgt_is_causal=True,
                src_key_padding_mask=padding,
                memory_key_padding_mask=padding,
            )
        )


def make_model():
    return Translator()


def make_batch():
    return torch.randint(0, 16000, (24, 203)), torch.randint(0, 16000, (24, 120))


def step(model, batch):
    source, target = batch
    return F.cross_entropy(model(source, target[:, :-1]).transpose(1, 2), target[:, 1:])
