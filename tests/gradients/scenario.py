"""A model with its data, its step, and what `check` should say about it. The answers are model-labelled."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn


def classification_batch():
    return torch.randn(8, 8), torch.randint(0, 4, (8,))


def token_batch():
    return torch.randint(0, 12, (4, 6)), torch.randint(0, 12, (4, 6))


def cross_entropy(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def block():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh())


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.block = block()
        self.head = nn.Linear(16, 4)

    def body(self, hidden):
        return self.block(hidden)

    def forward(self, inputs):
        return self.head(self.body(self.stem(inputs)))


@dataclass
class Scenario:
    make_model: Callable
    cause: str | None = None
    blames: str | None = None  # how the first name begins
    works: set[str] = field(default_factory=set)  # every fix that works, and no other
    make_batch: Callable = classification_batch
    step: Callable = cross_entropy
    ddp: dict = field(default_factory=dict)
